"""Tying a Poseidon to one of PDEgym's datasets as upstream's loaders do."""

import math
from fnmatch import fnmatchcase
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import shipped
from jaxretro.core.binding import Binding, Channel
from jaxretro.data.dataset import Dataset, open_preferring
from jaxretro.data.reading.layout import combined


def as_upstream(source: Any, inputs: int, lead_time: float | None) -> tuple[dict[str, Any], Binding]:
    """The settings and the binding. By default a step is one frame. `source` is a dataset or its path."""
    data = source if isinstance(source, Dataset) else open_preferring(source, None, "train")
    family, _, name = data.layout.partition("/")
    table = shipped("pdegym")
    row = next((row for key, row in table.items() if family == "pdegym" and fnmatchcase(name, key)), None)
    if row is None:
        raise InputError(
            f"--data alone takes the channels and scales of Poseidon's own loaders, for PDEgym's {listing(table, 99)}. "
            f"For {data.name}, give --channels together with --data, or else --binding"
        )
    absent, usual = row.get("absent", {}), row["channels"]
    stored = {key: scales for key, scales in usual.items() if key not in absent}
    choices = {len(each): each for first in (usual, stored) for each in (first, first | row.get("optional", {}))}
    if inputs not in choices:
        raise InputError(f"this Poseidon takes {inputs} channels, but those of {name} are {listing(usual)}")
    channels = [Channel(name=key, mean=mean, std=std) for key, (mean, std) in choices[inputs].items()]
    if lacking := [each.name for each in channels if each.name not in (*data.names, *data.constant_names, *absent)]:
        raise InputError(f"this Poseidon takes {listing(lacking)}, which {data.name} lacks")
    frame = combined(data.layout, {}, name).time
    assert isinstance(frame, float)
    stride = round((frame if lead_time is None else lead_time) / frame)
    if stride < 1 or (lead_time is not None and not math.isclose(stride * frame, lead_time, rel_tol=0.01)):
        raise InputError(f"the lead time must be a whole number of {name}'s frames, which are {frame:.4g} apart")
    added = [
        {**absent[each.name], "place": place, "value": (absent[each.name]["value"] - each.mean) / each.std}
        for place, each in enumerate(channels)
        if each.name in absent
    ]
    return {"lead_time": stride * frame, "absent": added}, Binding(
        channels=tuple(each for each in channels if each.name not in (*absent, *data.constant_names)),
        constants=tuple(each for each in channels if each.name in data.constant_names),
        time_stride=stride,
        interval=data[0].interval,
    )
