"""Making a family's simulators: new ones, ones to fill from a file, and ones with other settings."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Key

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import merged, unparse
from jaxretro.core.binding import Binding
from jaxretro.core.family import find_family, nearest_family
from jaxretro.core.noise import DiffusionConfig, NoiseConfig
from jaxretro.core.scales import standardising_binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.tuning import set_limits
from jaxretro.core.weights import named_arrays, plain_attributes, shapes_built_by, with_arrays
from jaxretro.layers.modulation import blank_branch

Sim = TypeVar("Sim", bound=Simulator)

# These come with the weights, or they change no result.
_NOT_COMPARED = re.compile(
    r"(len\()?(binding|calibration)\b|(hub_commit|noise_embedding)\b|(.*\.)?(precision$|limits\.)"
)


def build(
    name: str,
    values: Mapping[str, Any],
    data: Sequence[Trajectory],
    key: Key[Array, ""],
    autoencoder: Simulator | None = None,
) -> Simulator:
    """An untrained simulator with these settings, for this data. A latent model takes a trained `autoencoder`."""
    family = find_family(name)
    config = family.scratch_config(values)
    if autoencoder is not None:
        if family.create_on_autoencoder is None:
            raise InputError(f"{name} takes no autoencoder")
        return family.create_on_autoencoder(config, data, key, autoencoder)
    if family.create:
        return family.create(config, data, key)
    return initialised(family.simulator, config, standardising_binding(data), key)


def initialised(cls: type[Sim], config: object, binding: Binding, key: Key[Array, ""]) -> Sim:
    return jax.jit(lambda key: cls(config, binding, nnx.Rngs(key)))(key)  # type: ignore[arg-type,call-arg]


def as_denoiser(sim: Simulator, diffusion: DiffusionConfig, key: Key[Array, ""]) -> Simulator:
    """The diffusion retrofit of a deterministic simulator."""
    family = nearest_family(sim)
    if sim.is_probabilistic:
        raise InputError("only a deterministic model can become a diffusion model, and this one is probabilistic")
    if family.as_denoiser is None:
        raise InputError(f"a {family.name or type(sim).__name__} cannot become a diffusion model")
    return family.as_denoiser(sim, diffusion, key)


def blank(cls: type[Sim], config: object, binding: Binding, noise: NoiseConfig | None) -> Sim:
    """The shapes of a simulator, to fill from a file."""
    return blank_branch(shapes_built_by(partial(cls, config, binding)), noise)  # type: ignore[arg-type,call-arg]


def configure(sim: Sim, **changes: Any) -> Sim:
    """A family's simulator with other settings, such as Walrus's `jitter=False`, on the same weights."""
    family = nearest_family(sim)
    if not family.name:
        raise InputError(f"{type(sim).__name__} belongs to no family, so it has no settings to change")
    config = family.reconfigure(sim, family.parse(merged(unparse(sim.config), changes)))  # type: ignore[attr-defined]
    if config == sim.config:  # type: ignore[attr-defined]
        return sim
    require_as_built(sim)
    changed = blank(type(sim), config, sim.binding, sim.noise_config)
    arrays, wanted = named_arrays(sim), named_arrays(changed)
    if {name: array.shape for name, array in arrays.items()} != {name: array.shape for name, array in wanted.items()}:
        raise InputError(f"the weights do not fit another {listing(changes)}")
    changed.hub_commit = sim.hub_commit
    return set_limits(with_arrays(changed, arrays).with_precision(sim.precision), sim.limits)


def require_as_built(sim: Simulator) -> None:
    """Refuses a family's simulator that holds more than its config and binding would bring back."""
    built = blank(type(sim), sim.config, sim.binding, sim.noise_config)  # type: ignore[attr-defined]
    ours, theirs = (
        deciding_attributes(each) | {name: str(array.shape) for name, array in named_arrays(each).items()}
        for each in (sim, built)
    )
    if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        raise InputError(
            f"this {type(sim).__name__} differs from its config in {listing(changed, 3)}, which would be lost; "
            "keep settings in the config, and change them with jaxretro.configure"
        )


def deciding_attributes(sim: Simulator) -> dict[str, str]:
    return {key: value for key, value in plain_attributes(sim).items() if not _NOT_COMPARED.match(key)}
