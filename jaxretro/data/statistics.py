"""A dataset's `stats.yaml`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jaxretro._util.errors import InputError
from jaxretro._util.settings import read_yaml
from jaxretro.core.scales import KINDS
from jaxretro.core.trajectory import Statistics
from jaxretro.data.well_file import Field


def read_statistics(path: Path, fields: Sequence[Field]) -> Statistics:
    """Those that the file holds."""
    stored = read_yaml(path) if path.read_bytes().strip() else {}
    statistics: Statistics = {}
    for kind in (kind for kind in KINDS if stored.get(kind) is not None):
        if not isinstance(stored[kind], dict):
            raise InputError(f"{path}: {kind} should hold `field: value` lines")
        statistics[kind] = {}
        for field in (field for field in fields if field.time_varying or not kind.endswith("delta")):
            if (entry := stored[kind].get(field.name)) not in (None, []):
                statistics[kind] |= _by_channel(entry, kind, field, path)
    return statistics


def _by_channel(entry: Any, kind: str, field: Field, path: Path) -> dict[str, float]:
    """One number stands for all components, as in The Well's reader."""
    said, count = f"{path}: the {kind} of {field.name} is {entry}", len(field.channels)
    try:
        values = np.broadcast_to(np.array(entry, np.float64).ravel(), count)
    except (TypeError, ValueError):
        raise InputError(f"{said}, but must be one number" + f", or {count}" * (count > 1)) from None
    is_scale = not kind.startswith("mean")
    if not np.isfinite(values).all() or (is_scale and values.min() < 0):
        raise InputError(
            f"{said}, but must be finite{' and not negative' * is_scale}; correct it, or delete it to have it computed"
        )
    return dict(zip(field.channels, values.tolist(), strict=True))


def write_statistics(path: Path, fields: Sequence[Field], statistics: Statistics) -> None:
    nested = {
        kind: {
            field.name: np.reshape([values[name] for name in field.channels], (len(field.grid),) * field.order).tolist()
            for field in fields
            if field.channels[0] in values
        }
        for kind, values in statistics.items()
    }
    path.write_text(yaml.safe_dump(nested), encoding="utf-8")
