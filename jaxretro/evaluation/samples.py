"""From every forecast's scores to independent samples, and to estimates with intervals over those."""

from collections.abc import Callable

import numpy as np
import xarray as xr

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
