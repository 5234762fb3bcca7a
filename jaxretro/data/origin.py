"""What a trajectory knows of the dataset that it was read from: its other splits, and its statistics."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxretro._util.settings import parse
from jaxretro.core.origins import Opened
from jaxretro.core.scales import FILE, completed, compute_statistics, is_complete, still_valid
from jaxretro.core.trajectory import PLAIN, Measure, Statistics, Trajectory
from jaxretro.data.reading.contents import DataFile, Field, channels_of
from jaxretro.data.reading.folders import is_store
from jaxretro.data.reading.formats import IN_MEMORY
from jaxretro.data.reading.layout import WELL, Layout
from jaxretro.data.reading.source import Source
from jaxretro.data.statistics import kept_statistics, read_statistics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetOrigin(Opened):
    """The splits of one dataset have equal ones.

    Attributes:
        identity: what tells it from other data with the same folder, name and fields.
        has_own_statistics: whether a `stats.yaml` in its folder would describe the train split as it is read.
    """

    fields: tuple[Field, ...]
    identity: object
    has_own_statistics: bool
    source: Source = field(compare=False, repr=False)
    opener: Callable[[Source, str], Sequence[Trajectory]] = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: Source, first: DataFile, opener: Callable[[Source, str], Any]) -> "DatasetOrigin":
        told = parse(Layout, source.told, source.description)
        is_renamed = any(new != old for new, old in told.chosen.items())
        is_filled = told.fill_value is not None and not math.isnan(told.fill_value)
        is_as_stored = not (told.splits or told.mask or told.files or is_filled or is_renamed)
        is_file = is_store(source.path) and source.root == source.path.parent
        is_lone = is_file and (
            first.layout != WELL or bool(told.splits)
        )  # The Well's files share their folder's scales
        in_memory = source.path == IN_MEMORY
        return cls(
            name=first.name or ("data" if in_memory else source.path.stem if is_lone else source.root.name),
            root=source.root,
            fields=first.fields,
            identity=(source if in_memory else source.path if is_lone else None, repr(told)),
            has_own_statistics=first.layout == WELL and is_as_stored,
            source=source,
            opener=opener,
            symmetries=told.symmetries,
            attributes=tuple((name, *pair) for name, each in first.attributes.items() for pair in each.items()),
        )

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.root.name, self.name

    @property
    def description(self) -> Path | None:
        return self.source.description

    def split(self, name: str) -> Sequence[Trajectory] | None:
        return self.opener(self.source.whole, name) if name in self.source.whole.splits else None

    def computed(self, data: Sequence[Trajectory], measure: Measure) -> Statistics:
        return (compute_statistics if self.source.path == IN_MEMORY else kept_statistics)(data, measure)

    @property
    def statistics(self) -> Statistics | None:
        """Those in the dataset's file. What it lacks is computed from the train split, if there is one."""
        return self.measured(PLAIN)

    def measured(self, measure: Measure) -> Statistics | None:
        if measure not in self._measured:
            self._measured[measure] = self._measure(measure)
        return self._measured[measure]

    @cached_property
    def _measured(self) -> dict[Measure, Statistics | None]:
        return {}

    @property
    def statistics_file(self) -> Path | None:
        return self.root / FILE if self.has_own_statistics and (self.root / FILE).is_file() else None

    def _measure(self, measure: Measure) -> Statistics | None:
        if measure.file and (path := self._find(measure.file)):
            log.info("Taking the scales from %s", path)
            stored = read_statistics(path, self.fields)
        else:
            if measure.file:
                log.warning(
                    "The checkpoint was trained with the scales in %s, which %s lacks. Those of the data stand in",
                    *(measure.file, self.root),
                )
            path = self.statistics_file
            stored = still_valid(read_statistics(path, self.fields), measure) if path else {}
        varying, constant = (
            channels_of(each for each in self.fields if each.time_varying == kind) for kind in (True, False)
        )
        if is_complete(stored, varying, constant) or not (train := self.split("train")):
            return stored or None
        return completed(stored, train, measure)

    def _find(self, file: str) -> Path | None:
        """As The Well's reader does, which drops leading dots; or by its name, if the path is another machine's."""
        paths = [Path(file) if Path(file).is_absolute() else self.root / file.lstrip("./")]
        if Path(file).name != FILE:  # ours of that name describes the raw fields
            paths.append(self.root / Path(file).name)
        return next(
            (path for path in paths if path.is_file() and (path != self.root / FILE or self.has_own_statistics)), None
        )
