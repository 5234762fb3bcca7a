"""Gathering each forecast's measures into the labelled scores of an evaluation."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float

from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.measures import ForecastMeasures, TruthMeasures, ensemble_sizes
from jaxretro.evaluation.results import METRICS, TRUE_FRAMES
from jaxretro.evaluation.setting_up import Setup
from jaxretro.scores.events import Outcomes, brier_score
from jaxretro.scores.metrics import pooled_deviation, ratio_of, vrmse_scale
from jaxretro.scores.spectra import spectral_error, wavenumbers

#: As a share of the true frame's variance, so that the spectral error has no units.
_SPECTRAL_FLOOR = 1e-6
#: A forecast has blown up where it is this many times further off than any true frame is.
_BLOW_UP = 10
_REACH_OF_ZEROS = 1e5
_FRAMES = "trajectory", "start", "lead"
#: In a field's units squared, and so beyond float32 for fields that are not.
_SQUARES = "spectrum", "true_spectrum", "true_variance", "variance"
_PER_FRAME = (
    *METRICS,
    "energy",
    "spectral_error",
    "peak_error",
    "rmse",
    "spread",
    "coverage",
    "width",
    "mean",
    "variance",
)

#: The axes after `model`, `trajectory` and `start`. The truth's have no `model`. One with an empty axis is left out.
_AXES = {
    **dict.fromkeys((*_PER_FRAME, "true_mean", "true_variance"), ("lead", "field")),
    **{f"{metric}_by_size": ("size", "lead") for metric in METRICS},
    "rank_histogram": ("field", "rank"),
    **dict.fromkeys(("spectrum", "true_spectrum"), ("field", "wavenumber")),
    **dict.fromkeys(("brier", "plain_brier"), ("lead", "event")),
    **dict.fromkeys(("event_forecasts", "event_hits"), ("event", "rank")),
    "quantity_members": ("lead", "quantity", "member"),
    **dict.fromkeys(
        (*(f"quantity_{each}" for each in ("mean", "crps", "low", "high")), "true_quantity"), ("lead", "quantity")
    ),
}


class Tally:
    """Threads may add different cases at once. What is never added stays NaN."""

    def __init__(self, setup: Setup, members: Mapping[str, int], example: Trajectory, conventions: str) -> None:
        plan, most = setup.plan, max(members.values())
        self.members, self.conventions = members, conventions
        self.places = [(case.trajectory, at) for cases in plan.by_trajectory for at, case in enumerate(cases)]
        grid = plan.binding.regrid(example)
        self.walls = [grid.axes[axis] for axis in setup.questions.walls]
        positions = {
            f"{name}_position": np.asarray(grid.coordinates.get(name, np.arange(size)))
            for name, size in zip(grid.axes, grid.grid, strict=True)
            if name in self.walls
        }
        labels = positions | {
            "model": np.array(list(members)),
            "trajectory": np.arange(len(plan.by_trajectory)),
            "start": np.arange(max(map(len, plan.by_trajectory))),
            "lead": plan.leads,
            "field": np.array(plan.binding.names),
            "size": np.unique([size for count in members.values() for size in ensemble_sizes(count)]),
            "rank": np.arange(most + 1),
            "wavenumber": wavenumbers(plan.grid),
            "event": np.array([str(event) for event in setup.questions.events]),
            "quantity": np.array(setup.quantities.names),
            "member": np.arange(most),
        }
        profiles = {f"{of}profile_{name}": ("field", f"{name}_position") for name in self.walls for of in ("", "true_")}
        self.axes = {
            name: (*["model"] * (not name.startswith("true_")), "trajectory", "start", *axes)
            for name, axes in (_AXES | profiles).items()
            if all(len(labels[axis]) for axis in axes)
        }
        self.labels = {axis: labels[axis] for axes in self.axes.values() for axis in axes}
        self.arrays = {
            name: np.full([len(labels[axis]) for axis in axes], np.nan, float if name in _SQUARES else np.float32)
            for name, axes in self.axes.items()
        }

    def add(self, index: int, truth: TruthMeasures, forecasts: Mapping[str, ForecastMeasures]) -> None:
        """Takes the measures of all of a case's frames."""
        place = self.places[index]
        self._write(place, {f"true_{name}": values for name, values in self._statistics(truth).items()})
        if truth.quantities is not None:
            self._write(place, {"true_quantity": truth.quantities})
        for row, (name, members) in enumerate(self.members.items()):
            forecast = forecasts[name]
            with np.errstate(all="ignore"):  # diverged members and uniform fields are dealt with by name
                scores = self._statistics(forecast) | self._scores(forecast, truth, members)
                scores |= _answers(forecast, truth)
            self._write((row, *place), scores)

    def of(self, index: int) -> dict[str, np.ndarray]:
        """Views of one case's scores."""
        place = self.places[index]
        return {name: x[:, *place] if "model" in self.axes[name] else x[place] for name, x in self.arrays.items()}

    def finish(self) -> xr.Dataset:
        scores = xr.Dataset({name: (axes, self.arrays[name]) for name, axes in self.axes.items()}, self.labels)
        scale = _field_scale(scores)
        with np.errstate(over="ignore"):
            scaled = (scores["crps"] / scale).where(~np.isinf(scores["crps"]), np.inf)
        return scores.assign(
            scaled_crps=scaled,
            coverage=scores["coverage"].where(scale.notnull()),  # or a constant field's rounding would decide it
            field_scale=scale,
            blown_up=_blown_up(scores, scale),
        ).assign_coords(members=("model", list(self.members.values())))

    def _statistics(self, measures: TruthMeasures | ForecastMeasures) -> dict[str, ArrayLike]:
        """What the truth and forecasts have alike."""
        profiles = zip(self.walls, measures.profiles, strict=True)
        return {
            "mean": _or_infinity(measures.mean),
            "variance": _or_infinity(_squared(measures.deviation)),
            "spectrum": _or_infinity(_squared(measures.amplitudes)).mean(axis=0),
            **{f"profile_{name}": np.mean(values, axis=0, dtype=float) for name, values in profiles},
        }

    def _scores(self, forecast: ForecastMeasures, truth: TruthMeasures, members: int) -> dict[str, ArrayLike]:
        sizes = np.array(ensemble_sizes(members))
        crps, rmse, spread = np.moveaxis(np.array(forecast.by_size), -1, 0)
        # Here and not on the device, since it takes all of a forecast's frames.
        scale = vrmse_scale(truth.mean, truth.deviation, truth.points[0], self.conventions, np)
        by_size = {"crps": crps, "vrmse": rmse / np.expand_dims(scale, -1), "rmse": rmse, "spread": spread}
        by_size["ssr"] = ratio_of(spread, rmse, sizes, self.conventions)
        finite = np.isfinite(crps) & np.isfinite(rmse)
        scores: dict[str, ArrayLike] = {"energy": _or_infinity(forecast.energy), "peak_error": forecast.peak_error}
        for metric, values in by_size.items():
            # Infinity, not NaN: means skip NaN, and a member that diverged must not be averaged away.
            values = np.where(finite, values, np.inf)
            if metric in ("ssr", "spread"):
                values[..., 0] = np.nan  # one member has none
            scores[metric] = values[..., -1]
            if metric in METRICS:
                means = scores[f"{metric}_by_size"] = np.full((len(self.labels["size"]), len(values)), np.nan)
                means[self.labels["size"].searchsorted(sizes)] = (np.nansum(values, 1) / (~np.isnan(values)).sum(1)).T
        finite = finite[:, :, -1]

        power, true_power, variance = map(_squared, (forecast.amplitudes, truth.amplitudes, truth.deviation))
        spectral = spectral_error(power, true_power, self.labels["wavenumber"], _SPECTRAL_FLOOR * variance)
        scores["spectral_error"] = np.where((variance > 0) | ~finite, _or_infinity(spectral), np.nan)
        if forecast.ranks is not None:
            scores["rank_histogram"] = np.sum(forecast.ranks, axis=0, where=finite[..., None], dtype=float)
        if forecast.coverage_and_width is not None:
            coverage, width = forecast.coverage_and_width
            scores |= {"coverage": np.where(finite, coverage, 0), "width": _or_infinity(width)}
        return scores

    def _write(self, place: tuple[int, ...], values: Mapping[str, ArrayLike]) -> None:
        """Short forecasts and small ensembles fill only the start of their axes."""
        for name, array in values.items():
            self.arrays[name][place][tuple(map(slice, np.shape(array)))] = array


def _answers(forecast: ForecastMeasures, truth: TruthMeasures) -> dict[str, ArrayLike]:
    """On the user's quantities and thresholds."""
    answers: dict[str, ArrayLike] = {}
    if quantities := forecast.quantities:
        answers["quantity_members"] = quantities.members
        answers["quantity_mean"] = _or_infinity(np.mean(quantities.members, axis=-1, dtype=float))
        defined = np.isfinite(np.asarray(truth.quantities))  # or the forecast would be blamed
        answers["quantity_crps"] = np.where(defined, _or_infinity(quantities.crps), np.nan)
        answers["quantity_low"], answers["quantity_high"] = np.moveaxis(np.asarray(quantities.bounds), -1, 0)
    if counted := [each for each in (forecast.outcomes, quantities and quantities.outcomes) if each]:
        outcomes = Outcomes(*(np.concatenate(counts, axis=1, dtype=float) for counts in zip(*counted, strict=True)))
        answers |= {"brier": brier_score(outcomes), "plain_brier": brier_score(outcomes, fair=False)}
        answers["event_forecasts"], answers["event_hits"] = np.array(outcomes).sum(axis=1)
    return answers


def _or_infinity(values: Float[ArrayLike, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.where(np.isfinite(values), values, np.inf)


def _squared(values: Float[ArrayLike, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.square(values, dtype=float)


def _field_scale(scores: xr.Dataset) -> xr.DataArray:
    """Each field's standard deviation over all scored frames; NaN if it is constant.

    Not each frame's own, which is 0 for a flow that starts at rest and would let that frame decide the mean.
    """
    mean, variance = scores["true_mean"].values.astype(float), scores["true_variance"].values
    scored = ~np.isnan(mean[..., 0])
    return xr.DataArray(
        np.asarray(pooled_deviation(mean[scored], np.sqrt(variance[scored]), np), np.float32), dims="field"
    )


def _blown_up(scores: xr.Dataset, scale: xr.DataArray) -> xr.DataArray:
    """Where a member is not finite, or is far outside all that the data holds."""
    errors = scores["peak_error"].astype(float)
    reach = errors.sel(model=list(TRUE_FRAMES)).max(["model", *_FRAMES])
    # True frames do not differ in a steady field. One that is always zero has no size, nor any units.
    reach = reach.clip(min=scale.fillna(abs(scores["true_mean"]).max(_FRAMES)))
    return (errors > _BLOW_UP * reach.where(reach > 0, _REACH_OF_ZEROS)) | np.isinf(errors) | np.isinf(scores["crps"])
