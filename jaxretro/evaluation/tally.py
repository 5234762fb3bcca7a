"""Gathering each trajectory's measures into the labelled scores of an evaluation."""

import math
from collections.abc import Mapping

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float

from jaxretro.evaluation.measures import ForecastMeasures, TruthMeasures, ensemble_sizes
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.evaluation.results import ALL_METRICS, METRICS, TRUE_FRAMES
from jaxretro.scores.metrics import pooled_deviation, vrmse_scale
from jaxretro.scores.spectra import spectral_error, wavenumbers

#: As a share of the true frame's variance, so that the spectral error has no units.
_SPECTRAL_FLOOR = 1e-6
#: A forecast has blown up where it is this many times further off than any true frame is.
_BLOW_UP = 10
_REACH_OF_ZEROS = 1e5
#: In a field's units squared, and so beyond float32 for fields that are not.
_SQUARES = ("spectrum", "true_spectrum", "true_variance")

_DIMENSIONS = {
    **dict.fromkeys((*ALL_METRICS, "peak_error"), ("model", "trajectory", "lead", "field")),
    **{f"{metric}_by_size": ("model", "trajectory", "size", "lead") for metric in METRICS},
    "rank_histogram": ("model", "trajectory", "field", "rank"),
    "spectrum": ("model", "trajectory", "field", "wavenumber"),
    "true_spectrum": ("trajectory", "field", "wavenumber"),
    "true_mean": ("trajectory", "lead", "field"),
    "true_variance": ("trajectory", "lead", "field"),
}


class Tally:
    """Threads may add different trajectories at once. What is never added stays NaN."""

    def __init__(self, plan: EvaluationPlan, members: Mapping[str, int], conventions: str) -> None:
        self.members, most = members, max(members.values())
        self.conventions, self.points = conventions, math.prod(plan.grid)
        self.labels = {
            "model": np.array(list(members)),
            "trajectory": np.arange(len(plan.lengths)),
            "lead": plan.leads,
            "field": np.array(plan.binding.names),
            "size": np.array(ensemble_sizes(most)),
            "rank": np.arange(most + 1),
            "wavenumber": wavenumbers(plan.grid),
        }
        self.arrays = {
            name: np.full([len(self.labels[axis]) for axis in axes], np.nan, float if name in _SQUARES else np.float32)
            for name, axes in _DIMENSIONS.items()
        }

    def add(self, index: int, truth: TruthMeasures, forecasts: Mapping[str, ForecastMeasures]) -> None:
        """Takes the measures of all of a trajectory's frames."""
        self._write((index,), true_spectrum=_squared(truth.amplitudes).mean(axis=0))
        self._write((index,), true_mean=truth.mean, true_variance=_squared(truth.deviation))
        for row, name in enumerate(self.members):
            with np.errstate(all="ignore"):  # diverged members and uniform fields are dealt with by name
                self._write((row, index), **self._scores(forecasts[name], truth))

    def of(self, index: int) -> dict[str, np.ndarray]:
        """Views of one trajectory's scores."""
        return {
            name: self.arrays[name].swapaxes(0, axes.index("trajectory"))[index] for name, axes in _DIMENSIONS.items()
        }

    def finish(self) -> xr.Dataset:
        scores = xr.Dataset({name: (axes, self.arrays[name]) for name, axes in _DIMENSIONS.items()}, self.labels)
        scale = _field_scale(scores)
        with np.errstate(over="ignore"):
            scaled = (scores["crps"] / scale).where(~np.isinf(scores["crps"]), np.inf)
        return scores.assign(field_scale=scale, scaled_crps=scaled, blown_up=_blown_up(scores, scale)).assign_coords(
            members=("model", list(self.members.values()))
        )

    def _scores(self, forecast: ForecastMeasures, truth: TruthMeasures) -> dict[str, np.ndarray]:
        # Infinity, not NaN: means skip NaN, and a member that diverged must not be averaged away.
        finite = np.isfinite(forecast.by_size[..., 0]) & np.isfinite(forecast.by_size[..., 1])
        by_size = np.array(forecast.by_size)
        # Here and not on the device, since it takes all of a trajectory's frames.
        scale = vrmse_scale(truth.mean, truth.deviation, self.points, self.conventions, np)
        by_size[..., METRICS.index("vrmse")] /= np.expand_dims(scale, -1)
        by_size[~finite] = np.inf
        by_size[:, :, 0, METRICS.index("ssr")] = np.nan  # one member has no spread
        finite = finite[:, :, -1]

        power, true_power, variance = map(_squared, (forecast.amplitudes, truth.amplitudes, truth.deviation))
        spectral = spectral_error(power, true_power, self.labels["wavenumber"], _SPECTRAL_FLOOR * variance)
        spectral = np.where((variance > 0) | ~finite, _or_infinity(spectral), np.nan)
        scores = {
            "energy": _or_infinity(forecast.energy),
            "spectral_error": spectral,
            "peak_error": np.asarray(forecast.peak_error),
        }
        scores["spectrum"] = _or_infinity(power).mean(axis=0)
        for metric, values in zip(METRICS, np.moveaxis(by_size, -1, 0), strict=True):
            scores[metric] = values[..., -1]
            scores[f"{metric}_by_size"] = (np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1)).T
        if forecast.ranks is not None:
            scores["rank_histogram"] = np.sum(forecast.ranks, axis=0, where=finite[..., None], dtype=float)
        return scores

    def _write(self, place: tuple[int, ...], **values: ArrayLike) -> None:
        """Short trajectories and single members fill only the start of their axes."""
        for name, array in values.items():
            self.arrays[name][place][tuple(map(slice, np.shape(array)))] = array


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
    reach = errors.sel(model=list(TRUE_FRAMES)).max(["model", "trajectory", "lead"])
    # True frames do not differ in a steady field. One that is always zero has no size, nor any units.
    reach = reach.clip(min=scale.fillna(abs(scores["true_mean"]).max(["trajectory", "lead"])))
    return (errors > _BLOW_UP * reach.where(reach > 0, _REACH_OF_ZEROS)) | np.isinf(errors) | np.isinf(scores["crps"])
