"""A dataset's `stats.yaml`, and keeping the statistics that had to be computed."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import yaml

from jaxretro._util.errors import InputError, listing
from jaxretro._util.files import staged
from jaxretro._util.settings import read_yaml
from jaxretro.core.scales import KINDS, compute_statistics
from jaxretro.core.trajectory import Measure, Statistics, Trajectory
from jaxretro.data.reading.contents import Field
from jaxretro.data.reading.frames import STAMPED

log = logging.getLogger(__name__)

_METHOD = 1  # raise it when `compute_statistics` comes to give other numbers


def kept_statistics(data: Sequence[Trajectory], measure: Measure) -> Statistics:
    """From the user's cache folder, so that the data's may be read-only. Any change in a file makes a new entry."""
    digest = hashlib.sha256(repr((_METHOD, measure.transforms, measure.stride)).encode())
    for trajectory in data:
        if not (fingerprint := trajectory.fingerprint()).startswith(STAMPED):
            return compute_statistics(data, measure)
        digest.update(f"{fingerprint} {trajectory.stretches}".encode())
    path = platformdirs.user_cache_path("jaxretro") / "statistics" / f"{digest.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    of = f", for {listing(f'{transform}({name})' for name, transform in measure.transforms)}" * bool(measure.transforms)
    log.info("Computing the statistics of %s from its training data%s", data[0].dataset.name, of)
    statistics = compute_statistics(data, measure)
    try:
        with staged(path) as draft:
            draft.write_text(json.dumps(statistics), encoding="utf-8")
    except OSError as error:
        log.info("They cannot be kept in %s: %s", path.parent, error)
    return statistics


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


def write_statistics(path: Path, fields: Sequence[Field], statistics: Statistics, axes: int) -> None:
    nested = {
        kind: {
            field.name: np.reshape([values[name] for name in field.channels], (axes,) * field.order).tolist()
            for field in fields
            if field.channels[0] in values
        }
        for kind, values in statistics.items()
    }
    path.write_text(yaml.safe_dump(nested), encoding="utf-8")
