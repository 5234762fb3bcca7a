"""Sorting trajectories into regimes by the names of their files, which is all that tells The Well's apart."""

import re
from collections.abc import Sequence

from jaxretro.data.dataset import Dataset
from jaxretro.data.reading.layout import WELL

NO_REGIME = "all"

_MOST_REGIMES = 64  # The Well has up to 35; more are names of trajectories
_SHARD = re.compile(r"(^|_?(chunk|part|shard)_?)\d+$")
_VISCOELASTIC = re.compile(r"viscoelastic_instability_(?:v\d+_)?(?:(?P<chaotic>EIT|CAR)|AH|transto\w+)")


def find_regimes(datasets: Sequence[Dataset]) -> list[list[str]]:
    """For each trajectory of each dataset: the paper's viscoelastic regime, else its dataset or its Well file."""
    origins = [dataset.origin for dataset in datasets]
    paths = [
        each.root if data.layout == WELL else each.source.path for each, data in zip(origins, datasets, strict=True)
    ]
    names = [path.name for path in paths] if len({path.name for path in paths}) == len(paths) else list(map(str, paths))
    regimes = [
        [
            _regime(
                place.file.path.stem if dataset.layout == WELL else "",
                dataset.name,
                name if len(set(names)) > 1 else None,
            )
            for place in dataset.places
        ]
        for dataset, name in zip(datasets, names, strict=True)
    ]
    if len({regime for labels in regimes for regime in labels}) > _MOST_REGIMES:
        return [[NO_REGIME] * len(labels) for labels in regimes]
    return regimes


def _regime(stem: str, prefix: str, dataset: str | None) -> str:
    if match := _VISCOELASTIC.fullmatch(stem):
        return match["chaotic"] or "transition + SAR"
    return dataset or _SHARD.sub("", stem.removeprefix(f"{prefix}_")) or NO_REGIME
