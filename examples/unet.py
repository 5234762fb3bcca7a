"""What a user has already, without jaxretro: arrays, a small U-Net in plain Flax, and a loop that trains it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float

Frames = Float[Array, "batch x y channel"]
Trajectories = Float[np.ndarray, "trajectory time x y channel"]


class Block(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, width, (3, 3), padding="CIRCULAR", rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)

    def __call__(self, x: Frames) -> Frames:
        return self.dropout(nnx.silu(self.norm(self.conv(x))))


class UNet(nnx.Module):
    """From a frame to the next."""

    def __init__(self, channels: int, width: int, rngs: nnx.Rngs) -> None:
        self.width = width
        self.fine = Block(channels, width, rngs)
        self.coarse = Block(width, width, rngs)
        self.merge = Block(2 * width, width, rngs)
        self.output = nnx.Linear(width, channels, rngs=rngs)

    def __call__(self, x: Frames) -> Frames:
        fine = self.fine(x)
        return x + self.up(fine, self.down(fine))

    def down(self, fine: Frames) -> Frames:
        return self.coarse(nnx.avg_pool(fine, (2, 2), (2, 2)))

    def up(self, fine: Frames, coarse: Frames) -> Frames:
        return self.output(self.merge(jnp.concatenate([fine, coarse.repeat(2, axis=1).repeat(2, axis=2)], axis=-1)))


def drifting_waves(count: int, seed: int, frames: int = 8, side: int = 8) -> Trajectories:
    """Waves in a gusty wind, which moves them by an uncertain distance in each frame."""
    rng = np.random.default_rng(seed)
    x, y = 2 * np.pi / side * np.indices((side, side))
    drift = rng.normal(0.5, 0.3, (count, frames, 1, 1)).cumsum(axis=1)
    first, second = rng.uniform(0, 2 * np.pi, (2, count, 1, 1, 1))
    return (np.sin(x - drift + first) + np.sin(x + y - drift + second))[..., None]


def pretrained(arrays: Trajectories, steps: int = 300) -> UNet:
    unet, rng = nnx.jit(lambda: UNet(arrays.shape[-1], 16, nnx.Rngs(0)))(), np.random.default_rng(0)
    optimizer = nnx.Optimizer(unet, optax.adam(optax.cosine_decay_schedule(1e-2, steps)), wrt=nnx.Param)

    @nnx.jit
    def step(unet: UNet, optimizer: nnx.Optimizer, frames: Frames, following: Frames) -> None:
        optimizer.update(unet, nnx.grad(lambda unet: jnp.mean((unet(frames) - following) ** 2))(unet))

    for _ in range(steps):
        which, when = rng.integers(len(arrays), size=16), rng.integers(arrays.shape[1] - 1, size=16)
        step(unet, optimizer, *jax.device_put((arrays[which, when], arrays[which, when + 1])))
    return unet
