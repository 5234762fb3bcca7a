"""Which rows an evaluation rolls out, and how each draws its members."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from jaxretro._util.errors import InputError, listing
from jaxretro.core.calibration import Calibration
from jaxretro.core.simulator import Simulator
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.results import BOTH, FREE_BASELINES, PERTURBED, SAMPLED, TRUE_FRAMES
from jaxretro.forecast.ensembles import prepare
from jaxretro.forecast.programs import Rollout
from jaxretro.forecast.sampling import has_symmetries

log = logging.getLogger(__name__)


class Sampler(NamedTuple):
    """A model, by its name, and what makes its members differ besides a noise branch."""

    model: str
    members: int
    perturbation: float = 0.0
    symmetries: bool | Symmetries = False

    def calibration(self, sim: Simulator, history: Trajectory) -> Calibration | None:
        fitted = sim.calibration
        # A model's other rows are meant to differ, and need no warning.
        if not fitted or (fitted.perturbation, fitted.symmetries) != (self.perturbation, bool(self.symmetries)):
            return None
        return sim.calibration_for(history, self.perturbation, self.symmetries)

    def prepare(
        self,
        sim: Simulator,
        history: Trajectory,
        steps: int,
        key: Array | None,
        devices: Sequence[jax.Device],
        offsets: Any,
    ) -> Rollout:
        """`offsets` are its perturbations, or their shape."""
        if sim.calibration:
            sim = sim.with_calibration(self.calibration(sim, history))
        return prepare(
            sim, history, steps, self.members, key, None, devices, offsets, self.symmetries, self.perturbation
        )


def choose_rows(
    sims: Mapping[str, Simulator],
    histories: Sequence[Trajectory],
    members: int,
    baseline: str | None,
    amplitude: float,
    symmetries: bool | Symmetries | None,
) -> dict[str, Sampler]:
    """The models' own rows, and the free ensembles of one. There is a history for each kind of trajectory."""
    rows: dict[str, Sampler] = {}
    for name, sim in sims.items():
        # An ensemble that was calibrated with sampled symmetries is calibrated only with them.
        always = bool(sim.is_probabilistic and sim.calibration and sim.calibration.symmetries)
        always = always and _can_sample(name, sim, histories)
        rows[name] = Sampler(name, members if sim.is_probabilistic else 1, symmetries=always)
        if symmetries and sim.is_probabilistic and not always:
            if (sampled := f"{name}+{SAMPLED}") in sims:
                raise InputError(f"a model cannot be named {sampled}, like the row in which {name} samples symmetries")
            rows[sampled] = Sampler(name, members, symmetries=symmetries)
    if (source := _model_to_vary(sims, baseline)) is None:
        return rows
    if symmetries is None:
        symmetries = _can_sample(source, sims[source], histories)
    free = {PERTURBED: (amplitude, False), SAMPLED: (0.0, symmetries), BOTH: (amplitude, symmetries)}
    wanted = {PERTURBED: amplitude, SAMPLED: symmetries, BOTH: amplitude and symmetries}
    return rows | {name: Sampler(source, members, *how) for name, how in free.items() if wanted[name]}


def check_names(models: Collection[str], rows: Collection[str], baseline: str | None) -> None:
    if taken := [name for name in models if name in FREE_BASELINES]:
        raise InputError(f"a model cannot be named {taken[0]}, like a baseline")
    names = in_order(models, rows)
    if baseline is not None and baseline not in names:
        raise InputError(f"there is no row {baseline!r} to be the baseline; the rows are {listing(names, len(names))}")
    if [name for name in names if name not in FREE_BASELINES] == [baseline]:
        raise InputError(f"{baseline} is the only model, so there is none to compare with it as the baseline")


def in_order(models: Collection[str], rows: Collection[str]) -> list[str]:
    """The models as they were given, and then the free baselines."""
    own = [name for model in models for name in (model, f"{model}+{SAMPLED}") if name == model or name in rows]
    return [*dict.fromkeys(own), *(name for name in FREE_BASELINES if name in (*TRUE_FRAMES, *rows))]


def _model_to_vary(sims: Mapping[str, Simulator], baseline: str | None) -> str | None:
    """Which is best is known only afterwards. The last is a good guess, since a fine-tuned model follows its base."""
    deterministic = [name for name, sim in sims.items() if not sim.is_probabilistic]
    return baseline if baseline in deterministic else next(reversed(deterministic), None)


def _can_sample(name: str, sim: Simulator, histories: Sequence[Trajectory]) -> bool:
    try:
        if not all(has_symmetries(sim, history) for history in histories):
            return False
        for history in histories:
            if history.constant_fields is not None or history.has_solid:  # which the model must take under jit
                prepare(sim, history, 1, 1, symmetries=True).trace_chunk(sim.frames_per_call)
    except InputError as error:
        log.warning("No row samples symmetries with %s: %s", name, error)
        return False
    return True
