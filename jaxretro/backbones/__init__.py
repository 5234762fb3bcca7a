"""The built-in model families. A checkpoint can name these and nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Key

from jaxretro.backbones.lola import Lola, LolaConfig
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.binding import Binding
from jaxretro.errors import InputError, listing
from jaxretro.noise import NoiseConfig, blank_branch
from jaxretro.settings import parse, unparse
from jaxretro.simulator import Simulator
from jaxretro.trajectory import Trajectory
from jaxretro.weights import named_arrays, with_arrays

Sim = TypeVar("Sim", bound=Simulator)

#: Each family's simulator and the type of its config.
FAMILIES: dict[str, tuple[Any, type[Any]]] = {
    "lola": (Lola, LolaConfig),
    "poseidon": (Poseidon, PoseidonConfig),
    "walrus": (Walrus, WalrusConfig),
}


def family_config(family: str, values: Mapping[str, Any]) -> Any:
    if family not in list(FAMILIES):
        raise InputError(f"there is no family {family!r}; the choices are {listing(FAMILIES)}")
    return parse(FAMILIES[family][1], values, "model")


def build(family: str, values: Mapping[str, Any], data: Sequence[Trajectory], key: Key[Array, ""]) -> Simulator:
    """An untrained simulator with these settings, for this data."""
    config = family_config(family, values)
    return FAMILIES[family][0].for_data(config, data, key)


def blank(cls: type[Sim], config: object, binding: Binding, noise: NoiseConfig | None) -> Sim:
    """The shapes of a simulator, to fill from a file."""
    return blank_branch(jax.eval_shape(lambda: cls(config, binding, nnx.Rngs(0))), noise)  # type: ignore[arg-type,call-arg]


def configure(sim: Sim, **changes: Any) -> Sim:
    """A built-in simulator with other settings, such as Walrus's `jitter=False`, on the same weights."""
    if sim.family is None:
        raise InputError(f"{type(sim).__name__} is not built in, so it has no settings to change")
    config = sim.accept(family_config(sim.family, _merged(unparse(sim.config), changes)))  # type: ignore[attr-defined]
    changed = blank(type(sim), config, sim.binding, sim.noise_config)
    arrays, wanted = named_arrays(sim), named_arrays(changed)
    if {name: array.shape for name, array in arrays.items()} != {name: array.shape for name, array in wanted.items()}:
        raise InputError(f"the weights do not fit another {listing(changes)}")
    return with_arrays(changed, arrays).with_precision(sim.precision)


def _merged(values: Any, changes: Any) -> Any:
    if not isinstance(values, Mapping) or not isinstance(changes, Mapping):
        return changes
    return {**values, **{key: _merged(values.get(key), change) for key, change in changes.items()}}
