"""A run's progress and its schedule: the learning rates, and when to validate, to save a checkpoint and to stop."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from dlrm_pipeline.base.process import noting_signals
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.run_records import Validation
from dlrm_pipeline.training.world import World

_PLATEAU_FACTOR = 0.1


@dataclass
class TrainingState:
    """All that a checkpoint holds beside tensors."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    validations_without_gain: int = 0
    rate_cuts: int = 0
    loss_sum: float = 0.0
    loss_steps: int = 0
    """The steps that `loss_sum` covers: those since the last validation."""
    table_steps: int = 0
    """Steps taken by the tables' optimizer, those of a run that this one started from included."""
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    history: list[Validation] = field(default_factory=list)
    is_stopped: bool = False
    """Whether the user's callback has ended the run."""

    def record_validation(self, loss: float) -> bool:
        """Returns whether this is the best so far."""
        if self.best_loss is None or loss < self.best_loss:
            self.best_step, self.best_loss, self.validations_without_gain = self.step, loss, 0
            return True
        self.validations_without_gain += 1
        self.rate_cuts += 1
        return False


class Schedule:
    def __init__(self, recipe: Recipe, rows: int) -> None:
        self.recipe, self.rows = recipe, rows
        self.steps_per_epoch = -(-rows // recipe.batch_size)
        self.steps = recipe.total_steps(rows)

    def rows_after(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * self.rows + rest * self.recipe.batch_size

    def rate_factor(self, state: TrainingState) -> float:
        warm = min(1.0, (state.step + 1) / (self.recipe.warmup_steps + 1))
        if self.recipe.schedule == "frozen":
            return 0.0
        if self.recipe.schedule == "linear":
            return warm * (1 - state.step / self.steps)
        return warm * (_PLATEAU_FACTOR**state.rate_cuts if self.recipe.schedule == "plateau" else 1.0)

    def validates_after(self, step: int) -> bool:
        count = self.recipe.validations_per_epoch
        return step == self.steps or step * count // self.steps_per_epoch > (step - 1) * count // self.steps_per_epoch

    def validation_pending(self, state: TrainingState) -> bool:
        last_validated = state.history[-1].step if state.history else 0
        return state.step > last_validated and self.validates_after(state.step)

    def is_over(self, state: TrainingState) -> bool:
        is_complete = state.step >= self.steps and not self.validation_pending(state)
        return is_complete or state.is_stopped or 0 < self.recipe.patience <= state.validations_without_gain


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
