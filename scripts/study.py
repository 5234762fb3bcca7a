"""Trains and scores every family on every simulated system, and writes a table. The same command again resumes."""

import argparse
from pathlib import Path

from studies.cells import SEEDS, choose_cells
from studies.run import run_study

from jaxretro.cli import reporting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assignments", nargs="*", metavar="KEY=VALUE", help="other settings, for every chosen cell")
    parser.add_argument("--out", type=Path, default=Path("jaxretro-study"), help="default: %(default)s")
    parser.add_argument(
        "--split",
        choices=["valid", "test", "none"],
        default="test",
        help="valid to choose recipes, test (the default) to report them, none to train only",
    )
    parser.add_argument("--seeds", type=integers, default=SEEDS, help="default: 0,1,2")
    for option in ("--systems", "--families", "--models"):
        parser.add_argument(option, type=names, help="separated by commas; default: all")
    options = parser.parse_intermixed_args()
    with reporting():
        table = run_study(
            options.out,
            choose_cells(options.seeds, options.systems, options.families),
            split=None if options.split == "none" else options.split,
            models=options.models,
            assignments=options.assignments,
        )
    print(f"Table: {table}" if table else f"Trained in {options.out}")


def names(text: str) -> list[str]:
    return text.split(",")


def integers(text: str) -> list[int]:
    return [int(name) for name in names(text)]


if __name__ == "__main__":
    main()
