"""The diffusion baseline (the paper's section E.3): Lola's transformer as a denoiser of latent windows."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PyTree, Shaped

from jaxretro._util.errors import InputError
from jaxretro.backbones.lola.config import LolaDiffusionConfig
from jaxretro.backbones.lola.sampler import noise_level, sampler_tables
from jaxretro.backbones.lola.simulator import Lola
from jaxretro.backbones.lola.transformer import Tables
from jaxretro.core.binding import Binding
from jaxretro.core.members import member_keys
from jaxretro.core.noise import DiffusionConfig
from jaxretro.core.observation import Observation, window_latents
from jaxretro.core.prediction import Prediction
from jaxretro.core.weights import named_arrays
from jaxretro.layers.linear import Mlp
from jaxretro.layers.positions import sine_encoding, sine_frequencies

Latents = Float[Array, "batch time *space latent"]


class LevelEmbedding(nnx.Module):
    parameter_group = "new"

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.frequencies = nnx.Variable(sine_frequencies(width))
        self.mlp = Mlp(width, width, width, rngs)

    def __call__(self, sigma: Float[Array, " batch"]) -> Float[Array, "batch embedding"]:
        return self.mlp(sine_encoding(10 * jnp.log(sigma), self.frequencies[...]))


class LolaDiffusion(Lola):
    """Its members differ by where the sampler starts, so it has no noise branch and trains one member at a time."""

    config: LolaDiffusionConfig
    denoises = True

    def __init__(self, config: LolaDiffusionConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(config, binding, rngs)
        self.level_embedding = LevelEmbedding(config.transformer.embedding, rngs)

    @classmethod
    def from_lola(cls, sim: Lola, diffusion: DiffusionConfig, key: Key[Array, ""]) -> Lola:
        """Only the embedding of the noise level is new."""
        config = LolaDiffusionConfig(**vars(sim.config), diffusion=diffusion)
        arrays = named_arrays(sim)
        if (constant := arrays.pop("transformer.label.values", None)) is not None:
            # Without labels there were no heads. New ones start at the modulation that stood in for them.
            arrays["transformer.label.heads.output.bias"] = constant.reshape(len(constant), -1)
        return cls.around(arrays, config, sim.binding, key).with_precision(sim.precision)

    @property
    def is_probabilistic(self) -> bool:
        return True

    def draw_noise(self, key: Key[Array, ""], members: int) -> Key[Array, " member"]:
        """Keys, since the shape of the draws follows from the grid."""
        return member_keys(key, members)

    def replace_draws(self, drawn: PyTree, given: PyTree) -> PyTree:
        if not hasattr(given, "shape") or given.shape[:1] != drawn.shape:
            raise InputError("a diffusion model's noise is one array, (call, member, time, *latent grid, channel)")
        return given

    def encode(self, history: Observation) -> tuple[Tables, Float[Array, "context *space latent"]]:
        """The tables hold a modulation for each of the sampler's steps, where a batch would be."""
        state, levels = self.to_latent(history.fields), jnp.asarray(sampler_tables(self.config.diffusion)[0])
        label = None if history.conditions is None else history.conditions[None]
        return self.transformer.tables(
            (self.config.window, *state.shape[1:-1]), label, self.level_embedding(levels)
        ), state

    def complete(
        self, tables: Tables, window: Latents, given: Bool[Array, "#batch time"], noise: Shaped[Array, "batch ..."]
    ) -> Latents:
        """Samples the frames that are not given."""
        if jnp.issubdtype(noise.dtype, jax.dtypes.prng_key):
            noise = jax.vmap(lambda key: jax.random.normal(key, window.shape[1:]))(noise)
        if noise.shape != window.shape:
            raise InputError(f"noise must have shape {window.shape} in each network call; got {noise.shape}")
        levels, weights = sampler_tables(self.config.diffusion)
        mask = jnp.expand_dims(given, range(2, window.ndim))

        def step(carry: tuple[Array, Array], inputs: PyTree) -> tuple[tuple[Array, Array], None]:
            (x, slopes), (sigma, weights, modulation) = carry, inputs
            own = tables._replace(modulation=modulation[:, :, None])
            skip, scale, output = self._denoise(own, x, window, given, sigma[None])
            slope = (x - jnp.where(mask, window, skip + scale * output)) / sigma
            slopes = jnp.concatenate([slope[None], slopes[:-1]])
            return (x + jnp.tensordot(weights, slopes, 1, precision=lax.Precision.HIGHEST), slopes), None

        # `0 * window` makes the start vary over the same devices as what it becomes.
        start = (1 + float(levels[0]) ** 2) ** 0.5 * noise + 0 * window
        slopes = jnp.broadcast_to(0 * start, (weights.shape[1], *start.shape))
        return lax.scan(step, (start, slopes), (levels, weights, jnp.moveaxis(tables.modulation, 2, 0)))[0][0]

    def predict(self, window: Observation, noise: PyTree, keys: Key[Array, " batch"], training: bool) -> Prediction:
        latents = window_latents(self, window)
        mask_keys, time_keys, dropout_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
        return self.denoising(
            latents,
            jax.vmap(self.draw_mask)(mask_keys),
            window.conditions,
            jax.vmap(jax.random.uniform)(time_keys),
            jax.vmap(lambda key: jax.random.normal(key, latents.shape[1:]))(noise[:, 0]),
            dropout_keys if training else None,
        )

    def denoising(
        self,
        latents: Latents,
        given: Bool[Array, "batch time"],
        label: Float[Array, "batch feature"] | None,
        times: Float[Array, " batch"],
        noise: Latents,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Prediction:
        """In the units of the network's output, where the weighted denoising loss is the plain squared error."""
        sigma = noise_level(self.config.diffusion, times, jnp)
        tables = self.transformer.tables(latents.shape[1:-1], label, self.level_embedding(sigma))
        noisy = latents + jnp.expand_dims(sigma, range(1, latents.ndim)) * noise
        keys = None if dropout_keys is None else self.keys_per_block(dropout_keys, 1)
        skip, scale, output = self._denoise(tables, noisy, latents, given, sigma, keys)
        return Prediction(output[None], (latents - skip) / scale, jnp.ones([1] * latents.ndim))

    def _denoise(
        self, tables: Tables, noisy: Array, clean: Array, given: Array, sigma: Array, keys: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """The estimate of the clean window is `skip + scale * output`. Given frames enter without noise."""
        sigma = jnp.expand_dims(sigma, range(1, noisy.ndim))
        shrink = lax.rsqrt(1 + sigma**2)
        inputs = jnp.where(jnp.expand_dims(given, range(2, noisy.ndim)), clean, shrink * noisy)
        return shrink * inputs, sigma * shrink, self.transformer(inputs, given, tables, dropout_keys=keys)
