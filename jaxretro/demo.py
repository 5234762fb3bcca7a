"""The whole method at a small size: simulate, pre-train, fine-tune and retrofit on equal compute, and compare."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxretro.backbones import build, family_config
from jaxretro.compilation import cache_compilations
from jaxretro.data.kolmogorov import KolmogorovConfig, simulate_kolmogorov
from jaxretro.data.well import open_well
from jaxretro.errors import InputError, listing
from jaxretro.evaluation.job import run_evaluation
from jaxretro.evaluation.results import Evaluation
from jaxretro.files import require_free
from jaxretro.noise import retrofit
from jaxretro.settings import override, parse, read_yaml, settings, shipped, shipped_names, unparse, write_yaml
from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig, matched_finetuning
from jaxretro.training.loop import train

log = logging.getLogger(__name__)


@settings
class DemoConfig:
    data: KolmogorovConfig
    family: str
    model: dict[str, Any]
    base: TrainConfig
    retrofit: TrainConfig


def run_demo(out: Path, seed: int, assignments: Sequence[str] = ()) -> Evaluation:
    """Leaves `data`, `report` and the runs `base`, `finetuned` and `retrofitted` in `out`, or resumes there."""
    seeds = [f"{stage}.seed={3 * seed + index}" for index, stage in enumerate(("data", "base", "retrofit"))]
    family = override({"family": "lola"}, assignments)["family"]
    if family not in (families := shipped_names("retrofit")):
        raise InputError(f"the demo has no family {family!r}; the choices are {listing(families)}")
    defaults = shipped("demo/data") | shipped(f"demo/{family}")
    config = parse(DemoConfig, override(defaults, [f"family={family}", *seeds, *assignments]), "demo")
    family_config(config.family, config.model)  # refuses bad settings before the simulation
    _claim(out, config)
    cache_compilations()

    dataset = out / "data"
    if not dataset.exists():
        log.info("Simulating Kolmogorov flow")
        simulate_kolmogorov(dataset, config.data)
    data, validation = open_well(dataset, "train"), open_well(dataset, "valid")

    def stage(name: str, sim: Simulator, config: TrainConfig) -> Simulator:
        log.info("Training the %s model", name)
        return train(sim, data, config, validation=validation, out=out / name)

    base = stage("base", build(config.family, config.model, data, jax.random.key(config.base.seed)), config.base)
    stage("finetuned", base, matched_finetuning(config.retrofit))
    stage("retrofitted", retrofit(base, key=jax.random.key(config.retrofit.seed)), config.retrofit)

    log.info("Evaluating on the test split")
    runs = [out / name for name in ("base", "finetuned", "retrofitted")]
    return run_evaluation(runs, dataset, out / "report", overwrite=True, seed=seed)


def _claim(out: Path, config: DemoConfig) -> None:
    record = out / "demo.yaml"
    if not record.exists():
        require_free(out)
        write_yaml(record, unparse(config))
    elif parse(DemoConfig, read_yaml(record), record) != config:
        raise InputError(f"{out} holds a demo with another seed or other settings; choose a new folder")
