"""The training loop: step, validate, checkpoint."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.console import Console, Progress
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Batch
from dlrm_pipeline.metrics.held_out import score_split
from dlrm_pipeline.metrics.metrics import Scored, describe
from dlrm_pipeline.model import inference
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import RunFolder
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.acceleration import Runner
from dlrm_pipeline.training.state import Schedule, State
from dlrm_pipeline.training.step import Step

# Reading a loss makes the host wait for the device, so losses are read in groups.
_STEPS_BETWEEN_READS = 32
_SECONDS_BETWEEN_CHECKPOINTS = 600


class Loop:
    def __init__(
        self, step: Step, data: Data, folder: RunFolder, state: State, checkpoint_every: int | None, console: Console
    ) -> None:
        self.step, self.data, self.folder, self.state = step, data, folder, state
        self.checkpoint_every, self.console = checkpoint_every, console
        self.schedule = Schedule(step.recipe, data.rows["train"])
        self.tensorboard: Any = None
        self.last_validation: tuple[dict[str, Any], Scored] | None = None
        self.saved_at = time.monotonic()

    def run(self, runner: Runner, batches: Iterator[Batch]) -> None:
        state, schedule = self.state, self.schedule
        rows = schedule.rows_after(schedule.steps), "rows", schedule.rows_after(state.step)
        with self.console.progress("train", *rows) as progress, _noting_signals() as signals:
            while not schedule.is_over(state):
                loss = self._take_steps(runner, batches, signals)
                progress.advance(schedule.rows_after(state.step) - progress.done, f"loss {loss:.4f}")
                improved = schedule.validates_after(state.step) and self._validate(progress)
                due, received = self._agree_on(signals)
                if improved or due or received or schedule.is_over(state):
                    self._save()
                if received:
                    progress.say(
                        f"Stopped and saved at step {state.step:,}. To go on: --out {self.folder.path} --resume"
                    )
                    raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def _take_steps(self, runner: Runner, batches: Iterator[Batch], signals: list[int]) -> float:
        """Step until there is something else to do. Returns the mean loss."""
        state, losses, started = self.state, [], time.perf_counter()
        while True:
            asked = time.perf_counter()
            batch = next(batches)
            state.waiting_seconds += time.perf_counter() - asked
            self.step.set_rates(self.schedule.rate_factor(state))
            losses.append(runner(batch))
            state.step += 1
            pause = len(losses) == _STEPS_BETWEEN_READS or (signals and self.step.world.size == 1)
            if pause or self.schedule.validates_after(state.step) or self._at_checkpoint():
                break
        mean = self._note_losses(losses)
        state.seconds += time.perf_counter() - started
        return mean

    def _note_losses(self, losses: list[Tensor]) -> float:
        state, values = self.state, self.step.world.add_up(torch.stack(losses)).tolist()
        for step, value in enumerate(values, state.step - len(values) + 1):
            if not math.isfinite(value):
                raise self._diverged(f"The loss is not finite ({value}) at step {step:,}")
            state.loss_sum += value
        state.loss_steps += len(values)
        state.table_steps += len(values)
        return float(np.mean(values))

    def _at_checkpoint(self) -> bool:
        return self.checkpoint_every is not None and self.state.step % self.checkpoint_every == 0

    def _agree_on(self, signals: list[int]) -> tuple[bool, int]:
        """Whether a checkpoint is due, and any signal. Clocks and signals differ between ranks."""
        overdue = self.checkpoint_every is None and time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        dues, received = zip(
            *self.step.world.gather((overdue or self._at_checkpoint(), max(signals, default=0))), strict=True
        )
        return any(dues), max(received)

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        self.step.model.eval()
        scores = inference.probabilities(self.step.logits, self.step.world.device, dense, sparse)
        self.step.model.train()
        if not np.isfinite(scores).all():
            raise self._diverged(f"The validation loss is not finite after step {self.state.step:,}")
        return scores

    def _validate(self, progress: Progress) -> bool:
        """Add to the history. Returns whether these are the best weights so far."""
        self.last_validation = score_split(self.probabilities, self.data, "val")
        state, metrics = self.state, self.last_validation[0]
        entry = {
            "step": state.step,
            "epoch": self.schedule.rows_after(state.step) / self.schedule.rows,
            "seconds": state.seconds,
            "train_loss": state.loss_sum / state.loss_steps,
            "val_auc": metrics["auc"],
            "val_logloss": metrics["logloss"],
        }
        state.history.append(entry)
        state.loss_sum, state.loss_steps = 0.0, 0
        improved = metrics["logloss"] is not None and state.note_validation(metrics["logloss"])
        validation = f"; validation {describe(metrics)}" if metrics["rows"] else ""
        progress.say(
            f"epoch {entry['epoch']:.2f}, step {state.step:,}: training loss {entry['train_loss']:.4f}{validation}"
            + (" (best)" if improved else "")
        )
        for name in ("train_loss", "val_auc", "val_logloss") if self.tensorboard else ():
            if entry[name] is not None:
                self.tensorboard.add_scalar(name.replace("_", "/"), entry[name], state.step)
        return improved

    def _save(self) -> None:
        # A finite loss vouches for the weights before its step, and not for those after it.
        if not self.step.flat.values.isfinite().all():
            raise self._diverged(f"The weights are not finite after step {self.state.step:,}")
        checkpoints.save(self.folder, self.step, self.state)
        self.saved_at = time.monotonic()

    def _diverged(self, what: str) -> PipelineError:
        last = self.folder.record["checkpoint"]
        kept = f"The last good checkpoint is kept: {self.folder.path / last}." if last else "No checkpoint was saved."
        return PipelineError(f"{what}. {kept} Train again with a lower --learning-rate and --table-learning-rate.")


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Within the block Ctrl-C and SIGTERM are noted and not acted on, so that the run can be saved first."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
