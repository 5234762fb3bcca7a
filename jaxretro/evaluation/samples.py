"""From every forecast's scores to independent samples, and to estimates with intervals over those."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from scipy.special import fdtrc

from jaxretro.scores import bootstrap
from jaxretro.scores.bootstrap import TABLE_LEVEL, Interval

_COUNTS = "rank_histogram", "event_forecasts", "event_hits"


def independent(scores: xr.Dataset) -> xr.Dataset:
    """With one entry along `trajectory` for each block of starts: their mean, or for counts and blow-ups their sum."""
    if "start" not in scores.dims:
        return scores
    blocks = scores["block"].values
    trajectories, starts = np.nonzero(blocks >= 0)
    _, firsts = np.unique(blocks[trajectories, starts], return_index=True)

    def joined(name: str, variable: xr.Variable) -> xr.Variable:
        if "start" not in variable.dims:
            return variable
        variable = variable.transpose("trajectory", "start", ...)
        values = variable.values[trajectories, starts]
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            total, count = (np.add.reduceat(x, firsts, dtype=float) for x in (np.where(known, values, 0), known))
            values = total > 0 if values.dtype == bool else total / (count > 0 if name in _COUNTS else count)
        return xr.Variable(("trajectory", *variable.dims[2:]), values)

    labels = scores.coords.to_dataset().drop_dims("start").isel(trajectory=trajectories[firsts])
    variables = {name: joined(str(name), each.variable) for name, each in scores.data_vars.items()}
    coords = labels.assign_coords(trajectory=np.arange(len(firsts))).coords
    return xr.Dataset(variables, coords, scores.attrs).transpose("model", "trajectory", ...)


def runs_differ(
    scores: Float[np.ndarray, "model trajectory start"], blocks: Int[np.ndarray, "trajectory start"]
) -> bool:
    """Whether the blocks of one run score more alike than those of different runs, by an F test of each row.

    Then they are not independent.
    """
    runs, count = len(blocks), int(blocks.max()) + 1
    if runs in (1, count):
        return False
    with np.errstate(all="ignore"):
        means = [
            np.stack([scores[:, run, own == block].mean(axis=1) for block in np.unique(own[own >= 0])], 1, dtype=float)
            for run, own in enumerate(blocks)
        ]
        within = sum(each.var(axis=1) * each.shape[1] for each in means)
        between = np.concatenate(means, axis=1).var(axis=1) * count - within
        chances = fdtrc(runs - 1, count - runs, (between / (runs - 1)) / (within / (count - runs)))
    return bool((100 * len(scores) * chances < 100 - TABLE_LEVEL).any())


def median_over(scores: xr.DataArray, level: int = TABLE_LEVEL) -> xr.DataArray:
    """With `bound` in place of `trajectory`: `median`, `low` and `high`."""
    return _bounds(lambda values: bootstrap.median_interval(values, level), "median", scores)


def mean_over(scores: xr.DataArray, level: int = TABLE_LEVEL) -> xr.DataArray:
    """With `bound` in place of `trajectory`: `mean`, `low` and `high`."""
    return _bounds(lambda values: bootstrap.mean_interval(values, level), "mean", scores)


def improvement_over(scores: xr.DataArray, baseline: str) -> xr.DataArray:
    """How much lower each model scores, in percent, laid out as by `median_over`."""
    return _bounds(bootstrap.improvement_interval, "median", scores, scores.sel(model=baseline, drop=True))


def _bounds(estimate: Callable[..., np.ndarray], first: str, *scores: xr.DataArray) -> xr.DataArray:
    bounds = xr.apply_ufunc(
        estimate, *scores, input_core_dims=[["trajectory"]] * len(scores), output_core_dims=[["bound"]]
    )
    return bounds.assign_coords(bound=[first, *Interval._fields[1:]])
