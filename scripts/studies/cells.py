"""The study's cells, each one family on one system with one seed, and their settings."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxretro._util.composition import compose, read_recipe
from jaxretro._util.errors import MOST_MEMBERS, InputError, listing
from jaxretro._util.settings import merged, override, parse, settings, unparse
from jaxretro.core.family import find_family
from jaxretro.core.noise import DiffusionConfig
from jaxretro.data.simulation import SimulationConfig
from jaxretro.evaluation.results import FREE_BASELINES
from jaxretro.training.config import TrainConfig, at_equal_compute, require_trainable_ensemble

_CONFIGS = Path(__file__).resolve().parent / "configs"
SEEDS = (0, 1, 2)
BASE, FINETUNED, PAPER, OURS, DIFFUSION = "base", "finetuned", "paper", "ours", "diffusion"


class Cell(NamedTuple):
    seed: int
    system: str
    family: str

    def folder(self, out: Path) -> Path:
        return out / self.system / self.family / f"seed_{self.seed}"


@settings
class ScoringConfig:
    members: Annotated[int, Field(ge=2, le=MOST_MEMBERS)]
    start: PositiveInt
    perturbation: NonNegativeFloat | None
    symmetries: bool


@settings
class AutoencoderStage:
    model: dict[str, Any]
    train: TrainConfig


@settings
class DiffusionStage:
    model: DiffusionConfig
    changes: dict[str, Any]


@settings
class CellConfig:
    """Each of the `recipes`, and diffusion, trains with `retrofit` and its own changes to that."""

    data: SimulationConfig
    scoring: ScoringConfig
    model: dict[str, Any]
    base: TrainConfig
    retrofit: TrainConfig
    recipes: dict[Annotated[str, Field(pattern=r"^\w+$")], dict[str, Any]]
    autoencoder: AutoencoderStage | None = None
    diffusion: DiffusionStage | None = None

    @property
    def models(self) -> list[str]:
        return [BASE, FINETUNED, *self.recipes, *([DIFFUSION] if self.diffusion else [])]

    def changed(self, changes: dict[str, Any]) -> TrainConfig:
        """`retrofit` with these changes, which may name a `recipe`, and as many steps as its compute pays for."""
        if "steps" in changes:
            raise InputError("a recipe's steps follow from the compute of retrofit.steps; change that")
        own = {key: value for key, value in changes.items() if key != "recipe"}
        recipe = read_recipe(changes["recipe"], "") if "recipe" in changes else {}
        config = parse(TrainConfig, merged(merged(unparse(self.retrofit), recipe), own), "a recipe")
        steps = self.retrofit.network_calls() // dataclasses.replace(config, unroll=1).network_calls(1)
        return at_equal_compute(dataclasses.replace(config, steps=steps))


def choose_cells(
    seeds: Sequence[int] = SEEDS, systems: Sequence[str] | None = None, families: Sequence[str] | None = None
) -> list[Cell]:
    """Seed by seed, so that the table is whole early. By default, all systems and families."""
    chosen = []
    for kind, given in {"systems": systems, "families": families}.items():
        known = sorted(path.stem for path in (_CONFIGS / kind).glob("*.yaml"))
        if unknown := [name for name in given or () if name not in known]:
            raise InputError(f"the study's {kind} are {listing(known)}, and not {listing(unknown)}")
        chosen.append(given or known)
    return list(itertools.starmap(Cell, itertools.product(seeds, *chosen)))


def cell_config(cell: Cell, assignments: Sequence[str] = ()) -> CellConfig:
    layers = [
        str(_CONFIGS / f"{name}.yaml") for name in ("shared", f"families/{cell.family}", f"systems/{cell.system}")
    ]
    values = compose({"extends": [f"demo/{cell.family}", *layers]}, "")
    augment = {"augment": values.pop("augment")}
    own = {"base": augment | {"seed": 2 * cell.seed}, "retrofit": augment | {"seed": 2 * cell.seed + 1}}
    values = merged(values, own | ({"autoencoder": {"train": augment}} if "autoencoder" in values else {}))
    config = parse(CellConfig, override(values, assignments), f"the study's {cell.family}")

    # Bad settings are refused now, and not after the stages before them.
    if taken := [name for name in config.recipes if name in (BASE, FINETUNED, DIFFUSION, *FREE_BASELINES)]:
        raise InputError(f"a recipe cannot be named {taken[0]}, like another row")
    find_family(cell.family).parse(config.model)
    for changes in config.recipes.values():
        require_trainable_ensemble(config.changed(changes))
    if config.diffusion:
        config.changed(config.diffusion.changes)
    return config
