"""What an evaluation gives, and its aggregates."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from jaxretro._util.errors import InputError, listing
from jaxretro.evaluation.film import Film
from jaxretro.scores import bootstrap
from jaxretro.scores.bootstrap import TABLE_LEVEL, Interval

#: The paper's.
METRICS = ("crps", "vrmse", "ssr")
ALL_METRICS = (*METRICS, "scaled_crps", "energy", "spectral_error")
#: The rows that are made of the data's own frames, and so have its spectrum and its range.
TRUE_FRAMES = ("persistence", "climatology")
FREE_BASELINES = (*TRUE_FRAMES, "perturbed")

Breakdown = Literal["field", "lead", "regime", "size"]


class Row(NamedTuple):
    model: str
    metric: str
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` gives: every score, and their medians and intervals over trajectories.

    Attributes:
        scores: each metric over `(model, trajectory, lead, field)`, with spectra, rank histograms and scores
            by ensemble size; its attributes record the method. `lead` counts frames of the data after the last one
            given. A score is infinite where a member is not finite, and NaN where it does not apply: past the end of a
            shorter trajectory, or the spread of one member. `blown_up` also marks a member that is finite but far off.
        film: a few frames of the first trajectory.
        chosen_baseline: the row that the user asked to compare with, if any.
    """

    scores: xr.Dataset
    film: Film
    chosen_baseline: str | None = None
    _resampled: dict[tuple[str, str | None], xr.DataArray] = field(default_factory=dict, init=False, repr=False)

    @property
    def models(self) -> list[str]:
        """All rows, with the free baselines last."""
        return self.scores["model"].values.tolist()

    @property
    def simulators(self) -> list[str]:
        return [model for model in self.models if model not in FREE_BASELINES]

    @property
    def free_baselines(self) -> list[str]:
        return [model for model in self.models if model in FREE_BASELINES]

    @property
    def baseline(self) -> str:
        """Unless chosen: the best deterministic model, else the first model, and for a lone one the best free one.

        Where all are deterministic, the best is the candidate, and so the runner-up is the baseline.
        """
        if self.chosen_baseline is not None:
            return self.chosen_baseline
        if len(self.simulators) == 1:
            return self.best(self.free_baselines)
        deterministic = [model for model in self.simulators if self.members(model) == 1]
        if deterministic == self.simulators:
            deterministic.remove(self.best(deterministic))
        return self.best(deterministic or self.simulators[:1])

    @property
    def candidate(self) -> str:
        """The best model besides the baseline."""
        return self.best([model for model in self.simulators if model != self.baseline])

    @property
    def deciding_metric(self) -> str:
        """The CRPS, and for several fields the scaled one, since their units would otherwise decide."""
        several = self.scores.sizes["field"] > 1 and self.scores["field_scale"].notnull().any()
        return "scaled_crps" if several else "crps"

    def best(self, models: list[str]) -> str:
        """The one with the lowest `deciding_metric`, of those that do not blow up clearly more often than another."""
        stable = [model for model in models if not any(self.is_less_stable(model, other) for other in models)]
        return min(stable, key=lambda model: self.median(model, self.deciding_metric).median)

    def members(self, model: str) -> int:
        return int(self.scores["members"].sel(model=model))

    def per_trajectory(self, model: str, metric: str) -> Float[np.ndarray, " trajectory"]:
        """The unweighted mean over leads and fields."""
        return self.scores[metric].sel(model=model).mean(["lead", "field"]).values

    def blown_up(self, model: str) -> Bool[np.ndarray, " trajectory"]:
        return self.scores["blown_up"].sel(model=model).any(["lead", "field"]).values

    def blow_ups(self, model: str) -> int:
        """On how many trajectories a member blew up, to finite values or not. A median does not show these."""
        return int(self.blown_up(model).sum())

    def blow_ups_by(self, by: Breakdown) -> xr.DataArray:
        """Over `(model, by)`. Each size has the count of the whole ensemble."""
        blown = self.scores["blown_up"].any([axis for axis in ("lead", "field") if axis != by])
        counts = (blown.groupby("regime") if by == "regime" else blown).sum("trajectory")
        return counts.broadcast_like(self.scores[by] if by == "size" else counts).transpose("model", by)

    def is_less_stable(self, model: str, other: str) -> bool:
        """Whether it blows up more often than chance would explain."""
        return bootstrap.clearly_more(self.blown_up(model), self.blown_up(other))

    def summary(self, metrics: tuple[str, ...] = METRICS) -> list[Row]:
        """The bootstrap median over trajectories, with its 95% interval. One member has no spread-skill row."""
        return [
            Row(model, metric, *self.median(model, metric))
            for model in self.models
            for metric in metrics
            if metric != "ssr" or self.members(model) > 1
        ]

    def median(self, model: str, metric: str = "crps") -> Interval:
        """The median over trajectories and its 95% interval, as `(median, low, high)`."""
        return bootstrap.bootstrap_median(self.per_trajectory(model, metric))

    def improvement(self, model: str, baseline: str, metric: str = "crps") -> Interval:
        """How much lower `model` scores than `baseline`, in percent."""
        return bootstrap.bootstrap_improvement(
            self.per_trajectory(model, metric), self.per_trajectory(baseline, metric)
        )

    def medians(self, metric: str, by: Breakdown, level: int = TABLE_LEVEL) -> xr.DataArray:
        """Bootstrap medians over `(model, by, bound)`; the bounds are `median`, `low` and `high`."""
        return intervals(self._resample(metric, by), level)

    def improvements(self, metric: str, by: Breakdown, baseline: str | None = None) -> xr.DataArray:
        """How much lower each model scores than the baseline, in percent, laid out as `medians`."""
        samples = self._resample(metric, by)
        gains = bootstrap.percent_lower(samples.values, samples.sel(model=[baseline or self.baseline]).values)
        return intervals(samples.copy(data=gains), TABLE_LEVEL)

    def _resample(self, metric: str, by: Breakdown) -> xr.DataArray:
        if (metric, by) not in self._resampled:
            offered = METRICS if by == "size" else ALL_METRICS
            if metric not in offered or by not in ("field", "lead", "regime", "size"):
                raise InputError(f"there is no {metric} by {by}; {listing(offered)} go by field, lead, regime or size")
            scores = self.scores[f"{metric}_by_size" if by == "size" else metric]
            scores = scores.mean([axis for axis in ("lead", "field") if axis in scores.dims and axis != by])
            samples = scores.groupby("regime").map(resample) if by == "regime" else resample(scores)
            self._resampled[metric, by] = samples.transpose("model", by, "resample")
        return self._resampled[metric, by]


def resample(scores: xr.DataArray) -> xr.DataArray:
    """Bootstrap medians, with `resample` in place of `trajectory`."""
    return xr.apply_ufunc(
        bootstrap.resampled_medians, scores, input_core_dims=[["trajectory"]], output_core_dims=[["resample"]]
    )


def intervals(samples: xr.DataArray, level: int) -> xr.DataArray:
    """With `bound` in place of `resample`."""
    bounds = xr.apply_ufunc(
        bootstrap.interval, samples, level, input_core_dims=[["resample"], []], output_core_dims=[["bound"]]
    )
    return bounds.assign_coords(bound=list(Interval._fields))
