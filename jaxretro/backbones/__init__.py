"""The built-in model families. A checkpoint can name these and nothing else."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from jaxtyping import Array, Key

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import merged, parse, unparse
from jaxretro.backbones.lola import (
    DiffusionConfig,
    Lola,
    LolaAutoencoder,
    LolaConfig,
    LolaDiffusion,
    LolaDiffusionConfig,
    ReconstructionConfig,
)
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.core.binding import Binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import named_arrays, shapes_built_by, with_arrays
from jaxretro.layers.modulation import NoiseConfig, blank_branch

Sim = TypeVar("Sim", bound=Simulator)

#: Each family's simulator and the type of its config.
FAMILIES: dict[str, tuple[Any, type[Any]]] = {
    "lola": (Lola, LolaConfig),
    "lola_autoencoder": (LolaAutoencoder, ReconstructionConfig),
    "lola_diffusion": (LolaDiffusion, LolaDiffusionConfig),
    "poseidon": (Poseidon, PoseidonConfig),
    "walrus": (Walrus, WalrusConfig),
}


def family_config(family: str, values: Mapping[str, Any]) -> Any:
    if family not in list(FAMILIES):
        raise InputError(f"there is no family {family!r}; the choices are {listing(FAMILIES)}")
    return parse(FAMILIES[family][1], values, "model")


def scratch_defaults(family: str) -> dict[str, Any]:
    """The settings in which a new model differs from a config that lacks them, as a converted one does."""
    return getattr(FAMILIES[family][0], "from_scratch", {}) if family in list(FAMILIES) else {}


def build(
    family: str,
    values: Mapping[str, Any],
    data: Sequence[Trajectory],
    key: Key[Array, ""],
    autoencoder: Simulator | None = None,
) -> Simulator:
    """An untrained simulator with these settings, for this data. A Lola may take a trained `autoencoder`."""
    config, cls = family_config(family, merged(scratch_defaults(family), values)), FAMILIES[family][0]
    if autoencoder is None:
        return cls.for_data(config, data, key)
    if not issubclass(cls, Lola):
        raise InputError(f"{family} takes no autoencoder")
    return cls.for_data(config, data, key, autoencoder)


def as_denoiser(sim: Simulator, diffusion: DiffusionConfig, key: Key[Array, ""]) -> Simulator:
    """The diffusion retrofit of a deterministic Lola."""
    if not isinstance(sim, Lola) or sim.is_probabilistic:
        kind = f"{'probabilistic ' * sim.is_probabilistic}{sim.family}"
        raise InputError(f"only a deterministic Lola can become a diffusion model, and this is a {kind}")
    return LolaDiffusion.from_lola(sim, diffusion, key)


def blank(cls: type[Sim], config: object, binding: Binding, noise: NoiseConfig | None) -> Sim:
    """The shapes of a simulator, to fill from a file."""
    return blank_branch(shapes_built_by(partial(cls, config, binding)), noise)  # type: ignore[arg-type,call-arg]


def configure(sim: Sim, **changes: Any) -> Sim:
    """A built-in simulator with other settings, such as Walrus's `jitter=False`, on the same weights."""
    if sim.family is None:
        raise InputError(f"{type(sim).__name__} is not built in, so it has no settings to change")
    config = sim.accept(family_config(sim.family, merged(unparse(sim.config), changes)))  # type: ignore[attr-defined]
    if config == sim.config:  # type: ignore[attr-defined]
        return sim
    changed = blank(type(sim), config, sim.binding, sim.noise_config)
    arrays, wanted = named_arrays(sim), named_arrays(changed)
    if {name: array.shape for name, array in arrays.items()} != {name: array.shape for name, array in wanted.items()}:
        raise InputError(f"the weights do not fit another {listing(changes)}")
    changed.hub_commit = sim.hub_commit
    return with_arrays(changed, arrays).with_precision(sim.precision)
