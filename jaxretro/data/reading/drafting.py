"""What to say of a file that nothing explains: its contents, and a `dataset.yaml` to start from."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from jaxretro._util.errors import InputError
from jaxretro.core.origins import DESCRIPTION
from jaxretro.data.reading.arrays import Array, Store
from jaxretro.data.reading.dimensions import role_by_name
from jaxretro.data.reading.layout import Known

_MOST_LISTED, _MOST_CHANNELS = 20, 6


def unexplained(store: Store, layout: Known) -> InputError:
    arrays = list(store.arrays.values())
    lines = [f"  {array}: {array.dtype.name if array.dtype.kind != 'O' else 'text'}" for array in arrays[:_MOST_LISTED]]
    lines += [f"  and {len(arrays) - _MOST_LISTED} more"] * (len(arrays) > _MOST_LISTED)
    said = "\n".join(["its layout is unknown: nothing says which dimensions are time and space. It holds", *lines])
    if not any(array.is_real and sum(size > 1 for size in array.shape) > 1 for array in arrays):
        return InputError(f"{said}\nNone of that is a field: an array of numbers with time and one to three space axes")
    draft = _draft(arrays, layout.groups is None and not store.group)
    text = yaml.safe_dump(draft, sort_keys=False, default_flow_style=None, width=1000, allow_unicode=True)
    return InputError(
        f"{said}\nHere is a {DESCRIPTION} to put beside it. It is a guess from the shapes, so check it:\n\n{text}"
        "# boundaries: [periodic, wall]  # periodic, wall or open, for each space axis"
    )


def _draft(arrays: Sequence[Array], may_have_groups: bool) -> dict[str, Any]:
    draft: dict[str, Any] = {}
    by_key = {array.key: array for array in arrays if array.is_real}
    stems = {re.sub(r"\d+", "*", key.partition("/")[0]) for key in by_key if "/" in key}
    groups = {key.partition("/")[0] for key in by_key if "/" in key}
    if may_have_groups and len(stems) == 1 < len(groups):  # numbered alike, so each is a trajectory
        first, draft["groups"] = f"{min(groups)}/", stems.pop()
        by_key = {key.removeprefix(first): array for key, array in by_key.items() if key.startswith(first)}
    largest = max(
        by_key.values(), key=lambda array: (sum(size > 1 for size in array.shape), len(array.dims), array.shape)
    )
    lists = {key: array.shape[0] for key, array in by_key.items() if len(array.dims) == 1}
    names = _guess(largest, lists, "groups" in draft)
    if all(dim.name for dim in largest.dims):
        pairs = zip(largest.dims, names, strict=True)
        return draft | {"dimensions": {dim.name: new if new not in "xyz" else "space" for dim, new in pairs}}
    sizes = dict(zip(names, largest.shape, strict=True))
    draft["dimensions"] = {}
    for key, array in by_key.items():
        for dropped in ((), ("channel",), ("channel", "time"), ("time",), ("channel", "time", "trajectory")):
            if array.shape == tuple(size for name, size in sizes.items() if name not in dropped) and key not in lists:
                draft["dimensions"].setdefault(key, [name for name in names if name not in dropped])
    for key, length in lists.items():
        name = key.rpartition("/")[2]
        if role_by_name(name) == "time" and length - sizes["time"] in (0, 1):
            draft["time"] = key
        elif name in set(sizes) & set("xyz") and length - sizes[name] in (0, 1):
            draft.setdefault("coordinates", {})[name] = key
    return draft


def _guess(array: Array, lists: dict[str, int], is_one_trajectory: bool) -> list[str]:
    """Trajectories, time, then space, with a short dimension before or after space for the channels."""
    shape = array.shape
    names: list[Any] = [dim.role if dim.role != "component" else "channel" for dim in array.dims]
    if names.count("space") > 3 or names.count("time") > 1 or not all(dim.name for dim in array.dims):
        names = [None] * len(shape)
    for key, length in lists.items():  # a list of times or points tells its dimension, if only one has its length
        role = role_by_name(key.rpartition("/")[2])
        if role == "time" and "time" not in names and shape.count(length) == 1 and not names[shape.index(length)]:
            names[shape.index(length)] = role

    def free() -> list[int]:
        return [place for place, name in enumerate(names) if name is None]

    if "channel" not in names and len(shape) > 3:
        earliest = 1 if is_one_trajectory or (len(shape) == 4 and shape[1] <= 3) else 2
        short = [place for place in free() if place >= earliest and shape[place] <= _MOST_CHANNELS]
        if short and (place := min(short, key=lambda place: shape[place])) and shape[place] < max(shape[2:]):
            names[place] = "channel"
    if "time" not in names:
        spare = len(free()) + names.count("space") > 3 and "trajectory" not in names and not is_one_trajectory
        names[(free() or [0])[spare and len(free()) > 1]] = "time"
    for place in reversed(free()):
        is_space = names.count("space") < 3 and (
            place > names.index("time") or names[-1] == "time" or "space" not in names
        )
        names[place] = "space" if is_space else "member" if "trajectory" in names else "trajectory"
    letters = iter("xyz")
    return [next(letters) if name == "space" else name for name in names]
