"""Sorting trajectories into regimes by the names of their files, which is all that tells The Well's apart."""

import re
from collections.abc import Sequence
from itertools import takewhile

from jaxretro.data.well import WellDataset

_VISCOELASTIC = re.compile(r"viscoelastic_instability_(?:v\d+_)?(?:(?P<chaotic>EIT|CAR)|AH|transto\w+)")


def find_regimes(datasets: Sequence[WellDataset]) -> list[list[str]]:
    """For each trajectory of each dataset: the paper's viscoelastic regime, else its dataset or, if alone, its file."""
    folders = [dataset.origin.root.name for dataset in datasets]
    names = folders if len(set(folders)) == len(folders) else [str(dataset.origin.root) for dataset in datasets]
    by_file = len(set(names)) == 1
    words = [file.path.stem.split("_") for dataset in datasets for file in dataset.files]
    shared = len(list(takewhile(lambda same_place: len(set(same_place)) == 1, zip(*words, strict=False))))

    def regime(stem: str, dataset: str) -> str:
        if match := _VISCOELASTIC.fullmatch(stem):
            return match["chaotic"] or "transition + SAR"
        return ("_".join(stem.split("_")[shared:]) or stem) if by_file else dataset

    return [
        [regime(file.path.stem, name) for file in dataset.files for _ in range(file.trajectories)]
        for dataset, name in zip(datasets, names, strict=True)
    ]
