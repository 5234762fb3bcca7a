"""A run folder: its settings, a line of metrics for each step, and checkpoints to resume from."""

import json
import math
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from jaxretro import checkpoint
from jaxretro.errors import InputError
from jaxretro.files import PARTIAL_PREFIX, require_free, staged
from jaxretro.settings import read_yaml, unparse, write_yaml
from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig
from jaxretro.training.optimizer import named_moments, with_moments
from jaxretro.training.step import Trainer, TrainState
from jaxretro.trajectory import Trajectory
from jaxretro.weights import named_arrays, parameter_groups

_LOCK = ".lock"
_OTHER_START = "it started from another checkpoint"
# These change no result, so a run may resume with other values. Checksums stand in for the two paths.
_FREE_SETTINGS = {"accumulation", "keep", "save_every", "validate_every", "validation_batches", "checkpoint", "data"}


class RunFolder:
    """A context in which this process alone works on the folder. It refuses one that holds anything but this run."""

    def __init__(
        self, path: Path, config: TrainConfig, given: Simulator, adapted: Simulator, data: Sequence[Trajectory]
    ) -> None:
        self.path, self.config, self.start = path, config, adapted
        self.record = unparse(config) | {
            "start_checksum": _checksum_weights(given),
            "data_checksum": _checksum_data(data),
        }
        self.step = 0
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)

    def __enter__(self) -> Self:
        used = self.path.is_file() or any(entry.name != _LOCK for entry in self.path.glob("*"))
        if used and "start_checksum" not in self._stored_record():
            require_free(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}") from None
        self.step = max(checkpoint.saved_steps(self.path), default=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def latest(self) -> Path:
        return self.path / checkpoint.CHECKPOINTS / str(self.step)

    def begin(self, sim: Simulator) -> None:
        """Records the settings, and drops what an interrupted run wrote after its last checkpoint."""
        write_yaml(self.path / "config.yaml", self.record | {"chosen_precision": sim.precision})
        with (self.path / "metrics.jsonl").open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(file.readline()) for _ in range(self.step)))
        for partial in self.path.glob(f"{checkpoint.CHECKPOINTS}/{PARTIAL_PREFIX}*"):
            shutil.rmtree(partial)

    def log(self, line: dict[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in line.items()}  # JSON has no NaN
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def save(self, trainer: Trainer, state: TrainState) -> None:
        self.step = int(state.step)
        with staged(self.latest) as draft:
            checkpoint.write_simulator(trainer.simulator(state), draft)
            checkpoint.write_arrays(draft / "optimizer", named_moments(state.optimizer))
        for step in checkpoint.saved_steps(self.path)[: -self.config.keep]:
            shutil.rmtree(self.latest.with_name(str(step)))

    def restore_optimizer(self, trainer: Trainer, state: TrainState) -> TrainState:
        moments = checkpoint.read_arrays(self.latest / "optimizer", named_moments(state.optimizer))
        restored = TrainState(jnp.int32(self.step), state.parameters, with_moments(state.optimizer, moments))
        # The groups share one count, and a buffer can be donated only once.
        restored = jax.tree.map(lambda leaf: leaf if leaf.ndim else jnp.copy(leaf), restored)
        return jax.device_put(restored, trainer.replicated)

    def load_latest(self) -> Simulator:
        """The simulator to resume from, if the folder's run is the one that was asked for."""
        stored = self._stored_record()
        other = {"start_checksum": _OTHER_START, "data_checksum": "it was given other data"}
        differences = [
            other.get(key, f"its {key} is {stored.get(key)}, not {value}")
            for key, value in self.record.items()
            if key not in _FREE_SETTINGS and stored.get(key, value) != value
        ]
        if not differences:
            sim = checkpoint.load(self.latest, like=None if self.start.family else self.start)
            if checkpoint.describe(sim) == checkpoint.describe(self.start.with_precision(sim.precision)):
                return sim
        reasons = "; ".join(differences or [_OTHER_START])
        raise InputError(f"{self.path} holds another run: {reasons}. Choose a new folder")

    def _stored_record(self) -> dict[str, Any]:
        return read_yaml(self.path / "config.yaml") if (self.path / "config.yaml").is_file() else {}


def _checksum_weights(sim: Simulator) -> str:
    groups, checksum = parameter_groups(sim), 0
    for name, array in sorted(named_arrays(sim).items()):
        values = np.ascontiguousarray(array)
        # Of a fresh noise branch only the signs: its last bits may depend on the kind of device that drew it.
        checksum = zlib.crc32((values > 0 if groups.get(name) == "new" else values).data, checksum)
    return f"{checksum:08x}"


def _checksum_data(data: Sequence[Trajectory]) -> str:
    """Of the trajectories' shapes and two frames: enough to tell datasets apart, wherever they are moved."""
    checksum = zlib.crc32(np.array([trajectory.shape for trajectory in data], np.int64).data)
    for trajectory in (data[0], data[-1]):
        checksum = zlib.crc32(np.ascontiguousarray(trajectory[-1:].fields).data, checksum)
    return f"{checksum:08x}"
