"""When the loop pauses: to read its losses, to save a checkpoint, or to stop on a signal."""

import time
from contextlib import AbstractContextManager

from dlrm_pipeline.base.process import noting_signals
from dlrm_pipeline.training.schedule import TrainingState
from dlrm_pipeline.training.world import World

# Reading a loss makes the host wait for the device, so losses are read in groups.
_MAX_STEPS_BETWEEN_READS = 32

_SECONDS_BETWEEN_CHECKPOINTS = 600

# torchrun and most schedulers kill a job 30 s after SIGTERM, so saving must begin well before that.
SECONDS_TO_REACT = 2.0


class Pauses:
    """Clocks and signals differ between ranks, so the ranks agree on each decision here."""

    def __init__(self, world: World, checkpoint_every: int | None) -> None:
        self.world, self.checkpoint_every = world, checkpoint_every
        self._saved_at, self._steps_between_reads = time.monotonic(), 1
        self._signals: list[int] = []

    def deferring_signals(self) -> AbstractContextManager[None]:
        """Within the block, Ctrl-C and SIGTERM are only noted, so that the run can be saved first."""
        return noting_signals(self._signals)

    def is_due(self, step: int, unread_losses: int) -> bool:
        has_signal = bool(self._signals) and self.world.size == 1
        return unread_losses >= self._steps_between_reads or has_signal or self._is_checkpoint(step)

    def _is_checkpoint(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def agree(self, state: TrainingState) -> tuple[bool, int]:
        """Whether a checkpoint is due, and the number of any signal to stop on."""
        overdue = self.checkpoint_every is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        local = overdue or self._is_checkpoint(state.step), max(self._signals, default=0), state.seconds / state.step
        due, stop_signal, step_seconds = map(max, zip(*self.world.all_gather_object(local), strict=True))
        self._steps_between_reads = min(int(SECONDS_TO_REACT / step_seconds), _MAX_STEPS_BETWEEN_READS)
        return due, stop_signal

    def must_stop_after(self, started: float) -> bool:
        """Whether work that began at this `time.monotonic()` has kept a signal waiting for too long."""
        is_late = bool(self._signals) and time.monotonic() >= started + SECONDS_TO_REACT
        return any(self.world.all_gather_object(is_late))

    def note_checkpoint(self) -> None:
        self._saved_at = time.monotonic()
