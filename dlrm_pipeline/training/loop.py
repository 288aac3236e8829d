"""The training loop: step, validate, checkpoint."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.console import Console, Progress
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.metrics.collector import Scored
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import Validation
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.schedule import Pauses, Schedule, TrainingState
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.unseen_ids import UnseenIds
from dlrm_pipeline.training.validation import HeldOutRows


class _ValidationAbandoned(Exception):
    pass


class Diverged(PipelineError):
    on_every_rank = True


class Loop:
    def __init__(
        self,
        step: Step,
        held_out: HeldOutRows,
        run: RunFolder | None,
        state: TrainingState,
        pauses: Pauses,
        console: Console,
        out: Path,
        title: str | None = None,
    ) -> None:
        """With no `run`, nothing is saved. With a `title`, validations are not printed. `out` is for messages."""
        self.step, self.held_out, self.run, self.state, self.pauses = step, held_out, run, state, pauses
        self.data, self.world, self.console, self.out, self.title = held_out.data, step.world, console, out, title
        self.schedule = Schedule(step.recipe, self.data.rows["train"])
        self.objective = held_out.objective(step.recipe)
        self.on_validation: list[Callable[[Validation, dict[str, Any]], None]] = []
        """Each is called with the new entry of the history, and the validation metrics."""
        self.before_steps: Callable[[Loop], None] | None = None
        """Called between groups of steps, and after each validation. It may raise to end the training."""
        self._unseen_ids = UnseenIds(step.model, self.data, self.world)
        self._best_validation: Scored | None = None

    def train(self, take_step: StepFunction, batches: Iterator[Tensors]) -> None:
        state, schedule = self.state, self.schedule
        rows = schedule.rows_after(schedule.steps), "rows", schedule.rows_after(state.step)
        with self.console.progress(self.title or "train", *rows) as progress, self.pauses.deferring_signals():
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
                checkpoint_due, stop_signal = self.pauses.agree(state)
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
            if self.pauses.is_due(state.step, len(losses)) or self.schedule.validates_after(state.step):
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

    def score_split(self, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        scored = self.held_out.score(self.step.scorer, split, before_block)
        self._require_finite(np.array(self.objective.loss(scored.metrics) or 0.0))
        return scored

    def _require_finite(self, scores: np.ndarray) -> None:
        if not np.isfinite(scores).all():
            raise self._diverged(f"The model's scores are not finite after step {self.state.step:,}")

    def _validate(self, progress: Progress) -> bool:
        """Add to the history. Returns whether these are the best weights so far."""
        started = time.monotonic()

        def abandon_if_stopped() -> None:
            if self.pauses.must_stop_after(started):
                raise _ValidationAbandoned

        self._unseen_ids.set_to_mean()
        scored = self.score_split("val", abandon_if_stopped)
        state, metrics = self.state, scored.metrics
        epoch, train_loss = self.schedule.rows_after(state.step) / self.schedule.rows, state.loss_sum / state.loss_steps
        loss, (auc, logloss, rmse) = self.objective.loss(metrics), map(metrics.get, ("auc", "logloss", "rmse"))
        more = {name: metrics[name] for name in self.objective.further_metrics if metrics[name] is not None}
        state.history.append(Validation(state.step, epoch, state.seconds, train_loss, auc, logloss, rmse, loss, more))
        state.loss_sum, state.loss_steps = 0.0, 0
        improved = loss is not None and self.objective.can_judge(metrics) and state.record_validation(loss)
        if improved or state.best_step is None:
            self._best_validation = scored
        if not self.title:
            validation = f"; validation {self.objective.describe(metrics)}" if metrics["rows"] else ""
            best = " (best)" if improved else ""
            progress.say(f"epoch {epoch:.2f}, step {state.step:,}: training loss {train_loss:.4f}{validation}{best}")
        for listener in self.on_validation:
            listener(state.history[-1], metrics)
        return improved

    def restore_best(self) -> Scored:
        """Load the best weights once training is over, and give their validation metrics and scores."""
        if (run := self.run) and self.state.best_step not in (None, self.state.step):
            self.world.run_on_all_ranks(lambda: run.read_best(lambda best: load_weights(best[0], self.step.model)))
        if not self.data.rows["val"]:  # Nothing has shown yet that the last step left a usable model.
            self._require_finite(self.held_out.some_scores(self.step.scorer))
        return self._best_validation or self.score_split("val")

    def _save(self) -> None:
        # A finite loss shows that the weights were finite before its step, and not that they still are.
        if not self.step.flat.values.isfinite().all():
            raise self._diverged(f"The weights are not finite after step {self.state.step:,}")
        if self.run:
            self._unseen_ids.set_to_mean()
            checkpoints.save(self.run, self.step, self.state, self.schedule.validation_pending(self.state))
        self.pauses.note_checkpoint()

    def _diverged(self, what: str) -> Diverged:
        last = self.run.path / self.run.record.checkpoint if self.run and self.run.record.checkpoint else None
        kept = f"The last checkpoint is kept: {last}." if last else "No checkpoint was saved."
        return Diverged(f"{what}. {kept} Train again with a lower --learning-rate and --table-learning-rate.")
