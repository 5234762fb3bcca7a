"""The noise branch: one embedding of a random vector, and AdaLN heads that turn it into modulations."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Key

from jaxretro._util.errors import InputError
from jaxretro._util.settings import parse
from jaxretro.core.noise import Blocks, NoiseConfig
from jaxretro.core.simulator import Simulator
from jaxretro.core.tuning import set_limits
from jaxretro.layers.linear import Mlp
from jaxretro.layers.norms import LayerNorm
from jaxretro.layers.stack import map_blocks, stack

Sim = TypeVar("Sim", bound=Simulator)

# Small, so that a retrofit starts at the deterministic model; not zero, or equal members would have no spread to grow.
HEAD_SCALE = 0.01


class NoiseEmbedding(nnx.Module):
    parameter_group = "new"

    def __init__(self, config: NoiseConfig, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.mlp = Mlp(config.features, hidden, width, rngs)
        self.norm = LayerNorm(width)

    def __call__(self, noise: Float[Array, "batch noise"]) -> Float[Array, "batch embedding"]:
        return self.norm(self.mlp(noise))


def apply_heads(
    heads: Mlp, embedding: Float[Array, "batch embedding"], parts: int
) -> Float[Array, "block part batch width"]:
    """Runs a stack of AdaLN heads, one per block."""
    outputs = map_blocks(lambda head: head(embedding), heads, heads.hidden.limits)
    return rearrange(outputs, "block batch (part width) -> block part batch width", part=parts)


class Modulation(nnx.Module):
    """A place where noise may enter a network. It has no weights and gives zeros until `retrofit` adds its head.

        scale, shift, gate = self.modulation(embedding)  # each (batch, width)

    Args:
        width: the channels to modulate.
        parts: how many vectors of that width to give.
        hidden: the head's hidden width; `width` by default.
        embedding: the width of the noise's embedding, for all of a simulator; by default that of the noise.
        blocks: for a scanned stack, its depth. The result then has a leading block axis.
        in_decoder: whether it lies in a U-Net's decoder, which by default takes no noise.
    """

    parameter_group = "new"

    def __init__(
        self,
        width: int,
        parts: int = 3,
        *,
        hidden: int | None = None,
        embedding: int | None = None,
        blocks: int | None = None,
        in_decoder: bool = False,
    ) -> None:
        self.width = width
        self.parts = parts
        self.hidden = hidden or width
        self.embedding = embedding
        self.blocks = blocks
        self.in_decoder = in_decoder
        self.chosen: tuple[int, ...] = ()
        self.heads: Mlp | None = nnx.data(None)

    def add_heads(self, embedding: int, chosen: tuple[int, ...], rngs: nnx.Rngs) -> None:
        def head(rngs: nnx.Rngs) -> Mlp:
            mlp = Mlp(embedding, self.hidden, self.parts * self.width, rngs, output_scale=HEAD_SCALE)
            assert mlp.output.bias is not None
            mlp.output.bias[...] *= 0
            return mlp

        self.chosen = chosen
        self.heads = stack(head, len(chosen), rngs)

    def __call__(self, embedding: Float[Array, "batch embedding"] | None) -> Float[Array, "*block part #batch width"]:
        batch = 1 if embedding is None else len(embedding)
        modulation = jnp.zeros((self.blocks or 1, self.parts, batch, self.width), jnp.float32)
        if self.heads is not None and embedding is not None:
            outputs = apply_heads(self.heads, embedding, self.parts)
            everywhere = len(outputs) == len(modulation)
            modulation = outputs if everywhere else modulation.at[jnp.array(self.chosen)].set(outputs)
        return modulation if self.blocks else modulation[0]


def retrofit(sim: Sim, *, key: Key[Array, ""], features: int = 32, blocks: Blocks | None = None) -> Sim:
    """Returns a copy of `sim` with a fresh noise branch. Its members start close to the deterministic forecast.

    Args:
        sim: a deterministic simulator; it is left as it was.
        key: draws the new weights.
        features: the width of the noise vector.
        blocks: `all`; `encoder`, the default of a U-Net; `half` for every second of the default; or numbers in a stack.
    """
    config = parse(
        NoiseConfig, {"features": features, "blocks": default_blocks(sim) if blocks is None else blocks}, "retrofit"
    )
    if sim.is_probabilistic:
        what = "is a diffusion model" if sim.noise_embedding is None else "has a noise branch"
        raise InputError(f"the simulator {what} already; train it as it is")
    sim = nnx.clone(sim)
    sim.calibration = None  # that of a free ensemble
    sites = [site for site in _sites(sim) if config.blocks == "all" or not site.in_decoder]
    if not sites:
        raise InputError(f"{type(sim).__name__} has no Modulation, so noise has nowhere to enter")
    rngs = nnx.Rngs(key)
    own = next((site.embedding for site in sites if site.embedding), None)
    hidden, width = own or 4 * features, own or features  # the paper's equation 2
    sim.noise_embedding = NoiseEmbedding(config, hidden, width, rngs)
    for site in sites:
        if site.blocks:
            site.add_heads(width, config.chosen(site.blocks), rngs)
    if single := [site for site in sites if not site.blocks]:
        for index in config.chosen(len(single)):
            single[index].add_heads(width, (0,), rngs)
    return set_limits(sim.with_precision(sim.precision), sim.limits)


def default_blocks(sim: Simulator) -> Blocks:
    return "encoder" if any(site.in_decoder for site in _sites(sim)) else "all"


def _sites(sim: Simulator) -> list[Modulation]:
    return [module for _, module in nnx.iter_modules(sim) if isinstance(module, Modulation)]


def blank_branch(sim: Sim, config: NoiseConfig | None) -> Sim:
    """The shapes of `sim` with the branch that `config` describes, if any: a model to fill from a file."""
    if config is None:
        return sim
    return jax.eval_shape(
        lambda sim: retrofit(sim, key=jax.random.key(0), features=config.features, blocks=config.blocks), sim
    )
