"""The training loop: step, validate, checkpoint."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.console import Console, Progress
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.metrics.metrics import describe_metrics
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import RunFolder
from dlrm_pipeline.storage.run_records import Validation
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.held_out import Scored, held_out_rows
from dlrm_pipeline.training.objective import Objective
from dlrm_pipeline.training.state import Schedule, TrainingState
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.unseen_ids import UnseenIds

# Reading a loss makes the host wait for the device, so losses are read in groups.
_MAX_STEPS_BETWEEN_READS = 32
_SECONDS_BETWEEN_CHECKPOINTS = 600
# torchrun and most schedulers kill a job 30 s after SIGTERM, so saving must begin well before that.
SECONDS_TO_REACT = 2.0


class _ValidationAbandoned(Exception):
    pass


class Diverged(PipelineError):
    on_every_rank = True


class Loop:
    def __init__(
        self,
        step: Step,
        data: Data,
        run: RunFolder | None,
        state: TrainingState,
        checkpoint_every: int | None,
        console: Console,
        out: Path,
        title: str | None = None,
    ) -> None:
        """With no `run`, nothing is saved. With a `title`, validations are not printed. `out` is for messages."""
        self.step, self.data, self.run, self.state, self.world = step, data, run, state, step.world
        self.checkpoint_every, self.console, self.out, self.title = checkpoint_every, console, out, title
        self.schedule = Schedule(step.recipe, data.rows["train"])
        self.objective = Objective(step.recipe.task_weights)
        self.tensorboard: Any = None
        self.before_steps: Callable[[Loop], None] | None = None
        """Called between groups of steps, and after each validation. It may raise to end the training."""
        self._held_out = held_out_rows(data, self.world)
        self._unseen_ids = UnseenIds(step.model, data, self.world)
        self._best_validation: Scored | None = None
        self._saved_at, self._steps_between_reads = time.monotonic(), 1
        self._signals: list[int] = []

    def train(self, take_step: StepFunction, batches: Iterator[Tensors]) -> None:
        state, schedule = self.state, self.schedule
        rows = schedule.rows_after(schedule.steps), "rows", schedule.rows_after(state.step)
        with self.console.progress(self.title or "train", *rows) as progress, _deferring_signals(self._signals):
            while not schedule.is_over(state):
                if self.before_steps:
                    self.before_steps(self)
                if not schedule.validation_pending(state):
                    loss = self._take_steps(take_step, batches)
                    progress.advance(schedule.rows_after(state.step) - progress.done, f"loss {loss:.4f}")
                improved = False
                if schedule.validation_pending(state):
                    with suppress(_ValidationAbandoned):
                        improved = self._validate(progress)
                checkpoint_due, stop_signal = self._synchronize()
                if improved or checkpoint_due or stop_signal or schedule.is_over(state):
                    self._save()
                if stop_signal:
                    saved = f" and saved at step {state.step:,}" if self.run else ""
                    progress.say(f"Stopped{saved}. To go on: --out {self.out} --resume")
                    raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)

    def _take_steps(self, take_step: StepFunction, batches: Iterator[Tensors]) -> float:
        """Step until there is something else to do. Returns the mean loss."""
        state, losses, started = self.state, [], time.perf_counter()
        while True:
            asked = time.perf_counter()
            batch = next(batches)
            state.waiting_seconds += time.perf_counter() - asked
            self.step.set_rates(self.schedule.rate_factor(state))
            losses.append(take_step(batch))
            state.step += 1
            pause = len(losses) >= self._steps_between_reads or (self._signals and self.world.size == 1)
            if pause or self.schedule.validates_after(state.step) or self._at_checkpoint():
                break
        mean = self._record_losses(losses)
        state.seconds += time.perf_counter() - started
        return mean

    def _record_losses(self, losses: list[Tensor]) -> float:
        state, values = self.state, self.world.all_reduce(torch.stack(losses)).tolist()
        for step, value in enumerate(values, state.step - len(values) + 1):
            if not math.isfinite(value):
                raise self._diverged(f"The loss is not finite ({value}) at step {step:,}")
            state.loss_sum += value
        state.loss_steps += len(values)
        state.table_steps += len(values)
        return float(np.mean(values))

    def _at_checkpoint(self) -> bool:
        return self.checkpoint_every is not None and self.state.step % self.checkpoint_every == 0

    def _synchronize(self) -> tuple[bool, int]:
        """Whether a checkpoint is due, and any signal. Clocks and signals differ between ranks, so they agree here."""
        overdue = self.checkpoint_every is None and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        local = overdue or self._at_checkpoint(), max(self._signals, default=0), self.state.seconds / self.state.step
        due, stop_signal, step_seconds = map(max, zip(*self.world.all_gather_object(local), strict=True))
        self._steps_between_reads = min(int(SECONDS_TO_REACT / step_seconds), _MAX_STEPS_BETWEEN_READS)
        return due, stop_signal

    def score_split(self, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        metrics, scores = self._held_out.score(self.step, split, before_block)
        self._require_finite(np.array(self.objective.loss(metrics) or 0.0))
        return metrics, scores

    def _require_finite(self, scores: np.ndarray) -> None:
        if not np.isfinite(scores).all():
            raise self._diverged(f"The model's scores are not finite after step {self.state.step:,}")

    def _validate(self, progress: Progress) -> bool:
        """Add to the history. Returns whether these are the best weights so far."""
        deadline = time.monotonic() + SECONDS_TO_REACT

        def abandon_if_stopped() -> None:
            if any(self.world.all_gather_object(bool(self._signals) and time.monotonic() >= deadline)):
                raise _ValidationAbandoned

        self._unseen_ids.set_to_mean()
        state, (metrics, scores) = self.state, self.score_split("val", abandon_if_stopped)
        epoch, train_loss = self.schedule.rows_after(state.step) / self.schedule.rows, state.loss_sum / state.loss_steps
        loss, (auc, logloss, rmse) = self.objective.loss(metrics), map(metrics.get, ("auc", "logloss", "rmse"))
        state.history.append(Validation(state.step, epoch, state.seconds, train_loss, auc, logloss, rmse, loss))
        state.loss_sum, state.loss_steps = 0.0, 0
        improved = loss is not None and self.objective.can_judge(metrics) and state.record_validation(loss)
        if improved or state.best_step is None:
            self._best_validation = metrics, scores
        if self.title:
            return improved
        validation = f"; validation {describe_metrics(metrics)}" if metrics["rows"] else ""
        best = " (best)" if improved else ""
        progress.say(f"epoch {epoch:.2f}, step {state.step:,}: training loss {train_loss:.4f}{validation}{best}")
        scalars = {"train/loss": train_loss}
        for prefix, own in {"val": metrics, **{f"val/{k}": v for k, v in metrics.get("outcomes", {}).items()}}.items():
            scalars |= {f"{prefix}/{name}": own.get(name) for name in ("auc", "logloss", "rmse", "mae")}
        for name, value in scalars.items() if self.tensorboard else ():
            if value is not None:
                self.tensorboard.add_scalar(name, value, state.step)
        return improved

    def restore_best(self) -> Scored:
        """Once training is over: load the best weights, and give their validation metrics and scores."""
        if (run := self.run) and self.state.best_step not in (None, self.state.step):
            self.world.run_on_all_ranks(lambda: run.read_best(lambda best: load_weights(best[0], self.step.model)))
        if not self.data.rows["val"]:  # Nothing has shown yet that the last step left a usable model.
            rows = self.data.splits["train"].view(0, min(self.data.rows["train"], 1024))
            self._require_finite(self.step.score_arrays(rows))
        return self._best_validation or self.score_split("val")

    def _save(self) -> None:
        # A finite loss shows that the weights were finite before its step, and not that they still are.
        if not self.step.flat.values.isfinite().all():
            raise self._diverged(f"The weights are not finite after step {self.state.step:,}")
        if self.run:
            self._unseen_ids.set_to_mean()
            checkpoints.save(self.run, self.step, self.state, self.schedule.validation_pending(self.state))
        self._saved_at = time.monotonic()

    def _diverged(self, what: str) -> Diverged:
        last = self.run.path / self.run.record.checkpoint if self.run and self.run.record.checkpoint else None
        kept = f"The last checkpoint is kept: {last}." if last else "No checkpoint was saved."
        return Diverged(f"{what}. {kept} Train again with a lower --learning-rate and --table-learning-rate.")


@contextmanager
def _deferring_signals(received: list[int]) -> Iterator[None]:
    """Within the block, Ctrl-C and SIGTERM are only added to the list, so that the run can be saved first."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
