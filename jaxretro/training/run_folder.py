"""A run folder: its settings, a line of metrics for each step, and checkpoints to resume from."""

import dataclasses
import json
import logging
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import numpy as np

from jaxretro import checkpoint
from jaxretro._util.errors import InputError
from jaxretro._util.files import folder_for, remove, require_free, require_place, staged, unused
from jaxretro._util.partials import PREFIX, contents
from jaxretro._util.settings import read_yaml, unparse, write_yaml
from jaxretro.core.family import family_of
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import Arrays, checksum, named_arrays, parameter_groups
from jaxretro.layers.building import require_as_built
from jaxretro.training import earlier_runs
from jaxretro.training.config import MEMORY_SETTINGS, TrainConfig
from jaxretro.training.data_checksums import checksum_data
from jaxretro.training.hosts import decided_by_first, is_first
from jaxretro.training.trackers import Tracker, open_trackers

log = logging.getLogger(__name__)

Line = dict[str, Any]

METRICS = "metrics.jsonl"
_LOCK = ".lock"
_OTHER_START = "it started from another checkpoint"
_OTHER = {
    "start_checksum": _OTHER_START,
    "train_checksum": "it was given other data",
    "validation_checksum": "it was validated on other data",
}
# These change no result, so a run may resume with other values. Checksums stand in for the paths.
_FREE_SETTINGS = {*MEMORY_SETTINGS, "memory_gb", "cache"}
_FREE_SETTINGS |= {"checkpoint", "autoencoder", "data", "keep", "save_every", "tensorboard", "wandb"}
_FREE_SETTINGS |= {"validate_every", "unreadable_frames"}
_FREE_SETTINGS |= {"rollout_every", "rollout_trajectories", "rollout_steps", "rollout_members"}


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
        self,
        path: Path,
        config: TrainConfig,
        given: Simulator,
        adapted: Simulator,
        data: Sequence[Trajectory],
        validation: Sequence[Trajectory] | None = None,
    ) -> None:
        if family_of(adapted):  # its checkpoints are opened from its config alone
            require_as_built(adapted)
        self.path, self.config, self.start = path, config, adapted
        self._brought_scales = bool(given.binding.channels)
        self.record = unparse(config) | {"start_checksum": _checksum_weights(given)}
        self._splits = {"train": data} | ({"validation": validation} if validation else {})
        #: Of the latest checkpoint, which may still be being written.
        self.step = 0
        self._lock = filelock.FileLock(path / _LOCK, blocking=False)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._validation_losses: dict[int, float] = {}
        self._trackers: list[Tracker] = []
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self.step = decided_by_first(self._claim)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._writer.shutdown()
        self._open.__exit__(*failure)

    @property
    def latest(self) -> Path:
        return self.path / checkpoint.CHECKPOINTS / str(self.step)

    def begin(self, sim: Simulator, planned: Mapping[str, Any]) -> list[Line]:
        """Records the settings, drops what was written after the latest checkpoint, and gives the lines up to it."""
        earlier = read_metrics(self.path, self.step)
        self._validation_losses = validation_losses(earlier)
        if is_first():
            for partial in self.latest.parent.glob(f"{PREFIX}*"):  # whichever machine left it
                shutil.rmtree(partial)
            for step, folder in checkpoint.step_folders(self.path).items():
                if step > self.step:
                    kept = folder.rename(unused(folder.with_name(f"{step}-damaged")))
                    log.warning("Going on from step %d, since a later checkpoint is damaged: %s", self.step, kept)
            write_yaml(
                self.path / "config.yaml", self.record | {"chosen_precision": sim.precision, "planned": dict(planned)}
            )
            with (self.path / METRICS).open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(file.readline()) for _ in earlier))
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
        return checkpoint.read_arrays(self.latest / checkpoint.OPTIMIZER, like)

    def _claim(self) -> int:
        require_place(self.path)
        is_used = self.path.is_file() or (self.path.exists() and contents(self.path) not in ([], [self.path / _LOCK]))
        if is_used and "start_checksum" not in read_record(self.path):
            require_free(self.path)
        with ExitStack() as claimed:
            claimed.enter_context(folder_for(self.path))
            try:
                claimed.enter_context(self._lock)
            except filelock.Timeout:
                raise InputError(f"another process is training in {self.path}") from None
            claimed.callback(self._leave_nothing_if_refused)
            step = self._latest_whole_step()
            self._open = claimed.pop_all()
        return step

    def _latest_whole_step(self) -> int:
        folders = sorted(checkpoint.step_folders(self.path).items(), reverse=True)
        whole = (step for step, folder in folders if checkpoint.is_whole(folder, step < self.config.steps))
        # If none can be read, the cause may lie elsewhere: opening the latest will tell it, and the run stays as it is.
        return next(whole, 0) or max(checkpoint.saved_steps(self.path), default=0)

    def _leave_nothing_if_refused(self) -> None:
        if contents(self.path) == [self.path / _LOCK]:
            (self.path / _LOCK).unlink()

    def _write(self, snapshot: Snapshot, folder: Path) -> None:
        with (self.path / METRICS).open("ab") as file:
            os.fsync(file.fileno())  # after a power cut too, the log reaches as far as the checkpoints
        with staged(folder) as draft:
            checkpoint.write_simulator(snapshot.sim, draft)
            checkpoint.write_arrays(draft / checkpoint.OPTIMIZER, snapshot.moments)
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
            remove(self.latest.with_name(str(step)), checkpoint.PARTS)

    def require_same_run(self) -> None:
        """Completes the record with the data's checksums, and refuses a folder whose checkpoints are another run's."""
        stored = read_record(self.path) if checkpoint.step_folders(self.path) else {}
        unreadable = self.record["unreadable_frames"] = stored.get("unreadable_frames", {})
        if "validation_checksum" in stored:  # it still holds after a stretch with no validation
            self.record["validation_checksum"] = stored["validation_checksum"]
        for split, data in self._splits.items():
            self.record[f"{split}_checksum"], unreadable[split] = checksum_data(data, unreadable.get(split, []))
        # Validation losses choose the best checkpoint, so all must be of the same windows.
        free = _FREE_SETTINGS | (set() if (self.path / checkpoint.BEST).exists() else {"validation_batches"})
        if self.record.get("family"):  # the settings decide such a start, but for last bits that depend on the compiler
            free.add("start_checksum")
        differences = [
            _OTHER.get(key, f"its {key} is {stored.get(key)}, not {value}")
            for key, value in self.record.items()
            if key not in free and stored.get(key, value) != value
        ]
        if earlier_runs.had_other_data(stored, self._splits["train"]):
            differences.append(_OTHER["train_checksum"])
        if differences:
            raise self._another_run("; ".join(dict.fromkeys(differences)))

    def load_latest(self) -> Simulator:
        sim = checkpoint.load_on_host(self.latest, like=None if family_of(self.start) else self.start)
        start = self.start.with_precision(sim.precision)
        sim.binding = earlier_runs.with_interval(sim.binding, start.binding)
        if not self._brought_scales:  # the run took them from the data when it began, and goes on with those
            start.binding = dataclasses.replace(sim.binding, time_stride=start.time_stride)
        other_encoder = self.record.get("autoencoder") and _checksum_frozen(sim) != _checksum_frozen(start)
        if other_encoder or checkpoint.describe(sim) != checkpoint.describe(start):
            raise self._another_run(_OTHER_START)
        return sim

    def _another_run(self, reasons: str) -> InputError:
        return InputError(f"{self.path} holds another run: {reasons}. Choose a new folder")


def read_record(run: Path) -> dict[str, Any]:
    """A run's settings and checksums; empty for a folder that has none."""
    return earlier_runs.with_later_settings(read_yaml(path)) if (path := run / "config.yaml").is_file() else {}


def read_metrics(run: Path, steps: int) -> list[Line]:
    """The lines up to a step, or as far as they are whole."""
    lines = []
    with suppress(FileNotFoundError, ValueError), (run / METRICS).open("rb") as file:
        for text in file:
            if not text.endswith(b"\n") or (line := json.loads(text))["step"] > steps:
                break
            lines.append(line)
    return lines


def validation_losses(lines: Sequence[Line]) -> dict[int, float]:
    return {line["step"]: line["validation_loss"] for line in lines if line.get("validation_loss") is not None}


def count_skipped(lines: Sequence[Line]) -> int:
    return sum(line["grad_norm"] is None for line in lines)


def _checksum_weights(sim: Simulator) -> str:
    groups, arrays = parameter_groups(sim), sorted(named_arrays(sim).items())
    # Of a fresh noise branch only the signs: its last bits may depend on the kind of device that drew it.
    return checksum(np.asarray(array) > 0 if groups.get(name) == "new" else array for name, array in arrays)


def _checksum_frozen(sim: Simulator) -> str:
    groups = parameter_groups(sim)
    return checksum(array for name, array in named_arrays(sim).items() if groups.get(name) == "frozen")
