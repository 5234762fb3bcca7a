"""The scores of all cells that a folder holds, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxretro._util.files import staged
from jaxretro.evaluation.results import FREE_BASELINES
from jaxretro.scores.bootstrap import Interval, bootstrap_improvement, bootstrap_median, percent_lower
from studies.cells import BASE, DIFFUSION, FINETUNED, OURS, PAPER, ScoringConfig, choose_cells
from studies.scores import METRICS, Compute, Scores, read_compute, read_scores

_PREFACE = """\
# The study, on the {split} split

Small models on simulated data, with {members} members. A trajectory's score is its mean over frames, fields and seeds.
A figure is the median over trajectories, with a 95% interval over those; it does not cover the choice of
seeds, so the CRPS gain is also given for each. Gains are over `finetuned`, on the seeds that both rows have."""
_UNEQUAL = "**unequal compute**"
_COLUMNS = (
    "Model",
    "Seeds",
    "CRPS",
    "VRMSE",
    "Spread-skill",
    "Spectral error",
    "CRPS gain, %",
    "By seed",
    "VRMSE gain, %",
)


@dataclass(frozen=True)
class Results:
    """Of one family on one system, by row and seed."""

    rows: dict[str, dict[int, Scores]] = field(default_factory=dict)
    #: Of each run of the rows that are trained from the base.
    compute: dict[str, list[Compute]] = field(default_factory=dict)

    def had_equal_compute(self, *rows: str) -> bool:
        runs = [run for row in rows for run in self.compute.get(row, ())]
        return all(other.calls < run.calls + run.step for run in runs for other in runs)

    def blow_ups(self, row: str) -> int:
        return sum(int(np.sum(scores.get("blown_up", 0))) for scores in self.rows[row].values())

    def seeds(self, *rows: str) -> list[int]:
        """Those that all of these rows have."""
        return sorted(set.intersection(*(set(self.rows.get(row, ())) for row in rows)))

    def median(self, row: str, metric: str) -> Interval:
        return bootstrap_median(self._mean(row, metric, self.seeds(row)))

    def gain(self, row: str, over: str, metric: str = "crps") -> Interval | None:
        """How much lower `row` scores, in percent."""
        seeds = self.seeds(row, over)
        return bootstrap_improvement(self._mean(row, metric, seeds), self._mean(over, metric, seeds)) if seeds else None

    def gains_by_seed(self, row: str, over: str) -> list[float]:
        medians = (
            np.array([np.median(self.rows[x][seed]["crps"]) for seed in self.seeds(row, over)]) for x in (row, over)
        )
        return percent_lower(*medians).tolist()

    def _mean(self, row: str, metric: str, seeds: Sequence[int]) -> Float[np.ndarray, " trajectory"]:
        return np.mean([self.rows[row][seed][metric] for seed in seeds], axis=0)


def write_table(out: Path, split: str, scoring: ScoringConfig) -> Path:
    lines = [_PREFACE.format(split=split, members=scoring.members)]
    for (system, family), results in gather(out, split, scoring).items():
        lines += [f"\n## {family} on {system}\n", *_markdown(_COLUMNS, (_line(results, row) for row in results.rows))]
        if not results.had_equal_compute(*results.compute):
            lines.append(_compute_note(results))
        if blown := [f"`{row}` {results.blow_ups(row)}" for row in results.rows if results.blow_ups(row)]:
            lines.append(f"\nForecasts that **blew up**, which medians hide, over all seeds: {'; '.join(blown)}.")
    path = out / f"results_{split}.md"
    with staged(path) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def gather(out: Path, split: str, scoring: ScoringConfig) -> dict[tuple[str, str], Results]:
    """By system and family, whichever run scored them."""
    seeds = {int(folder.name.removeprefix("seed_")) for folder in out.glob("*/*/seed_*[0-9]")}
    groups: dict[tuple[str, str], Results] = {}
    for cell in sorted(choose_cells(sorted(seeds)), key=lambda cell: cell[1:]):
        for run in sorted(cell.folder(out).glob("*")):
            for row, scores in read_scores(run, split, scoring).items():
                results = groups.setdefault(cell[1:], Results())
                results.rows.setdefault(row, {})[cell.seed] = scores
                if row == run.name != BASE and (compute := read_compute(run)):
                    results.compute.setdefault(row, []).append(compute)
    return {
        key: Results({row: x.rows[row] for row in sorted(x.rows, key=_place)}, x.compute) for key, x in groups.items()
    }


def _place(row: str) -> int:
    """Other recipes come before diffusion and the free baselines."""
    order = [BASE, FINETUNED, PAPER, OURS, None, DIFFUSION, *FREE_BASELINES]
    return order.index(row if row in order else None)


def _line(results: Results, row: str) -> list[str]:
    name = (
        f"`{row}`"
        if row not in results.compute or results.had_equal_compute(row, FINETUNED)
        else f"`{row}` ({_UNEQUAL})"
    )
    line = [name, str(len(results.seeds(row))), *(_figure(results.median(row, x), "#.3g") for x in METRICS)]
    if row == FINETUNED:
        return [*line, "", "", ""]
    crps, vrmse = (_figure(results.gain(row, FINETUNED, metric), ".1f") for metric in ("crps", "vrmse"))
    return [*line, crps, ", ".join(f"{gain:.1f}" for gain in results.gains_by_seed(row, FINETUNED)), vrmse]


def _compute_note(results: Results) -> str:
    rows = (
        f"`{row}` {' or '.join(f'{calls:,}' for calls in sorted({run.calls for run in runs}))}"
        for row, runs in results.compute.items()
    )
    return f"\nThese runs had {_UNEQUAL}, so not all gains are a method's own. Network calls: {'; '.join(rows)}."


def _figure(interval: Interval | None, digits: str) -> str:
    if interval is None or np.isnan(interval.median):
        return ""
    return "{} [{}, {}]".format(*(format(bound, digits) for bound in interval))


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> Iterator[str]:
    return (f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])
