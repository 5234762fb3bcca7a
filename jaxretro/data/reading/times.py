"""Times as numbers with CF units, which is how trajectories hold them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxretro._util.errors import InputError

_KEYS = ("units", "calendar")


def as_numbers(variable: Any) -> Any:
    """An xarray variable. Dates and durations take the units that they were stored in, or else the longest that fit."""
    import xarray as xr

    if variable.dtype.kind not in "MmO":
        return variable
    encoding = {key: variable.encoding[key] for key in _KEYS if key in variable.encoding} | {"dtype": np.float64}
    variable = xr.Variable(variable.dims, variable.values, variable.attrs, encoding)
    return xr.coders.CFTimedeltaCoder().encode(xr.coders.CFDatetimeCoder().encode(variable))


def in_units(times: np.ndarray, own: Mapping[str, Any], wanted: Mapping[str, Any]) -> np.ndarray:
    """Each of a run's files may count from its own start."""
    if "units" not in own or "units" not in wanted or own["units"] == wanted["units"]:
        return times
    import xarray as xr

    ours, theirs = ({key: each[key] for key in _KEYS if key in each} for each in (own, wanted))
    try:
        stored = xr.Dataset({"time": ("entry", times.astype(np.float64).ravel(), ours)})
        decoded = xr.decode_cf(stored, decode_timedelta=True)["time"].variable
        decoded.encoding = theirs
        if (converted := as_numbers(decoded)) is not decoded:
            return converted.values.reshape(times.shape)
    except (ValueError, OverflowError, KeyError, ImportError) as error:
        raise InputError(f"its times in {own['units']} cannot be put in {wanted['units']}: {error}") from None
    raise InputError(f"its times are in {own['units']}, and another file's in {wanted['units']}")
