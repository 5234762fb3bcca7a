"""The whole method at a small size: simulate, pre-train, fine-tune and retrofit on equal compute, and compare."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxretro._util.composition import compose
from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import override, parse, settings, shipped_names
from jaxretro.data.simulation import SimulationConfig, require_room
from jaxretro.evaluation.job import open_inputs, run_evaluation
from jaxretro.evaluation.results import Evaluation
from jaxretro.training.config import TrainConfig
from jaxretro.training.job import require_buildable
from jaxretro.training.stages import Stages, claim_folder

log = logging.getLogger(__name__)


@settings
class DemoConfig:
    data: SimulationConfig
    family: str
    model: dict[str, Any]
    base: TrainConfig
    retrofit: TrainConfig


def run_demo(out: Path, seed: int, assignments: Sequence[str] = ()) -> Evaluation:
    """Leaves `data`, `report` and the runs `base`, `finetuned` and `retrofitted` in `out`, or resumes there."""
    seeds = {stage: {"seed": 3 * seed + index} for index, stage in enumerate(("data", "base", "retrofit"))}
    family = override({"family": "lola"}, assignments)["family"]
    if family not in (families := [name for name in shipped_names("demo") if name != "data"]):
        raise InputError(f"the demo has no family {family!r}; the choices are {listing(families)}")
    defaults = {"extends": ["demo/data", f"demo/{family}"], "family": family, **seeds}
    config = parse(DemoConfig, compose(defaults, "", assignments), "demo")
    require_buildable(config.family, config.model)  # before the simulation
    if not (out / "data").exists():
        require_room(out, config.data)
    claim_folder(out / "demo.yaml", config, "a demo with another seed or other settings")

    stages = Stages("kolmogorov", out / "data", config.data, validated=True)
    base = stages.from_scratch(out / "base", config.family, config.model, config.base)
    stages.finetuned(out / "finetuned", base, config.retrofit)
    stages.retrofitted(out / "retrofitted", base, config.retrofit)

    log.info("Evaluating on the test split")
    runs = [out / name for name in ("base", "finetuned", "retrofitted")]
    return run_evaluation(open_inputs(runs, out / "data"), out / "report", overwrite=True, seed=seed)
