"""What an evaluation gives, and its aggregates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxretro.scores.bootstrap import Interval, bootstrap_improvement, bootstrap_median

METRICS = ("crps", "vrmse", "ssr")
REFERENCES = ("persistence", "climatology")


class Row(NamedTuple):
    model: str
    metric: str
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    """
    Attributes:
        scores: `crps`, `vrmse` and `ssr` over `(model, trajectory, lead, field)`. `lead` counts frames of the data
            after the last one given. A score is infinite where a member diverged, and NaN where it does not apply:
            past the end of a shorter trajectory, or the spread of one member.
        snapshots: frames of the first trajectory, as `{label: {lead: frame}}`.
    """

    scores: xr.Dataset
    snapshots: dict[str, dict[int, Float[np.ndarray, "*space channel"]]]

    @property
    def models(self) -> list[str]:
        return self.scores["model"].values.tolist()

    def members(self, model: str) -> int:
        return int(self.scores["members"].sel(model=model))

    def per_trajectory(self, model: str, metric: str) -> Float[np.ndarray, " trajectory"]:
        """The unweighted mean over leads and fields."""
        return self.scores[metric].sel(model=model).mean(["lead", "field"]).values

    def diverged(self, model: str) -> int:
        return int(np.isinf(self.per_trajectory(model, "crps")).sum())

    def summary(self) -> list[Row]:
        """The bootstrap median over trajectories, with its 95% interval. One member has no spread-skill row."""
        return [
            Row(model, metric, *bootstrap_median(self.per_trajectory(model, metric)))
            for model in self.models
            for metric in METRICS
            if metric != "ssr" or self.members(model) > 1
        ]

    def improvement(self, model: str, baseline: str, metric: str = "crps") -> Interval:
        """How much lower `model` scores than `baseline`, in percent."""
        return bootstrap_improvement(self.per_trajectory(model, metric), self.per_trajectory(baseline, metric))
