"""Results as text for a terminal."""

from rich.console import Console
from rich.table import Table

from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.verdict import reach_verdict


def print_summary(evaluation: Evaluation) -> None:
    cells = {row[:2]: f"{row.median:.3g} [{row.low:.3g}, {row.high:.3g}]" for row in evaluation.summary()}
    table = Table("model", "CRPS", "VRMSE", "spread / skill", "blow-ups", box=None, pad_edge=False)
    for model in evaluation.models:
        scores = (cells.get((model, metric), "") for metric in ("crps", "vrmse", "ssr"))
        table.add_row(model, *scores, str(evaluation.blow_ups(model)))
    Console(width=200, markup=False, emoji=False, highlight=False).print(table)
    verdict = reach_verdict(evaluation)
    print(f"\n{verdict.headline}", *verdict.findings, *verdict.caveats, sep="\n  ")
