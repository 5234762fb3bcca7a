"""Fitting a simulator's calibration on validation forecasts."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import MOST_MEMBERS, InputError, listing
from jaxretro._util.progress import progress_bar
from jaxretro.core.binding import Binding
from jaxretro.core.calibration import Calibration, Table, student
from jaxretro.core.cells import cell_weights
from jaxretro.core.clock import agree, common_interval
from jaxretro.core.observation import checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.calibrating_sums import Sums, errors_and_spreads
from jaxretro.forecast.collection import require_counts
from jaxretro.forecast.ensembles import require_forecasts, stream
from jaxretro.forecast.starts import Case, plan_cases
from jaxretro.scores.intervals import require_level

log = logging.getLogger(__name__)

LEVELS = (0.5, 0.8, 0.9, 0.95)

_FLOOR = 1e-5  # of a field's size: a spread below it is rounding
_CALIBRATION_STREAM = 2**31 - 2  # so that no forecast with the same seed has the same noise


def calibrate(
    sim: Simulator,
    validation: Sequence[Trajectory],
    *,
    members: int = 16,
    start: int | None = None,
    starts: int = 1,
    steps: int | None = None,
    levels: Iterable[float] = (),
    seed: int = 0,
    perturbation: float = 0.0,
    climate: Sequence[Trajectory] | None = None,
    symmetries: bool | Symmetries | Mapping[str, Any] = False,
    memory_gb: float | None = None,
) -> Simulator:
    """Returns a copy of `sim` whose spread is corrected, and which has conformal intervals, by field and lead.

    It holds for forecasts like those that it is fitted on, so start these as you will start those.

    Args:
        sim: the simulator. A calibration that it has is replaced.
        validation: trajectories that it was not trained on, and will not be scored on.
        members: the size of each ensemble. Forecasts may have another.
        start: the frames given, to the first forecast if there are several; by default, as few as possible.
        starts: the forecasts in each trajectory, evenly spaced.
        steps: the leads to fit. By default, to each trajectory's end; with `starts`, so many that each forecast
            overlaps half the next; six or more in a lone trajectory do not overlap.
        levels: those of further intervals, besides 0.5, 0.8, 0.9 and 0.95.
        seed: draws the noise, afresh for each forecast.
        perturbation: as for `rollout`. The calibration then holds only for forecasts with the same.
        climate: as for `rollout`.
        symmetries: as for `rollout`; likewise.
        memory_gb: what it may take on each device; by default, what is free there.
    """
    data, levels = _checked(sim, validation, members, seed, perturbation or symmetries), sorted({*LEVELS, *levels})
    for level in levels:
        require_level(level)
    raw = sim.with_calibration(None).bind(data[0])
    binding, data = raw.binding, [raw.binding.regrid(trajectory) for trajectory in data]
    cases = plan_cases(data, binding.span(raw.history_length), raw.time_stride, start, starts, steps)
    for case in cases:
        checked_conditions(raw, data[case.trajectory][: case.start], raw.history_length)
    step = _common_step(data, binding)
    if perturbation and climate is None:
        climate = data[0].dataset.split("train")
    options: dict[str, Any] = {"perturbation": perturbation, "climate": climate, "symmetries": symmetries}
    options |= {"members": members, "devices": local_devices(), "memory_gb": memory_gb}

    floor = _floor(binding, data[0][cases[0].start - 1 : cases[0].start + 1])
    sums, leads = _add_up(raw, data, cases, floor, seed, options)
    spread = sums.spread_factors(members, leads)
    calibration = Calibration(
        channels=binding.channels,
        members=members,
        trajectories=len({case.trajectory for case in cases if case.steps >= leads}),
        spread=_table(spread),
        levels=tuple(levels),
        widths=tuple(_table(sums.bounds(level, leads) / spread / student(members, level)) for level in levels),
        floor=_table(floor[None])[0],
        time_stride=raw.time_stride,
        step=step,
        perturbation=perturbation,
        symmetries=bool(symmetries),
    )
    _say_what_holds(calibration, len(data))
    return sim.with_calibration(calibration)


def _checked(sim: Simulator, validation: Sequence[Trajectory], members: int, seed: int, free: Any) -> list[Trajectory]:
    require_forecasts(sim)
    require_counts(seed, members=members)
    if not 2 <= members <= MOST_MEMBERS:
        raise InputError(f"a spread takes from 2 to {MOST_MEMBERS} members; got {members}")
    if not sim.is_probabilistic and not free:
        raise InputError(
            "a deterministic simulator has no spread to calibrate; retrofit it, or give it a perturbation or symmetries"
        )
    if not (data := [validation] if isinstance(validation, Trajectory) else list(validation)):
        raise InputError("there are no validation trajectories to calibrate on")
    return data


def _common_step(data: Sequence[Trajectory], binding: Binding) -> float | None:
    interval = common_interval(map(binding.interval_of, data))
    for trajectory in data:
        if interval and (own := binding.interval_of(trajectory)) and not agree(own, interval):
            raise InputError(
                f"{trajectory.source} has frames {own:.4g} apart, and others {interval:.4g}, "
                "so their leads differ; calibrate on trajectories of one kind"
            )
    return interval and interval * binding.time_stride


def _floor(binding: Binding, frames: Trajectory) -> Float[np.ndarray, " channel"]:
    binding.check_values(fields := np.asarray(binding.select(frames)), frames.source)
    size = np.abs(np.asarray(binding.normalise(jax.numpy.asarray(fields)))).reshape(-1, len(binding.names)).mean(axis=0)
    return _FLOOR * np.where(size > 0, size, 1)


def _add_up(
    sim: Simulator, data: list[Trajectory], cases: list[Case], floor: np.ndarray, seed: int, options: dict[str, Any]
) -> tuple[Sums, int]:
    """Also gives the leads that are fitted: those before any member blows up."""
    leads = max(case.steps for case in cases)
    sums, counts = Sums(len(data), leads, floor), np.bincount([case.trajectory for case in cases])
    root = jax.random.fold_in(jax.random.key(seed), _CALIBRATION_STREAM)
    with progress_bar() as progress:
        bar = progress.add_task("calibrating", total=sum(case.steps for case in cases))
        for index, start, steps in cases:
            trajectory, key = data[index], jax.random.fold_in(jax.random.fold_in(root, index), start)
            sizes = cell_weights(trajectory)
            sizes = np.ones(math.prod(trajectory.grid)) if sizes is None else sizes.ravel().astype(np.float64)
            fluid = np.flatnonzero(sizes)
            weights = sizes[fluid] / sizes.sum() / counts[index]
            chunks = stream(sim, trajectory[:start], steps, key=key, **options)
            for lead, frame in zip(range(leads), _measured(sim, trajectory, start, chunks), strict=False):
                errors, spreads = (each.reshape(-1, len(floor))[fluid] for each in frame)
                if not np.isfinite([errors, spreads]).all():
                    leads = _stop_at(lead, trajectory)
                    break
                sums.add(index, lead, errors, spreads, weights)
                progress.advance(bar)
    return sums, leads


def _measured(
    sim: Simulator, trajectory: Trajectory, start: int, chunks: Iterable[Array]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each frame's errors and spreads."""
    for chunk in chunks:
        stop = start + chunk.shape[1] * sim.time_stride
        truth = np.asarray(sim.binding.select(trajectory[start - 1 + sim.time_stride : stop : sim.time_stride]))
        sim.binding.check_values(truth, trajectory.source)
        measures, start = jax.device_get(errors_and_spreads(chunk, truth, sim.binding)), stop
        del chunk  # or it would be held while the next is made
        yield from zip(*measures, strict=True)


def _stop_at(lead: int, trajectory: Trajectory) -> int:
    if not lead:
        raise InputError(f"a member blows up in its first step on {trajectory.source}, so nothing can be calibrated")
    log.warning("A member blows up at step %d on %s, so the fit ends before that", lead + 1, trajectory.source)
    return lead


def _table(values: Float[np.ndarray, "lead channel"]) -> Table:
    return tuple(tuple(float(f"{value:.5g}") for value in row) for row in values)


def _say_what_holds(calibration: Calibration, trajectories: int) -> None:
    count = calibration.trajectories
    there = f"{count} validation trajector{'y is' if count == 1 else 'ies are'}"
    there += f", at lead {calibration.leads}," if count < trajectories else ""
    needed = {level: math.ceil(level / (1 - level) - 1e-9) for level in calibration.levels}
    short = [f"{needed[level]} for {100 * level:g}%" for level in needed if needed[level] > count]
    if short and count >= needed[0.9]:
        log.info("There are enough trajectories for the promise at 90%%. Higher levels take more: %s", listing(short))
    elif short:
        log.warning(
            "%s too few for the conformal promise, which takes %s. Such intervals are estimates, and may cover less",
            *(there, listing(short)),
        )
    log.info(
        "The promise is marginal: it holds on average over cells and over new trajectories like these, "
        "and not for each cell, region or trajectory"
    )
