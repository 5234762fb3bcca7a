"""Measurements as Markdown, and the check that the variants agree."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workloads import OURS, UPSTREAM, Job
from workloads.measure import Measurement
from workloads.shared import PRODUCT

Results = list[Measurement]
#: One workload's measurements, by variant.
Variants = dict[str, Measurement]


def bare(job: Job, results: Results) -> Measurement | None:
    return _variants(job.workload.bare, results).get(job.variant)


def line(result: Measurement) -> str:
    """All of one measurement, as it completes."""
    return (
        f"{result.title}, {result.job.variant}: {_time(result.median)} "
        f"({_time(min(result.seconds))} to {_time(max(result.seconds))}), {result.peak_bytes / 1e9:.2f} GB"
        + (f", first run +{result.compile_seconds:.1f} s" if result.compile_seconds else "")
        + (f", {_tflops(result):.3g} TFLOP/s" if result.flops else "")
        + (f"; {result.remark}" if result.remark else "")
    )


def markdown(results: Results) -> Iterator[str]:
    """A table of workloads, one of commands, and remarks on both."""
    workloads = [result for result in results if not result.job.workload.is_command]
    if workloads:
        names = dict.fromkeys(result.job.workload.name for result in workloads)
        yield _table([_workload_row(_variants(name, workloads), workloads) for name in names])
    if commands := [result for result in results if result.job.workload.is_command]:
        yield _table([_command_row(result) for result in commands])
    if remarks := [f"- {result.title}: {result.remark}." for result in results if result.remark]:
        yield "\n".join(remarks)


def disagreements(results: Results) -> Iterator[str]:
    for result in results:
        job = result.job
        error = _error(result, _variants(job.workload.name, results))
        if error is not None and not error <= _tolerance(job):
            yield f"{job.workload.name}, {job.variant}: differs from the reference by more than {_tolerance(job):g}"


def _tolerance(job: Job) -> float:
    """The relative L2 error allowed against the reference."""
    if job.variant in ("mixed", "compiled"):
        return 5e-2
    return 1e-2 if job.gpu or job.workload.random else 1e-4  # a GPU's float32 products are TF32


def _error(result: Measurement, variants: Variants) -> float | None:
    reference = variants.get("shipped") or variants.get("float32")
    if reference is None or reference is result or result.sample is None:
        return None
    return float(np.linalg.norm(result.sample - reference.sample) / np.linalg.norm(reference.sample))


def _variants(name: str | None, results: Results) -> Variants:
    return {result.job.variant: result for result in results if result.job.workload.name == name}


def _workload_row(variants: Variants, results: Results) -> dict[str, str]:
    workload = next(iter(variants.values())).job.workload
    ceilings, present = _variants(PRODUCT.name, results), {result.job.variant for result in results}

    def ratio(ours: str, upstream: str) -> str:
        both = ours in variants and upstream in variants
        return _ratio(variants[upstream].seconds, variants[ours].seconds, ".2f", "x") if both else ""

    def rate(result: Measurement) -> str:
        ceiling = ceilings.get(result.job.variant)
        share = f" ({_tflops(result) / _tflops(ceiling):.0%})" if ceiling else ""
        return f"{_tflops(result):.3g}{share}" if result.flops else ""

    def compilation(result: Measurement) -> str:
        return "" if workload.on_host else f"{result.compile_seconds:.1f}"

    def error(result: Measurement) -> str:
        return "" if (value := _error(result, variants)) is None else f"{value:.0e}"

    def joined(heading: str, wanted: Sequence[str], describe: Callable[[Measurement], str]) -> dict[str, str]:
        names = [name for name in wanted if name in present]
        cells = [describe(variants[name]) if name in variants else "" for name in names]
        return {f"{heading}: {' / '.join(names)}": " / ".join(cell or "-" for cell in cells) if any(cells) else ""}

    return {
        "Workload": workload.title,
        **{name.capitalize(): _time(variants[name].median) if name in variants else "" for name in OURS + UPSTREAM},
        "Float32 vs shipped": ratio("float32", "shipped"),
        "Mixed vs shipped": ratio("mixed", "shipped"),
        # Work that has no mixed variant is compiled in float32 too.
        "Ours vs compiled": ratio("mixed" if "mixed" in workload.variants else "float32", "compiled"),
        **joined("TFLOP/s", OURS, rate),
        **joined("Peak GB", OURS + UPSTREAM, lambda result: f"{result.peak_bytes / 1e9:.2f}"),
        **joined("Compile s", (*OURS, "compiled"), compilation),
        **joined("Error", (*OURS, "compiled"), error),
    }


def _command_row(result: Measurement) -> dict[str, str]:
    alone = result.bare_seconds
    return {
        "Command": result.title,
        "Precision": result.job.variant if result.job.workload.bare else "",
        "Time": _time(result.median),
        "Bare": _time(float(np.median(alone))) if alone else "",
        "Share of the bare rate": _ratio(alone, result.seconds, ".0%") if alone else "",
        "Peak GB on the host": f"{result.peak_bytes / 1e9:.2f}",
    }


def _table(rows: list[dict[str, str]]) -> str:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ratio(theirs: list[float], ours: list[float], form: str, unit: str = "") -> str:
    """Of the medians, and then the range that holds nine in ten of the ratios between any two repeats."""
    middle, (low, high) = np.median(theirs) / np.median(ours), np.percentile(np.divide.outer(theirs, ours), [5, 95])
    return f"{middle:{form}}{unit} ({low:{form}}-{high:{form}})"


def _tflops(result: Measurement) -> float:
    return result.flops / result.median / 1e12


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
