"""A run folder: its settings, a line of metrics for each step, and checkpoints to resume from."""

import dataclasses
import itertools
import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import numpy as np

from jaxretro import checkpoint
from jaxretro.errors import InputError
from jaxretro.files import PARTIAL_PREFIX, require_free, staged
from jaxretro.settings import read_yaml, unparse, write_yaml
from jaxretro.simulator import Simulator
from jaxretro.training.config import MEMORY_SETTINGS, TrainConfig
from jaxretro.training.hosts import decided_by_first, is_first
from jaxretro.training.trackers import Tracker, open_trackers
from jaxretro.trajectory import Trajectory
from jaxretro.weights import Arrays, checksum, named_arrays, parameter_groups

Line = dict[str, Any]

METRICS = "metrics.jsonl"
_LOCK = ".lock"
_OTHER_START = "it started from another checkpoint"
# These change no result, so a run may resume with other values. Checksums stand in for the paths.
_FREE_SETTINGS = {*MEMORY_SETTINGS, "memory_gb", "cache"}
_FREE_SETTINGS |= {"checkpoint", "autoencoder", "data", "keep", "save_every", "tensorboard", "wandb"}
_FREE_SETTINGS |= {"validate_every", "validation_batches"}
_FREE_SETTINGS |= {"rollout_every", "rollout_trajectories", "rollout_steps", "rollout_members"}
# What runs did before a setting existed.
_UNRECORDED = unparse(TrainConfig(augment="none"))


class Snapshot(NamedTuple):
    """A step's state on the host, which training can go on without."""

    step: int
    sim: Simulator
    moments: Arrays


class RunFolder:
    """A context in which this run alone works on the folder. It refuses one that holds anything but this run.

    Of several processes all read, and the first writes.
    """

    def __init__(
        self, path: Path, config: TrainConfig, given: Simulator, adapted: Simulator, data: Sequence[Trajectory]
    ) -> None:
        self.path, self.config, self.start = path, config, adapted
        self._brought_scales = bool(given.binding.channels)
        checksums = {"start_checksum": _checksum_weights(given), "data_checksum": _checksum_data(data)}
        self.record = unparse(config) | checksums
        #: Of the latest checkpoint, which may still be being written.
        self.step = 0
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._validation_losses: dict[int, float] = {}
        self._trackers: list[Tracker] = []
        self._open = ExitStack()
        self._is_new = False

    def __enter__(self) -> Self:
        self.step = decided_by_first(self._claim)
        return self

    def __exit__(self, *failure: Any) -> None:
        try:
            self._writer.shutdown()
            self._open.__exit__(*failure)
        finally:
            self._lock.release()
        if self._is_new and not any(entry.name != _LOCK for entry in self.path.iterdir()):
            shutil.rmtree(self.path)  # a run that was refused leaves nothing

    @property
    def latest(self) -> Path:
        return self.path / checkpoint.CHECKPOINTS / str(self.step)

    def begin(self, sim: Simulator, planned: Mapping[str, Any]) -> list[Line]:
        """Records the settings, drops what was written after the latest checkpoint, and gives the lines up to it."""
        earlier = read_metrics(self.path, self.step)
        self._validation_losses = validation_losses(earlier)
        if is_first():
            for partial in [*self.path.glob(f"{PARTIAL_PREFIX}*"), *self.latest.parent.glob(f"{PARTIAL_PREFIX}*")]:
                shutil.rmtree(partial)
            write_yaml(
                self.path / "config.yaml", self.record | {"chosen_precision": sim.precision, "planned": dict(planned)}
            )
            with (self.path / METRICS).open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(file.readline()) for _ in range(self.step)))
            self._prune()
            if self.step < self.config.steps:
                self._trackers = open_trackers(self.config, self.path, self.record, self.step, self._open)
        return earlier

    def log(self, line: Mapping[str, float]) -> None:
        if self._writing and self._writing.done():
            self.wait()  # a save that failed ends the run now, and not at the next one
        if is_first():
            finite = {key: value if math.isfinite(value) else None for key, value in line.items()}  # JSON has no NaN
            with (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")
            self._validation_losses |= validation_losses([finite])
            for track in self._trackers:
                track(line)

    def save(self, snapshot: Snapshot) -> None:
        """Returns at once, and writes in the background."""
        self.wait()
        self.step = snapshot.step
        if is_first():
            self._writing = self._writer.submit(self._write, snapshot, self.latest)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def read_moments(self, like: Arrays) -> Arrays:
        return checkpoint.read_arrays(self.latest / "optimizer", like)

    def _claim(self) -> int:
        entries = [entry.name for entry in self.path.glob("*") if not entry.name.startswith((_LOCK, PARTIAL_PREFIX))]
        if (self.path.is_file() or entries) and "start_checksum" not in read_record(self.path):
            require_free(self.path)
        self._is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}") from None
        return max(checkpoint.saved_steps(self.path), default=0)

    def _write(self, snapshot: Snapshot, folder: Path) -> None:
        with (self.path / METRICS).open("ab") as file:
            os.fsync(file.fileno())  # after a power cut too, the log reaches as far as the checkpoints
        with staged(folder) as draft:
            checkpoint.write_simulator(snapshot.sim, draft)
            checkpoint.write_arrays(draft / "optimizer", snapshot.moments)
        self._prune()

    def _prune(self) -> None:
        """Keeps the last few checkpoints and the best."""
        steps = checkpoint.saved_steps(self.path)
        losses = self._validation_losses
        best = min((step for step in steps if step in losses), key=losses.__getitem__, default=None)
        if best is not None:
            with staged(self.path / checkpoint.BEST) as draft:
                draft.write_text(f"{checkpoint.CHECKPOINTS}/{best}\n", encoding="utf-8")
        for step in set(steps[: -self.config.keep]) - {best}:
            # Renamed first, so that no half-removed folder passes for a checkpoint.
            shutil.rmtree(self.latest.with_name(str(step)).rename(self.latest.with_name(f"{PARTIAL_PREFIX}{step}")))

    def load_latest(self) -> Simulator:
        """The simulator to resume from, if the folder's run is the one that was asked for."""
        stored = read_record(self.path)
        other = {"start_checksum": _OTHER_START, "data_checksum": "it was given other data"}
        differences = [
            other.get(key, f"its {key} is {stored.get(key)}, not {value}")
            for key, value in self.record.items()
            if key not in _FREE_SETTINGS and stored.get(key, value) != value
        ]
        if not differences:
            sim = checkpoint.load_on_host(self.latest, like=None if self.start.family else self.start)
            start = self.start.with_precision(sim.precision)
            if not self._brought_scales:  # the run took them from the data when it began, and goes on with those
                start.binding = dataclasses.replace(sim.binding, time_stride=start.time_stride)
            if checkpoint.describe(sim) == checkpoint.describe(start):
                return sim
        reasons = "; ".join(differences or [_OTHER_START])
        raise InputError(f"{self.path} holds another run: {reasons}. Choose a new folder")


def read_record(run: Path) -> dict[str, Any]:
    """A run's settings and checksums; empty for a folder that has none."""
    return _UNRECORDED | read_yaml(run / "config.yaml") if (run / "config.yaml").is_file() else {}


def read_metrics(run: Path, steps: int) -> list[Line]:
    """The first lines. Those past the latest checkpoint may be unfinished."""
    if not steps:
        return []
    with (run / METRICS).open("rb") as file:
        return [json.loads(line) for line in itertools.islice(file, steps)]


def validation_losses(lines: Sequence[Line]) -> dict[int, float]:
    return {line["step"]: line["validation_loss"] for line in lines if line.get("validation_loss") is not None}


def count_skipped(lines: Sequence[Line]) -> int:
    return sum(line["grad_norm"] is None for line in lines)


def _checksum_weights(sim: Simulator) -> str:
    groups, arrays = parameter_groups(sim), sorted(named_arrays(sim).items())
    # Of a fresh noise branch only the signs: its last bits may depend on the kind of device that drew it.
    return checksum(np.asarray(array) > 0 if groups.get(name) == "new" else array for name, array in arrays)


def _checksum_data(data: Sequence[Trajectory]) -> str:
    """Of the trajectories' shapes and two frames: enough to tell datasets apart, wherever they are moved."""
    shapes = np.array([length for trajectory in data for length in trajectory.shape], np.int64)
    return checksum([shapes, data[0][-1:].fields, data[-1][-1:].fields])
