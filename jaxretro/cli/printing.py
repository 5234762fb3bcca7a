"""Results as text for a terminal."""

import math

from rich.console import Console
from rich.table import Table

from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.verdict import reach_verdict


def print_summary(evaluation: Evaluation) -> None:
    titles = {"crps": "CRPS", "scaled_crps": "scaled CRPS", "vrmse": "VRMSE", "ssr": "spread / skill"}
    metrics = tuple(dict.fromkeys(("crps", evaluation.deciding_metric, "vrmse", "ssr")))
    cells = {
        row[:2]: f"{row.median:.3g}" + f" [{row.low:.3g}, {row.high:.3g}]" * bool(row.low != row.high)
        for row in evaluation.summary(metrics)
    }
    interval = f"in {evaluation.scores.attrs['level']:.0%} interval"
    table = Table("model", *(titles[metric] for metric in metrics), interval, "blow-ups", box=None, pad_edge=False)
    for model, (share, *_) in zip(evaluation.models, evaluation.means("coverage").values, strict=True):
        scores = (cells.get((model, metric), "") for metric in metrics)
        table.add_row(model, *scores, "" if math.isnan(share) else f"{share:.0%}", str(evaluation.blow_ups(model)))
    Console(width=200, markup=False, emoji=False, highlight=False).print(table)
    verdict = reach_verdict(evaluation)
    print(f"\n{verdict.headline}", *verdict.findings, *verdict.caveats, sep="\n  ")
