"""Gathering each trajectory's measures into the labelled scores of an evaluation."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float

from jaxretro.evaluation.measures import ForecastMeasures, TruthMeasures, ensemble_sizes
from jaxretro.evaluation.plan import Plan
from jaxretro.evaluation.results import ALL_METRICS, METRICS
from jaxretro.scores.spectra import spectral_error, wavenumbers

#: As a share of the true frame's variance, so that the spectral error has no units.
_SPECTRAL_FLOOR = 1e-6
#: A field that varies by less than this share of its mean is constant but for float32's rounding.
_ROUNDING = 1e-6

_DIMENSIONS = {
    **dict.fromkeys(ALL_METRICS, ("model", "trajectory", "lead", "field")),
    **{f"{metric}_by_size": ("model", "trajectory", "size", "lead") for metric in METRICS},
    "rank_histogram": ("model", "trajectory", "field", "rank"),
    "spectrum": ("model", "trajectory", "field", "wavenumber"),
    "true_spectrum": ("trajectory", "field", "wavenumber"),
    "true_mean": ("trajectory", "lead", "field"),
    "true_variance": ("trajectory", "lead", "field"),
}


class Tally:
    """Threads may add different trajectories at once. What is never added stays NaN."""

    def __init__(self, plan: Plan, members: Mapping[str, int]) -> None:
        self.members, most = members, max(members.values())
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
            name: np.full([len(self.labels[axis]) for axis in axes], np.nan, np.float32)
            for name, axes in _DIMENSIONS.items()
        }

    def add(self, index: int, truth: TruthMeasures, forecasts: Mapping[str, ForecastMeasures]) -> None:
        """Takes the measures of all of a trajectory's frames."""
        self._write((index,), true_spectrum=truth.spectrum.mean(axis=0))
        self._write((index,), true_mean=truth.mean, true_variance=truth.variance)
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
        scale = _field_scale(scores["true_mean"].astype(float), scores["true_variance"].astype(float))
        scaled = (scores["crps"] / scale).where(~np.isinf(scores["crps"]), np.inf)
        return scores.assign(field_scale=scale, scaled_crps=scaled).assign_coords(
            members=("model", list(self.members.values()))
        )

    def _scores(self, forecast: ForecastMeasures, truth: TruthMeasures) -> dict[str, np.ndarray]:
        # Infinity, not NaN: means skip NaN, and a member that diverged must not be averaged away.
        finite = np.isfinite(forecast.by_size[..., 0]) & np.isfinite(forecast.by_size[..., 1])
        by_size = np.where(finite[..., None], forecast.by_size, np.inf)
        by_size[:, :, 0, METRICS.index("ssr")] = np.nan  # one member has no spread
        finite = finite[:, :, -1]

        spectra = np.asarray(forecast.spectrum), np.asarray(truth.spectrum)
        spectral = spectral_error(*spectra, self.labels["wavenumber"], _SPECTRAL_FLOOR * truth.variance)
        spectral = np.where((truth.variance > 0) | ~finite, _or_infinity(spectral), np.nan)
        scores = {"energy": _or_infinity(forecast.energy), "spectral_error": spectral}
        scores["spectrum"] = _or_infinity(forecast.spectrum).mean(axis=0)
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


def _field_scale(mean: xr.DataArray, variance: xr.DataArray) -> xr.DataArray:
    """Each field's standard deviation over all scored frames; NaN if it is constant.

    Not each frame's own, which is 0 for a flow that starts at rest and would let that frame decide the mean.
    """
    frames = ["trajectory", "lead"]
    scale = (variance.mean(frames) + mean.var(frames)) ** 0.5
    return scale.where(scale > _ROUNDING * abs(mean.mean(frames))).astype(np.float32)
