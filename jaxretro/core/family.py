"""A family of models as one record, and finding it by its name or by a simulator."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from jaxtyping import Array, Key, PyTree

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import merged, parse
from jaxretro.core import noise
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory

ENTRY_POINTS = "jaxretro.families"
BUILT_IN = {
    "imported": "jaxretro.backbones.imported:IMPORTED",
    "lola": "jaxretro.backbones.lola:LOLA",
    "lola_autoencoder": "jaxretro.backbones.lola:AUTOENCODER",
    "lola_diffusion": "jaxretro.backbones.lola:DIFFUSION",
    "poseidon": "jaxretro.backbones.poseidon:POSEIDON",
    "walrus": "jaxretro.backbones.walrus:WALRUS",
}
_by_class: dict[type, "Family"] = {}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """All that checkpoints and commands know of a kind of model. A package offers one as an entry point of the group
    `jaxretro.families`, under the family's name.

    Attributes:
        name: what checkpoints and `family=` call it.
        simulator: its class, which takes `(config, binding, rngs)` and keeps the first as `config`.
        config: a frozen dataclass of its settings.
        retrofit_defaults: the training settings that `jaxretro retrofit` starts from, as in a config file; None if it
            takes no noise branch.
        scratch_defaults: the settings in which a new model differs from the defaults of `config`.
        converter: `module:name` of its `jaxretro.converters.Converter`, which is imported only when it is used.
        exporter: likewise, of the function that plans its export.
        convolves: whether `advance` may hold convolutions, whose gradient a CPU takes slowly within a loop.
        create: gives an untrained model from `(config, data, key)`. By default it standardises the data's fields.
        create_on_autoencoder: the same from `(config, data, key, autoencoder)`, for a latent model.
        as_denoiser: gives a diffusion model from `(sim, diffusion, key)`.
        reconfigure: gives the config to go on with from `(sim, config)`, when a user asks for that. It may refuse.
        unused_weights: gives the prefixes of the weights that `(sim, trajectory)` never uses. Training freezes those.
        replace_draws: gives one call's draws from `(sim, drawn, given)`, where a user gives `noise=`.
        count_members: gives the members in a user's `noise=`.
        summary: gives from `(sim)` the lines that `jaxretro inspect` prints in place of the config.
        origin: where its models come from, if they cannot be trained from scratch.
    """

    name: str
    simulator: type[Simulator]
    config: type
    retrofit_defaults: Mapping[str, Any] | None = dataclasses.field(default_factory=dict)
    scratch_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    converter: str | None = None
    exporter: str | None = None
    convolves: bool = True
    create: Callable[[Any, Sequence[Trajectory], Key[Array, ""]], Simulator] | None = None
    create_on_autoencoder: Callable[[Any, Sequence[Trajectory], Key[Array, ""], Any], Simulator] | None = None
    as_denoiser: Callable[[Any, noise.DiffusionConfig, Key[Array, ""]], Simulator] | None = None
    reconfigure: Callable[[Any, Any], Any] = lambda sim, config: config
    unused_weights: Callable[[Any, Trajectory], tuple[str, ...]] = lambda sim, trajectory: ()
    replace_draws: Callable[[Any, PyTree, PyTree], PyTree] = noise.replace_draws
    count_members: Callable[[PyTree], int] = noise.count_members
    summary: Callable[[Any], Iterable[str]] | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        if not dataclasses.is_dataclass(self.config) or self.config.__hash__ is None:
            raise InputError(f"the config of the family {self.name} must be a frozen dataclass, to be static under jit")
        if _by_class.get(self.simulator, self).name != self.name:
            raise InputError(f"the family {self.name} needs a class of its own, and not {self.simulator.__name__}")
        _by_class[self.simulator], self.simulator.family = self, self.name or None

    def scratch_config(self, values: Mapping[str, Any]) -> Any:
        """The config of a new model."""
        if self.origin:
            raise InputError(f"the family {self.name} has no new models; one comes from {self.origin}")
        return self.parse(merged(self.scratch_defaults, values))

    def parse(self, values: object, source: object = "model") -> Any:
        """The config with these settings."""
        return parse(self.config, values, source, extra="forbid")


@dataclasses.dataclass(frozen=True)
class _NoSettings:
    pass


# The defaults, for a model of one's own.
Family(name="", simulator=Simulator, config=_NoSettings)  # type: ignore[type-abstract]


def family_names() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group=ENTRY_POINTS).names})


def find_family(name: str) -> Family:
    """A name selects among the installed packages, and so can bring no code."""
    if name not in BUILT_IN and name not in family_names():
        raise InputError(
            f"there is no family {name!r}; the choices are {listing(family_names(), 99)}. "
            "For another, install the package that provides it"
        )
    family = resolve_name(BUILT_IN[name]) if name in BUILT_IN else entry_points(group=ENTRY_POINTS)[name].load()
    if not isinstance(family, Family) or family.name != name:
        raise InputError(f"the entry point {name} of {ENTRY_POINTS} must be a jaxretro.Family of that name")
    return family


def nearest_family(sim: Simulator) -> Family:
    """Whose behaviour the simulator inherits."""
    return next(_by_class[cls] for cls in type(sim).__mro__ if cls in _by_class)


def family_of(sim: Simulator) -> str | None:
    """The name that would rebuild this very class. A subclass has none, since it may compute anything."""
    name = nearest_family(sim).name
    is_known = name in BUILT_IN or (name and name in family_names())
    return name if is_known and find_family(name).simulator is type(sim) else None


def is_built_in(sim: Simulator) -> bool:
    return family_of(sim) in BUILT_IN
