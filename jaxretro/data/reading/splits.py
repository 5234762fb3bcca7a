"""Cutting trajectories into the splits that a description asks for."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxretro._util.errors import InputError, listing
from jaxretro.data.reading.contents import DataFile
from jaxretro.data.reading.folders import matches
from jaxretro.data.reading.layout import SPLITS, Splits

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Some frames of one of a file's trajectories."""

    file: DataFile
    trajectory: int
    frames: range


def places_in(files: Sequence[DataFile]) -> list[Place]:
    return [Place(file, index, range(file.frames)) for file in files for index in range(file.trajectories)]


def divided(places: list[Place], splits: Splits, label: Callable[[DataFile], str]) -> dict[str, list[Place]]:
    if splits.are_named:
        return _by_name(places, splits, label)
    if splits.by == "trajectory":
        return {
            split: places[each.start : each.stop]
            for split, each in _cut(len(places), splits, 1, "trajectories").items()
        }
    cuts = [_cut(len(place.frames), splits, 2, f"frames of {place.file}") for place in places]
    return {
        split: [place._replace(frames=cut[split]) for place, cut in zip(places, cuts, strict=True)] for split in cuts[0]
    }


def _cut(total: int, splits: Splits, fewest: int, what: str) -> dict[str, range]:
    """`valid` and `test` are the last, so that they stay the same however much is trained on."""
    shares, gap = splits.shares, splits.gap or 0
    names = [split for split in SPLITS if split in shares or (split == "train" and splits.train is None)]
    usable = total - gap * (len(names) - 1)
    counts = {
        split: share if isinstance(share, int) else max(round(share * usable), 1) for split, share in shares.items()
    }
    rest = usable - sum(count for split, count in counts.items() if split != "train")
    if "train" in names:  # fractions that add up to 1 may not once they are rounded
        fills = isinstance(splits.train, float) and abs(sum(shares.values()) - 1) < 1e-9
        counts["train"] = rest if fills or splits.train is None else counts["train"]
    if not counts or min(counts.values()) < fewest or sum(counts.values()) > usable:
        asked = listing(f"{split}: {share}" for split, share in shares.items())
        raise InputError(f"the {total} {what} are too few for `splits` of {asked}" + f" and gaps of {gap}" * bool(gap))
    cuts, stop = {}, total
    for split in reversed(names):
        cuts[split] = range(counts[split]) if split == "train" else range(stop - counts[split], stop)
        stop -= counts[split] + gap
    return dict(reversed(cuts.items()))


def _by_name(places: list[Place], splits: Splits, label: Callable[[DataFile], str]) -> dict[str, list[Place]]:
    labels = {place.file: label(place.file) for place in places}
    owners: dict[DataFile, str] = {}
    for split, patterns in splits.shares.items():
        for pattern in patterns:
            if not (named := [file for file, each in labels.items() if matches(each, pattern)]):
                raise InputError(f"`splits` names {pattern}, but the files and runs are {listing(labels.values())}")
            for file in named:
                if owners.setdefault(file, split) != split:
                    raise InputError(f"`splits` puts {labels[file]} in both {owners[file]} and {split}")
    rest = "train" if splits.train is None else None
    parts = {split: [place for place in places if owners.get(place.file, rest) == split] for split in SPLITS}
    return {split: part for split, part in parts.items() if part}


def fit_published(splits: Splits, published: int, places: Sequence[Place], where: object) -> bool:
    """Whether the counts of a layout's own splits can be taken."""
    if len(places) == published:
        return True
    fits = len(places) > sum(splits.shares.values())
    outcome = "Its last ones are valid and test, but those are not the published splits" if fits else "It has no splits"
    log.warning("%s holds %d trajectories, and the published data %d. %s", where, len(places), published, outcome)
    return fits


def require_all_pieces(stems: Sequence[str], where: object) -> None:
    for name, pieces in itertools.groupby(sorted(stem.rpartition("_") for stem in stems), lambda parts: parts[0]):
        numbers = {int(number) for *_, number in pieces if number.isdecimal()}
        if missing := [f"{name}_{number}" for number in range(max(numbers, default=0)) if number not in numbers]:
            raise InputError(
                f"{where} lacks the pieces {listing(missing)}, without which the published splits cannot be found. "
                "Download them, or give `splits` of your own in dataset.yaml"
            )
