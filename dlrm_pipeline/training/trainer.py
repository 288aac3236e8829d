"""Setting up and training one model: its tables' places, its starting weights, its step and its feed."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dlrm_pipeline import registry
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, import_extra, listing, warn
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.model import devices
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import ClickModel, Network, combine
from dlrm_pipeline.model.placement import PlacementPlanner, free_device_memory
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot, create_run
from dlrm_pipeline.storage.run_records import RUN, TENSORBOARD_FOLDER, Member, RunRecord, Validation
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.backend import choose_backend, uses_bf16, uses_tf32
from dlrm_pipeline.training.feature import BatchChange, Plan
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.schedule import Pauses, TrainingState
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.world import World

Callback = Callable[[dict[str, Any]], Any]
"""Takes each new row of a run's history. If it returns True, training ends."""
_NOTICEABLY_WORSE = 1.002


class Trainer:
    """Trains the models of one run: the first, and any trials and members after it."""

    def __init__(
        self, plan: Plan, data: Data, options: TrainOptions, world: World, console: Console, started: float
    ) -> None:
        """`data` is the plan's dataset, or its copy on a local disk. `started` is the job's `time.monotonic()`."""
        self.plan, self.data, self.options, self.world = plan, data, options, world
        self.console, self.started = console, started
        self._stored_data = data
        """The dataset on disk. A refit replaces `self.data` with rows in memory."""
        self.rows_trained = 0
        """By all models of this job. A job that resumes counts from 0 again."""
        self._tensorboard = import_extra("torch.utils.tensorboard", "tensorboard") if options.tensorboard else None
        self.backend = choose_backend(world)

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Process-wide settings, which are put back afterwards for the sake of a notebook."""
        device, on_cuda = self.world.device, self.world.device.type == "cuda"
        with (
            torch.random.fork_rng([device] if on_cuda else []),
            devices.tensor_float(uses_tf32(self.plan.record.recipe, device)) if on_cuda else nullcontext(),
            devices.using_threads(self.options.threads),
            torch.enable_grad(),
        ):
            yield

    def train_first(self, prepare_folder: Callable[[Network], Path], callback: Callback | None = None) -> Loop:
        """Train the plan's own recipe. `prepare_folder` is called once the model is known to work."""
        record = self.plan.record
        member = Member(record.recipe, record.factored, record.init_from.snapshot if record.init_from else "")
        step, state = self._set_up(member, self.data, self.plan.resumed)
        run = self._open_on_all_ranks(self.world.run_on_leader(lambda: prepare_folder(step.model)))
        loop = self._loop(step, self.data, run, state)
        self._announce(loop)
        is_continued = record.init_from and not state.step and self.data.rows["val"]
        starting_loss = loop.objective.loss(loop.score_split("val").metrics) if is_continued else None
        with ExitStack() as held:
            if self._tensorboard and self.world.is_leader:
                writer = self._tensorboard.SummaryWriter(run.path / TENSORBOARD_FOLDER, purge_step=state.step + 1)
                loop.on_validation.append(partial(_log_scalars, held.enter_context(writer)))
            if callback:
                loop.on_validation.append(partial(_call_back, callback, loop))
            self._run(loop)
        if starting_loss and state.best_loss and self.world.is_leader:
            _warn_if_worse(starting_loss, state.best_loss, record.recipe)
        return loop

    def train_in(
        self,
        path: Path,
        member: Member,
        title: str,
        before_steps: Callable[[Loop], None] | None = None,
        last_changes: Sequence[BatchChange] = (),
    ) -> Loop:
        """Train a further model in a run folder of its own, or resume it there. Only its progress is shown.

        `last_changes` edit each batch after the features have.
        """

        def prepare_folder() -> Path:
            if not RUN.holds(path):
                shutil.rmtree(path, ignore_errors=True)
                record = RunRecord.new(member.recipe, member.factored, self.data.reference)
                create_run(path, record, self.data.encoder, with_archive=False)
            return path

        run = self._open_on_all_ranks(self.world.run_on_leader(prepare_folder))
        step, state = self._set_up(member, self.data, run)
        loop = self._loop(step, self.data, run, state, title)
        loop.before_steps = before_steps
        return self._run(loop, last_changes)

    def train_on(self, data: Data, member: Member, title: str) -> Scores:
        """Train on rows in memory and save nothing. Returns the best weights' scores of the validation rows."""
        step, state = self._set_up(member, data, None)
        return self._run(self._loop(step, data, None, state, title)).restore_best().sample

    def load(self, members: Sequence[Snapshot]) -> ClickModel:
        """Trained models of this run, as one that scores."""
        architectures = (Architecture.of(one.recipe, self.data.encoder, one.factored) for one in members)
        networks = [self._build(architecture, self.data, training=False) for architecture in architectures]
        for member, network in zip(members, networks, strict=True):
            self.world.run_on_all_ranks(partial(load_weights, member, network))
        return combine(networks).eval()

    def _build(self, architecture: Architecture, data: Data, training: bool = True) -> Network:
        """A model whose tables are placed and not yet filled."""
        placement = self._place_tables(architecture, training)
        recipe, is_stored = architecture.recipe, data is self._stored_data
        shared = [
            part
            for one in self.plan.features.of(recipe)
            for part in one.shared_parts(self.plan, recipe, data, is_stored)
        ]
        return Network(architecture, placement, self.plan.code, shared)

    def _loop(
        self, step: Step, data: Data, run: RunFolder | None, state: TrainingState, title: str | None = None
    ) -> Loop:
        pauses = Pauses(self.world, self.options.checkpoint_every if run else None)
        offered = (feature.held_out_rows(step, data) for feature in self.plan.features.of(step.recipe))
        held_out = next(filter(None, offered), None) or self.backend.held_out_rows(data)
        return Loop(step, held_out, run, state, pauses, self.console, self.plan.out, title)

    def _set_up(self, member: Member, data: Data, run: RunFolder | None) -> tuple[Step, TrainingState]:
        model = self._build(Architecture.of(member.recipe, data.encoder, member.factored), data)
        dense_weights = sum(parameter.numel() for parameter in model.dense_parameters().values())
        step = self.backend.step_class(
            model, self.world, data, uses_bf16(member.recipe, self.world.device, dense_weights)
        )
        for feature in self.plan.features.of(member.recipe):
            feature.prepare(self.plan, step, data)
        return step, self.world.run_on_all_ranks(lambda: self._starting_state(step, data, member, run))

    def _run(self, loop: Loop, last_changes: Sequence[BatchChange] = ()) -> Loop:
        step, recipe, device, first_step = loop.step, loop.step.recipe, self.world.device, loop.state.step
        if loop.schedule.is_over(loop.state):
            if not recipe.plain:
                self.backend.prepare_scoring(step)
            return loop
        rows, features = loop.data, self.plan.features.of(recipe)
        for feature in features:
            rows = feature.training_rows(recipe, rows)
        changes = [change for one in features if (change := one.batch_change(self.plan, step.model, loop.data))]
        feeds = self.backend.feeds(rows.train, recipe, first_step)
        prepared = partial(_prepared, [*changes, *last_changes])
        take_step = step if recipe.plain else self._fastest_step(loop, prepared(feeds.example(device)))
        try:
            # Rows that are held in this process's memory cannot go to a worker.
            with closing(
                feeds.fastest(device, self.options.num_workers if rows is self._stored_data else 0)
            ) as batches:
                loop.train(take_step, map(prepared, batches))
        finally:  # A trial that is dropped ends with an exception.
            self.rows_trained += loop.schedule.rows_after(loop.state.step) - loop.schedule.rows_after(first_step)
        return loop

    def _fastest_step(self, loop: Loop, batch: Tensors) -> StepFunction:
        steps = loop.schedule.steps
        if self.plan.record.search or self.backend.is_worth_accelerating(steps, loop.schedule.rows_after(steps)):
            return self.backend.accelerate(loop.step, batch, self.console)
        self.backend.prepare_scoring(loop.step)
        return loop.step

    def _place_tables(self, architecture: Architecture, training: bool) -> Placement:
        world, options = self.world, self.options
        planner = PlacementPlanner(architecture, world.device, training)
        # An ensemble's members are in memory together, so all their large tables are split. The scores are the same.
        split_above = options.split_rows_above
        if not training and (split_above is None or split_above > options.shard_above):
            split_above = options.shard_above
        free = min(world.all_gather_object(free_device_memory(world.device))) if world.device.type == "cuda" else None
        on_host = world.free_host_memory()
        placement = planner.plan(
            world.rank, world.size, options.shard_above, options.host_tables_above, free, split_above, on_host
        )
        world.run_on_all_ranks(lambda: planner.require_host_memory(placement, on_host))
        # The best snapshot and the last stay while a third is written.
        needed = (1 if self.plan.resumed else 3) * planner.size(*planner.tables)
        remedy = "Free some, choose another --out, or shrink the tables with --max-ids."
        disk = files.hidden_sibling(self.plan.out, "partial").parent
        world.run_on_leader(lambda: files.require_space(disk, needed, "Checkpointing", remedy))
        return placement

    def _starting_state(self, step: Step, data: Data, member: Member, run: RunFolder | None) -> TrainingState:
        state = TrainingState()
        self._seed_generators(step.recipe)
        if run and run.record.checkpoint:
            return checkpoints.restore(Snapshot.last_checkpoint(run.folder), step)
        if origin := self.plan.open_origin():

            def restore(snapshots: list[Snapshot]) -> TrainingState:
                snapshot = next((one for one in snapshots if one.name == member.snapshot), snapshots[0])
                restored: TrainingState = registry.find(registry.WARM_START)(snapshot, step, data)
                return restored

            state.table_steps = origin.read_best(restore).table_steps
            self._seed_generators(step.recipe)
        else:
            step.model.initialize(data)
        for feature in self.plan.features.of(step.recipe):
            feature.start(step.model, data, is_continued=origin is not None)
        return state

    def _seed_generators(self, recipe: Recipe) -> None:
        torch.default_generator.manual_seed(recipe.stream_seed)
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(recipe.stream_seed)

    def _open_on_all_ranks(self, path: Path) -> RunFolder:
        def open_folder() -> RunFolder:
            if not RUN.holds(path):
                raise PipelineError(f"Rank {self.world.rank} cannot see {path}. Put --out on shared storage.")
            return RunFolder(path)

        return self.world.run_on_all_ranks(open_folder)

    def _announce(self, loop: Loop) -> None:
        model, recipe, world = loop.step.model, loop.step.recipe, self.world
        ranks = f", {world.size} ranks" if world.size > 1 else ""
        self.console.say(
            f"Training {self.plan.out} on {loop.schedule.rows:,} rows of {self.plan.data.path} "
            f"({world.device}{ranks}): {recipe.model}, preset {recipe.preset}, "
            f"{loop.schedule.steps:,} steps of {recipe.batch_size:,} rows."
        )
        if model.architecture.tables:
            planner = PlacementPlanner(model.architecture, world.device, training=True)
            self.console.say(planner.describe(model.embeddings.placement))
        if self.options.split_rows_above is not None and world.size == 1:
            self.console.say("With one rank, --split-rows-above splits nothing. Start several with torchrun.")
        for line in (line for one in self.plan.features.of(recipe) for line in one.describe(model, self.data)):
            self.console.say(line)
        if recipe.leave_out:
            self.console.say(f"Leaving out {listing(recipe.leave_out)}.")
        if loop.state.step:
            self.console.say(f"Resuming from step {loop.state.step:,}.")


def _warn_if_worse(starting_loss: float, best_loss: float, recipe: Recipe) -> None:
    if best_loss > _NOTICEABLY_WORSE * starting_loss:
        warn(
            f"Training made the model worse: its validation loss was {starting_loss:.4f} with the weights of "
            f"--init-from, and is {best_loss:.4f} at best. Keep the earlier run, or try lower rates: --learning-rate "
            f"{recipe.learning_rate / 10:.2g} --table-learning-rate {recipe.table_learning_rate / 10:.2g}"
        )


def _prepared(changes: list[BatchChange], batch: Tensors) -> Tensors:
    """Let each feature edit the batch. The rows' times or groups are for them alone, so the step gets none."""
    for change in changes:
        change(batch)
    batch.pop(PLACES, None)
    return batch


def _call_back(callback: Callback, loop: Loop, entry: Validation, _: dict[str, Any]) -> None:
    def asks_to_stop() -> bool:
        answer = callback({name: value for name, value in entry.as_row().items() if value is not None})
        return isinstance(answer, bool | np.bool_) and bool(answer)  # A logger may return a count of bytes.

    loop.state.is_stopped = loop.world.run_on_leader(asks_to_stop)


def _log_scalars(writer: Any, entry: Validation, metrics: dict[str, Any]) -> None:
    writer.add_scalar("train/loss", entry.train_loss, entry.step)
    for name, value in entry.more.items():
        writer.add_scalar(f"val/{name}", value, entry.step)
    further = {f"val/{name}": own for name, own in metrics.get("outcomes", {}).items()}
    for prefix, own in {"val": metrics, **further}.items():
        for name in ("auc", "logloss", "rmse", "mae"):
            if own.get(name) is not None:
                writer.add_scalar(f"{prefix}/{name}", own[name], entry.step)
