"""`train`: a dataset folder to a run folder."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, import_extra, warn
from dlrm_pipeline.loading import feed, staging
from dlrm_pipeline.loading.collate import Batch, collate
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.embeddings import Placement
from dlrm_pipeline.model.network import CustomInteraction, Network, choices_with, take_custom_interaction
from dlrm_pipeline.model.placement import Planner, free_device_memory
from dlrm_pipeline.options.base import takes
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.serving.run import Run
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import RUN, TENSORBOARD_FOLDER, RunFolder
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.acceleration import accelerate
from dlrm_pipeline.training.distributed.world import World, join_world
from dlrm_pipeline.training.finish import finish
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.planning import Plan, fresh_name, make_plan
from dlrm_pipeline.training.state import Schedule, State
from dlrm_pipeline.training.step import Step


@takes(TrainOptions)
def train(data: Data | files.PathLike | None = None, out: files.PathLike | None = None, **keywords: Any) -> Run:
    """Train on a dataset (default: data/processed), and write the run folder `out` (default: runs/<time>).

    `interaction` may also be a module from [B, F, D] to [B, K], or a class that makes one from F and D.
    """
    custom = take_custom_interaction(keywords)
    if isinstance(keywords.get("init_from"), Run):
        keywords["init_from"] = keywords["init_from"].path
    options = TrainOptions.parse(keywords)
    if options.resume and out is None:
        raise PipelineError("--resume needs the run's folder. Name it with --out.")
    with join_world(options.gpu) as world, _torch_settings(options), ExitStack() as held:
        path = world.by_leader(lambda: fresh_name() if out is None else Path(out))
        world.by_leader(lambda: held.enter_context(files.locked(path)))
        plan = world.together(lambda: make_plan(data, path, options, choices_with(options, custom)))
        console = Console(options.quiet or not world.leads)
        if plan.resumes and RunFolder(path).record["finished"]:
            console.say(f"{path} is finished: there is nothing to resume.")
        else:
            with files.writing_to(path), _explaining_memory_errors():
                _Training(plan, path, options, world, console).run(custom)
    return Run(path, gpu=options.gpu, interaction=custom)


@contextmanager
def _torch_settings(options: TrainOptions) -> Iterator[None]:
    """Process-wide settings, put back afterwards for the sake of a notebook."""
    threads = torch.get_num_threads()
    with torch.random.fork_rng([]), inference.tensor_float(options.gpu), torch.enable_grad():
        if options.threads:
            torch.set_num_threads(options.threads)
        try:
            yield
        finally:
            if options.threads:
                torch.set_num_threads(threads)


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise PipelineError(
            f"Training ran out of memory ({str(error).partition(chr(10))[0][:160]}). Pass a smaller --batch-size or "
            "--max-ids; on a GPU, --host-tables-above moves tables and --num-workers 1 keeps the data off it."
        ) from error


class _Training:
    def __init__(self, plan: Plan, path: Path, options: TrainOptions, world: World, console: Console) -> None:
        self.plan, self.path, self.options, self.world, self.console = plan, path, options, world, console
        self.recipe, self.planner = (plan.architecture.recipe, Planner(plan.architecture, world.device, training=True))

    def run(self, custom: CustomInteraction | None) -> None:
        writers = import_extra("torch.utils.tensorboard", "tensorboard") if self.options.tensorboard else None
        placement = self._place_tables()
        data = self.world.together(self._local_data)
        model = Network(self.plan.architecture, placement, custom)
        step = Step(model, self.world, data.manifest["options"]["keep_negatives"], self._uses_bf16())
        state = self.world.together(lambda: self._restore(step, data))
        self.world.by_leader(lambda: self._prepare_folder(state))
        loop = Loop(
            step, data, self.world.together(self._open_folder), state, self.options.checkpoint_every, self.console
        )
        self._announce(loop.schedule, placement, state)
        with ExitStack() as held:
            if writers and self.world.leads:
                writer = writers.SummaryWriter(self.path / TENSORBOARD_FOLDER, purge_step=state.step + 1)
                loop.tensorboard = held.enter_context(writer)
            runner = step if self.recipe.plain else accelerate(step, self._full_batch(data))
            loop.run(runner, held.enter_context(closing(self._feed(data, state.step))))
        finish(loop, report=not self.options.no_report)

    def _place_tables(self) -> Placement:
        world, planner, options = self.world, self.planner, self.options
        free = min(world.gather(free_device_memory(world.device))) if options.gpu else None
        placement = planner.plan(world.rank, world.size, options.shard_above, options.host_tables_above, free)
        world.together(lambda: planner.require_host_memory(placement, world.ranks_here))
        # The best snapshot and the last stay while a third is written.
        needed = (1 if self.plan.resumes else 3) * planner.size(*planner.tables)
        remedy = "Free some, choose another --out, or shrink the tables with --max-ids."
        world.by_leader(lambda: files.require_space(self.path.resolve().parent, needed, "Checkpointing", remedy))
        return placement

    def _local_data(self) -> Data:
        data = self.plan.data
        if self.options.cache_dir:
            return staging.stage(data, Path(self.options.cache_dir), self.console)
        if self.world.leads and (kind := staging.network_file_system(data.path)):
            warn(
                f"{data.path} is on a network file system ({kind}). --cache-dir with a local folder may be much faster."
            )
        return data

    def _uses_bf16(self) -> bool:
        on_gpu = self.options.gpu
        available = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else cpu_has_bf16()
        if self.recipe.precision == "bf16" and not available:
            raise PipelineError(
                f"This {'GPU' if on_gpu else 'processor'} has no bf16 arithmetic. Leave out --precision."
            )
        return self.recipe.precision == "bf16" or (self.recipe.precision is None and on_gpu and available)

    def _restore(self, step: Step, data: Data) -> State:
        if self.plan.resumes and (last := RunFolder(self.path).record["checkpoint"]):
            return checkpoints.restore(self.path / last, step)
        state = State()
        if origin := self.plan.init_from:
            state.table_steps = checkpoints.restore(Path(origin["path"], origin["snapshot"]), step).table_steps
        else:
            step.model.initialize(data)
        torch.default_generator.manual_seed(self.recipe.seed)
        return state

    def _prepare_folder(self, state: State) -> None:
        if state.step:
            folder = RunFolder(self.path)
            folder.update()  # Finds out now, and not at the next checkpoint, whether the folder can be written.
            folder.remove_unnamed_snapshots()
        else:
            RunFolder.create(self.path, self.plan.record(), self.plan.data.encoder)

    def _open_folder(self) -> RunFolder:
        if not RUN.holds(self.path):
            raise PipelineError(f"Rank {self.world.rank} cannot see {self.path}. Put --out on shared storage.")
        return RunFolder(self.path)

    def _announce(self, schedule: Schedule, placement: Placement, state: State) -> None:
        recipe, ranks = self.recipe, f", {self.world.size} ranks" if self.world.size > 1 else ""
        self.console.say(
            f"Training {self.path} on {schedule.rows:,} rows of {self.plan.data.path} ({self.world.device}{ranks}): "
            f"preset {recipe.preset}, {schedule.steps:,} steps of {recipe.batch_size:,} rows."
        )
        if self.planner.tables:
            self.console.say(self.planner.describe(placement, self.world.size))
        if state.step:
            self.console.say(f"Resuming from step {state.step:,}.")

    def _full_batch(self, data: Data) -> Batch:
        return collate(data.train[: self.recipe.batch_size]).to(self.world.device)

    def _feed(self, data: Data, first_step: int) -> feed.Feed:
        device, position = self.world.device, (self.recipe.batch_size, self.recipe.seed, first_step)
        if not self.options.num_workers and feed.fits_on_device(data.train, device):
            return feed.resident_feed(data.train, *position, device)
        batches = feed.host_feed(data.train, *position, self.options.num_workers)
        return batches if device.type == "cpu" else feed.pinned_feed(batches, device)


def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
