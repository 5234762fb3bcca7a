"""The groups of a file that each hold trajectories of their own."""

import dataclasses
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro.data.reading.arrays import Store
from jaxretro.data.reading.folders import in_natural_order
from jaxretro.data.reading.layout import SPLIT_NAMES


def groups_in(store: Store, pattern: str | None) -> list[Store]:
    """Those that match the pattern, or that are named after splits; if there are none, the whole store."""
    members: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, array in store.arrays.items():
        group, _, inner = key.partition("/")
        if inner and (fnmatchcase(group, pattern) if pattern else group in SPLIT_NAMES):
            dims = tuple(
                dim._replace(coordinate=dim.coordinate and dim.coordinate.removeprefix(f"{group}/"))
                for dim in array.dims
            )
            members[group][inner] = dataclasses.replace(array, key=inner, dims=dims)
    if not members:
        if pattern:
            raise InputError(f"no group matches `groups`, {pattern}; it holds {listing(store.arrays)}")
        return [store]
    shared = {key: array for key, array in store.arrays.items() if key.partition("/")[0] not in members}
    attributes: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in store.attributes.items():
        group, _, name = key.rpartition("/")
        attributes[group][name] = value
    return [
        Store(store.path, shared | members[group], attributes[""] | attributes[group], group)
        for group in sorted(members, key=in_natural_order)
    ]
