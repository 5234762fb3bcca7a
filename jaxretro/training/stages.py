"""What the demo and the study share: simulated data, a base model, and the rivals that are trained from it."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxretro._util.compilation import cache_compilations
from jaxretro._util.errors import InputError
from jaxretro._util.files import require_free
from jaxretro._util.settings import parse, read_yaml, unparse, write_yaml
from jaxretro.core.noise import DiffusionConfig
from jaxretro.core.simulator import Simulator
from jaxretro.data.dataset import open_data
from jaxretro.data.simulation import SimulationConfig, simulate
from jaxretro.layers.building import as_denoiser
from jaxretro.layers.modulation import retrofit
from jaxretro.training.config import MEMORY_SETTINGS, TrainConfig, matched_finetuning
from jaxretro.training.loop import train
from jaxretro.training.scratch import new_model

log = logging.getLogger(__name__)


class Stages:
    """Simulates `dataset` unless it is there. Each method trains in the folder `run`, or resumes there."""

    def __init__(self, system: str, dataset: Path, config: SimulationConfig, *, validated: bool) -> None:
        cache_compilations()
        if not dataset.exists():
            with timed(f"Simulating {dataset}"):
                simulate(system, dataset, config)
        self.data = open_data(dataset, "train")
        self.validation = open_data(dataset, "valid") if validated else None

    def from_scratch(
        self,
        run: Path,
        family: str,
        model: Mapping[str, Any],
        config: TrainConfig,
        autoencoder: Simulator | None = None,
    ) -> Simulator:
        sim = new_model(run, family, model, self.data, jax.random.key(config.seed), autoencoder)
        return self._train(run, sim, config)

    def retrofitted(self, run: Path, base: Simulator, config: TrainConfig) -> Simulator:
        return self._train(run, retrofit(base, key=jax.random.key(config.seed)), config)

    def finetuned(self, run: Path, base: Simulator, retrofit: TrainConfig) -> Simulator:
        """Deterministic, on the compute of that retrofit."""
        return self._train(run, base, matched_finetuning(retrofit))

    def denoiser(self, run: Path, base: Simulator, diffusion: DiffusionConfig, retrofit: TrainConfig) -> Simulator:
        """A diffusion model, on the compute of that retrofit."""
        sim = as_denoiser(base, diffusion, jax.random.key(retrofit.seed))
        return self._train(run, sim, matched_finetuning(retrofit))

    def _train(self, run: Path, sim: Simulator, config: TrainConfig) -> Simulator:
        with timed(f"Training {run}"):
            return train(sim, self.data, config, validation=self.validation, out=run)


def claim_folder(record: Path, config: Any, otherwise: str) -> None:
    """Writes the settings into a free folder, or checks them against those there."""
    if not record.exists():
        require_free(record.parent)
        write_yaml(record, unparse(config))
    elif _deciding(unparse(parse(type(config), read_yaml(record), record))) != _deciding(unparse(config)):
        raise InputError(f"{record.parent} holds {otherwise}; choose a new folder")


def _deciding(values: Any) -> Any:
    """Without the settings for memory, which change no result."""
    if not isinstance(values, dict):
        return values
    return {key: _deciding(value) for key, value in values.items() if key not in (*MEMORY_SETTINGS, "memory_gb")}


@contextmanager
def timed(work: str) -> Iterator[None]:
    log.info(work)
    clock, processor = time.perf_counter(), time.process_time()
    yield
    log.info("%s took %.0f s (%.0f s of CPU time)", work, time.perf_counter() - clock, time.process_time() - processor)
