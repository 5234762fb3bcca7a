"""What becomes of each step's metrics: a line in the log, a count of skipped steps, and whether to save or stop."""

import logging
import math
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from jaxtyping import Array

from jaxretro._util.errors import DivergenceError
from jaxretro.training.config import TrainConfig
from jaxretro.training.run_folder import Line, RunFolder, Snapshot, count_skipped, validation_losses
from jaxretro.training.step import Metrics

log = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 20
_MOST_SKIPPED_AT_THE_END = 3


class Ledger:
    """Every process keeps one, and all come to the same decisions at the same steps.

    Attributes:
        step, loss: of the last step that is settled.
        signal: the number of a signal that any process has received, or 0.
    """

    def __init__(self, config: TrainConfig, folder: RunFolder | None, earlier: list[Line]) -> None:
        self.config, self.folder = config, folder
        self.step, self.loss, self.signal = folder.step if folder else 0, math.nan, 0
        self._skipped, self._skipped_in_a_row = count_skipped(earlier), 0
        self._best = min(validation_losses(earlier).values(), default=math.inf)
        self._pending: deque[tuple[int, Metrics, Line, Array | int]] = deque()
        self._proposed: Snapshot | None = None

    def add(self, step: int, metrics: Metrics, validation: Line, signal: Array | int) -> bool:
        """Waits for nothing. Says whether the validation loss is the best so far."""
        self._pending.append((step, metrics, validation, signal))
        self.signal = self.signal or (signal if isinstance(signal, int) else 0)
        if not validation.get("validation_loss", math.inf) < self._best:
            return False
        self._best = validation["validation_loss"]
        return True

    def settle(self, leaving: int = 0) -> None:
        """Waits for all steps but the last few."""
        while len(self._pending) > leaving:
            self.step, metrics, validation, signal = self._pending.popleft()
            line = {"step": self.step} | {name: float(value) for name, value in metrics._asdict().items()}
            self.loss, self.signal, finite = line["loss"], self.signal or int(signal), math.isfinite(line["grad_norm"])
            self._skipped, self._skipped_in_a_row = (
                self._skipped + (not finite),
                0 if finite else self._skipped_in_a_row + 1,
            )
            if self.folder:
                line["network_calls"] = self.config.network_calls(self.step)
                self.folder.log(line | validation | ({"skipped": self._skipped} if self._skipped else {}))
                if finite and self._proposed:
                    self.folder.save(self._proposed)
                    self._proposed = None
            if not finite:
                self._report_skip()

    def propose(self, snapshot: Callable[[], Snapshot]) -> None:
        """Saves the latest step, once a later one has shown that its weights still give a finite gradient."""
        if self.folder:
            self.settle()
            self.folder.wait()  # so that the host holds one snapshot at a time
            self._proposed = self._proposed or snapshot()

    def close(self, snapshot: Callable[[], Snapshot]) -> None:
        """Saves the latest step now, unless its weights look ruined."""
        self.settle()
        if self._skipped_in_a_row >= _MOST_SKIPPED_AT_THE_END:
            self._give_up()
        self._save(snapshot)

    def secure(self, snapshot: Callable[[], Snapshot]) -> None:
        """Saves the latest step now, ahead of one that may end the process, unless it was skipped."""
        self.settle()
        if not self._skipped_in_a_row:
            self._save(snapshot)

    def _save(self, snapshot: Callable[[], Snapshot]) -> None:
        if self.folder:
            if self._proposed and not self._skipped_in_a_row:
                self.folder.save(self._proposed)
            self._proposed = None
            self.folder.wait()
            if self.step > self.folder.step:
                self.folder.save(snapshot())
            self.folder.wait()

    def _report_skip(self) -> None:
        log.warning("Step %d has a non-finite gradient and was skipped (%d so far)", self.step, self._skipped)
        if self._skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.config.steps):
            self._give_up()

    def _give_up(self) -> NoReturn:
        saved = f"; the last good checkpoint is {self.folder.latest}" if self.folder and self.folder.step else ""
        raise DivergenceError(
            f"training stopped at step {self.step} after {self._skipped_in_a_row} non-finite gradients in a row; "
            f"lower the rates, set precision=float32, or check the data{saved}"
        )
