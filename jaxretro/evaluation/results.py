"""What an evaluation gives, and its aggregates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from jaxretro._util.errors import InputError, listing
from jaxretro.evaluation.samples import improvement_over, independent, mean_over, median_over
from jaxretro.scores import bootstrap
from jaxretro.scores.bootstrap import TABLE_LEVEL, Interval
from jaxretro.scores.events import Outcomes, perfect_frequencies

if TYPE_CHECKING:
    from jaxretro.evaluation.film import Film

#: The paper's.
METRICS = ("crps", "vrmse", "ssr")
ALL_METRICS = (*METRICS, "scaled_crps", "energy", "spectral_error")
#: The rows that are made of the data's own frames, and so have its spectrum and its range.
TRUE_FRAMES = ("persistence", "climatology")
#: Those that a deterministic model gives with no training.
FREE_ENSEMBLES = PERTURBED, SAMPLED, BOTH = "perturbed", "symmetries", "perturbed+symmetries"
FREE_BASELINES = (*TRUE_FRAMES, *FREE_ENSEMBLES)
#: Skill over climatology ends where a row's CRPS reaches this share of climatology's.
NO_SKILL = 0.95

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
        scores: each metric over `(model, trajectory, lead, field)`, with `start` after `trajectory` if there are
            several; its attributes record the method. `lead` counts frames of the data after the last one
            given. A score is infinite where a member is not finite, and NaN where it does not apply: past the end of a
            shorter trajectory, or the spread of one member. `blown_up` also marks a member that is finite but far off.
        film: a few frames of the first forecast.
        chosen_baseline: the row that the user asked to compare with, if any.
    """

    scores: xr.Dataset
    film: "Film"
    chosen_baseline: str | None = None

    @cached_property
    def copies(self) -> "Evaluation | None":
        """That of the trajectories which copy training ones, if only some do. All else here leaves those out."""
        return (
            Evaluation(self.scores.isel(trajectory=self._set_apart), self.film, self.baseline)
            if self._set_apart.any()
            else None
        )

    @cached_property
    def unseen(self) -> xr.Dataset:
        """`scores` without the `copies`."""
        return self.scores.isel(trajectory=~self._set_apart) if self._set_apart.any() else self.scores

    @cached_property
    def samples(self) -> xr.Dataset:
        """What medians and intervals are taken over: `unseen`, averaged over the starts of each trajectory or block."""
        return independent(self.unseen)

    @property
    def count(self) -> int:
        """Of the `samples`."""
        return self.samples.sizes["trajectory"]

    @property
    def sample_name(self) -> str:
        return "trajectories" if self.count == self.unseen.sizes["trajectory"] else "blocks"

    @cached_property
    def _set_apart(self) -> Bool[np.ndarray, " trajectory"]:
        copied = self.scores["copy_of"].values != "" if "copy_of" in self.scores else np.zeros(1, bool)
        return copied & ~copied.all()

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

    @cached_property
    def baseline(self) -> str:
        """Unless chosen: the best free ensemble, if there are such and a model is an ensemble too.

        Else the best forecast from elsewhere beside a simulator, else the best deterministic model, else the first
        model, and for a lone one the best free baseline. Where all are deterministic simulators, the best is the
        candidate, and so the runner-up is the baseline.
        """
        if self.chosen_baseline is not None:
            return self.chosen_baseline
        if len(self.simulators) == 1:
            return self.best(self.free_baselines)
        deterministic = [model for model in self.simulators if self.members(model) == 1]
        outside = [model for model in self.simulators if self.is_outside(model)]
        outside = outside if outside != self.simulators else []
        free = [model for model in self.models if model in FREE_ENSEMBLES]
        if free and deterministic != self.simulators:
            return self.best(free)
        if outside:
            return self.best(outside)
        if deterministic == self.simulators:
            deterministic.remove(self.best(deterministic))
        return self.best(deterministic or self.simulators[:1])

    @cached_property
    def candidate(self) -> str:
        """The best model besides the baseline; against a free ensemble, the best ensemble."""
        others = [model for model in self.simulators if model != self.baseline]
        ensembles = [model for model in others if self.members(model) > 1]
        return self.best(ensembles if ensembles and self.baseline in FREE_ENSEMBLES else others)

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

    def is_outside(self, model: str) -> bool:
        """Whether it was given as a forecast, and not rolled out here."""
        return "outside" in self.scores.coords and bool(self.scores["outside"].sel(model=model))

    def per_trajectory(self, model: str, metric: str) -> Float[np.ndarray, " trajectory"]:
        """For each of the `samples`, the unweighted mean over leads and fields."""
        return self._averaged(metric).values[self.models.index(model)]

    def blown_up(self, model: str) -> Bool[np.ndarray, " trajectory"]:
        return self.samples["blown_up"].values[self.models.index(model)].any(axis=(1, 2))

    def blow_ups(self, model: str) -> int:
        """On how many trajectories a member blew up, to finite values or not. A median does not show these."""
        return int(self.blown_up(model).sum())

    def blow_ups_by(self, by: Breakdown) -> xr.DataArray:
        """Over `(model, by)`. Each size has the count of the whole ensemble."""
        blown = self.samples["blown_up"].any([axis for axis in ("lead", "field") if axis != by])
        counts = (blown.groupby("regime") if by == "regime" else blown).sum("trajectory")
        return counts.broadcast_like(self.scores[by] if by == "size" else counts).transpose("model", by)

    def is_less_stable(self, model: str, other: str) -> bool:
        """Whether it blows up more often than chance would explain."""
        return bootstrap.clearly_more(self.blown_up(model), self.blown_up(other))

    def summary(self, metrics: tuple[str, ...] = METRICS) -> list[Row]:
        """The median over trajectories, with its 95% interval. One member has no spread-skill row."""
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
        """Medians over `(model, by, bound)`; the bounds are `median`, `low` and `high`."""
        return self._broken_down(partial(median_over, level=level), metric, by)

    def improvements(self, metric: str, by: Breakdown, baseline: str | None = None) -> xr.DataArray:
        """How much lower each model scores than the baseline, in percent, laid out as `medians`."""
        return self._broken_down(partial(improvement_over, baseline=baseline or self.baseline), metric, by)

    def means(self, name: str, *by: str, level: int = TABLE_LEVEL) -> xr.DataArray:
        """Of any variable, such as `coverage` or `brier`, over `(model, *by, bound)`: `mean`, `low` and `high`."""
        if name not in self.samples or not {"trajectory", *by} <= set(self.samples[name].dims):
            raise InputError(f"there is no {name} by {listing(by)}; the scores hold {listing(self.scores, 64)}")
        return mean_over(self._averaged(name, *by), level).transpose(..., *by, "bound")

    def reliability(self, model: str, event: str) -> xr.Dataset:
        """For each `probability` that the members can give: the `count` of cells, and the event's `frequency` there.

        `expected` is that frequency for a perfect ensemble of this size, whose probabilities are only samples too.
        """
        members, own = self.members(model), self.samples.sel(model=model, event=event, drop=True)
        counts = own[["event_forecasts", "event_hits"]].isel(rank=slice(members + 1)).sum("trajectory")
        counts = counts.rename(rank="probability").assign_coords(probability=np.arange(members + 1) / members)
        count, hits = counts["event_forecasts"].astype(float), counts["event_hits"].astype(float)
        expected = count.copy(data=perfect_frequencies(Outcomes(count.values, hits.values)))
        return xr.Dataset({"count": count, "frequency": hits / count.where(count > 0), "expected": expected})

    def horizon(self, model: str) -> Interval:
        """The first lead at which its median CRPS is not 5% below climatology's; infinite if there is none."""
        scores = self._averaged(self.deciding_metric, "lead")
        ratio = scores.sel(model=model) / scores.sel(model="climatology")
        ended = median_over(ratio).sel(bound=["median", "high", "low"]).transpose("bound", "lead") >= NO_SKILL
        return Interval(*(float(self.scores["lead"][row.argmax()]) if row.any() else np.inf for row in ended.values))

    def _averaged(self, name: str, *by: str) -> xr.DataArray:
        if (key := (name, *by)) not in self._averages:
            scores = self.samples[name]
            self._averages[key] = scores.mean([x for x in scores.dims if x not in ("model", "trajectory", *by)])
        return self._averages[key]

    @cached_property
    def _averages(self) -> dict[tuple[str, ...], xr.DataArray]:
        return {}

    def _broken_down(
        self, estimate: Callable[[xr.DataArray], xr.DataArray], metric: str, by: Breakdown
    ) -> xr.DataArray:
        offered = METRICS if by == "size" else ALL_METRICS
        if metric not in offered or by not in ("field", "lead", "regime", "size"):
            raise InputError(f"there is no {metric} by {by}; {listing(offered)} go by field, lead, regime or size")
        scores = self._averaged(f"{metric}_by_size" if by == "size" else metric, by)
        return (scores.groupby("regime").map(estimate) if by == "regime" else estimate(scores)).transpose(
            "model", by, "bound"
        )
