"""`train`: a dataset folder to a run folder."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, import_extra, warn
from dlrm_pipeline.loading import feed, staging
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.metrics.metrics import describe_metrics
from dlrm_pipeline.model import devices
from dlrm_pipeline.model.custom import CustomInteraction, pop_custom_interaction
from dlrm_pipeline.model.embeddings import Placement
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import PlacementPlanner, free_device_memory
from dlrm_pipeline.options.base import with_options
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.serving.run import Run
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.encoder_files import save_encoder
from dlrm_pipeline.storage.run import REPORT_FILE, RUN, TENSORBOARD_FOLDER, RunFolder, Snapshot
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.acceleration import accelerate
from dlrm_pipeline.training.distributed.world import World, join_world
from dlrm_pipeline.training.finish import finish
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.planning import Plan, default_run_path, make_plan
from dlrm_pipeline.training.state import Schedule, TrainingState
from dlrm_pipeline.training.step import Step

_DEVICE_SHARE_FOR_DATA = 0.4


@with_options(TrainOptions)
def train(data: Data | files.PathLike | None = None, out: files.PathLike | None = None, **keywords: Any) -> Run:
    """Train on a dataset (default: data/processed), and write the run folder `out` (default: runs/<time>).

    `interaction` may also be a module from [B, F, D] to [B, K], or a class that makes one from F and D.
    """
    custom = pop_custom_interaction(keywords)
    if isinstance(keywords.get("init_from"), Run):
        keywords["init_from"] = keywords["init_from"].current_path()
    options = TrainOptions.parse(keywords)
    if options.resume and out is None:
        raise PipelineError("--resume needs the run's folder. Name it with --out.")
    with join_world(options.gpu) as world, ExitStack() as held:
        path = world.run_on_leader(lambda: default_run_path() if out is None else files.as_path(out, "--out"))
        world.run_on_leader(lambda: held.enter_context(files.locked(path)))
        plan = world.run_on_all_ranks(lambda: make_plan(data, path, options, custom))
        console = Console(options.quiet or not world.is_leader)
        with files.writing_to(path), _explaining_memory_errors():
            if plan.resumed and plan.resumed.record.finished:
                console.say(f"{path} is finished: there is nothing to resume.")
            else:
                with _discarding_empty_replacement(path) if world.is_leader else nullcontext():
                    Trainer(plan, path, options, world, console).run(custom)
            world.run_on_leader(lambda: _replace_old_run(path))
        return Run(path, gpu=options.gpu, interaction=custom)


def _replace_old_run(out: Path) -> None:
    """With --overwrite the new run is trained in the build folder, and the old one stays usable until now."""
    if RUN.holds(built := writing.build_folder(out)):
        writing.publish(RUN, built, out)


@contextmanager
def _discarding_empty_replacement(out: Path) -> Iterator[None]:
    """A replacement that fails is kept for --resume, unless it has no checkpoint to resume from."""
    try:
        yield
    except Exception:
        built = writing.build_folder(out)
        if not RUN.holds(built) or not RunFolder(built).record.checkpoint:
            shutil.rmtree(built, ignore_errors=True)
        raise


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


def uses_bf16(recipe: Recipe, device: torch.device) -> bool:
    if recipe.precision == "bf16" and not devices.supports_bf16(device):
        hardware = "processor" if device.type == "cpu" else "GPU"
        raise PipelineError(f"This {hardware} has no bf16 arithmetic. Leave out --precision.")
    return recipe.precision == "bf16" or (uses_tf32(recipe, device) and devices.supports_bf16(device))


def uses_tf32(recipe: Recipe, device: torch.device) -> bool:
    """--precision float32 and --plain both give an exact float32 run to compare with."""
    return device.type == "cuda" and recipe.precision != "float32" and not recipe.plain


class Trainer:
    """Sets up one planned run, trains it and writes its results."""

    def __init__(self, plan: Plan, out: Path, options: TrainOptions, world: World, console: Console) -> None:
        self.plan, self.out, self.options, self.world, self.console = plan, out, options, world, console
        self.recipe = plan.architecture.recipe
        self.planner = PlacementPlanner(plan.architecture, world.device, training=True)

    def run(self, custom: CustomInteraction | None) -> None:
        world, options = self.world, self.options
        tensorboard = import_extra("torch.utils.tensorboard", "tensorboard") if options.tensorboard else None
        placement, data = self._place_tables(), world.run_on_all_ranks(self._local_data)
        with self._torch_settings():
            model = Network(self.plan.architecture, placement, custom)
            step = Step(model, world, data, uses_bf16(self.recipe, world.device))
            state = world.run_on_all_ranks(lambda: self._starting_state(step, data))
            path = world.run_on_leader(self._prepare_folder)
            run = world.run_on_all_ranks(lambda: self._open_folder(path))
            loop = Loop(step, data, run, state, options.checkpoint_every, self.console)
            self._announce(loop.schedule, placement, state)
            with ExitStack() as held:
                if tensorboard and world.is_leader:
                    writer = tensorboard.SummaryWriter(path / TENSORBOARD_FOLDER, purge_step=state.step + 1)
                    loop.tensorboard = held.enter_context(writer)
                first_batch = to_device(to_tensors(data.train[: self.recipe.batch_size].arrays), world.device)
                take_step = accelerate(step, first_batch)
                loop.train(take_step, held.enter_context(closing(self._feed(data, state.step))), self.out)
            self._print_results(finish(loop, self.out, report=not options.no_report))

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        """Process-wide settings, which are put back afterwards for the sake of a notebook."""
        device, on_cuda = self.world.device, self.world.device.type == "cuda"
        with (
            torch.random.fork_rng([device] if on_cuda else []),
            devices.tensor_float(uses_tf32(self.recipe, device)) if on_cuda else nullcontext(),
            devices.using_threads(self.options.threads),
            torch.enable_grad(),
        ):
            yield

    def _place_tables(self) -> Placement:
        world, planner, options = self.world, self.planner, self.options
        free = min(world.all_gather_object(free_device_memory(world.device))) if world.device.type == "cuda" else None
        placement = planner.plan(world.rank, world.size, options.shard_above, options.host_tables_above, free)
        world.run_on_all_ranks(lambda: planner.require_host_memory(placement, world.local_ranks))
        # The best snapshot and the last stay while a third is written.
        needed = (1 if self.plan.resumed else 3) * planner.size(*planner.tables)
        remedy = "Free some, choose another --out, or shrink the tables with --max-ids."
        disk = writing.build_folder(self.out).parent
        world.run_on_leader(lambda: files.require_space(disk, needed, "Checkpointing", remedy))
        return placement

    def _local_data(self) -> Data:
        data = self.plan.data
        if self.options.cache_dir:
            return staging.stage(data, Path(self.options.cache_dir), self.console)
        if self.world.is_leader and (kind := staging.network_file_system(data.path)):
            warn(
                f"{data.path} is on a network file system ({kind}). --cache-dir with a local folder may be much faster."
            )
        return data

    def _starting_state(self, step: Step, data: Data) -> TrainingState:
        resumed, state = self.plan.resumed, TrainingState()
        self._seed_generators()
        if resumed and resumed.record.checkpoint:
            return checkpoints.restore(Snapshot(resumed.folder, resumed.record.checkpoint), step)
        if self.plan.init_from:
            state.table_steps = checkpoints.restore(self.plan.init_from, step).table_steps
            self._seed_generators()
        else:
            step.model.initialize(data)
        return state

    def _seed_generators(self) -> None:
        torch.default_generator.manual_seed(self.recipe.seed)
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(self.recipe.seed)

    def _prepare_folder(self) -> Path:
        """Returns the folder to train in."""
        if resumed := self.plan.resumed:
            resumed.commit({})  # Finds out now, and not at the next checkpoint, whether the folder can be written.
            return resumed.path
        built = writing.build_folder(self.out)
        shutil.rmtree(built, ignore_errors=True)
        built.mkdir()
        save_encoder(self.plan.data.encoder, built)
        writing.write_marker(RUN, built, self.plan.new_record(), writing.record_files(built))
        if RUN.holds(self.out):
            return built
        writing.publish(RUN, built, self.out)
        return self.out

    def _open_folder(self, path: Path) -> RunFolder:
        if not RUN.holds(path):
            raise PipelineError(f"Rank {self.world.rank} cannot see {path}. Put --out on shared storage.")
        return RunFolder(path)

    def _feed(self, data: Data, first_step: int) -> feed.Feed:
        device, position = self.world.device, (self.recipe.batch_size, self.recipe.seed, first_step)
        fits = data.splits["train"].nbytes < _DEVICE_SHARE_FOR_DATA * (free_device_memory(device) or 0)
        if fits and not self.options.num_workers:
            return feed.resident_feed(data.train, *position, device)
        batches = feed.host_feed(data.train, *position, self.options.num_workers)
        if device.type == "cuda":
            return feed.pinned_feed(batches, device)
        return batches if device.type == "cpu" else (to_device(batch, device) for batch in batches)

    def _announce(self, schedule: Schedule, placement: Placement, state: TrainingState) -> None:
        recipe, ranks = self.recipe, f", {self.world.size} ranks" if self.world.size > 1 else ""
        self.console.say(
            f"Training {self.out} on {schedule.rows:,} rows of {self.plan.data.path} ({self.world.device}{ranks}): "
            f"{recipe.model}, preset {recipe.preset}, {schedule.steps:,} steps of {recipe.batch_size:,} rows."
        )
        if self.planner.tables:
            self.console.say(self.planner.describe(placement, self.world.size))
        if state.step:
            self.console.say(f"Resuming from step {state.step:,}.")

    def _print_results(self, metrics: dict[str, Any]) -> None:
        train, test = metrics["train"], metrics["test"]
        self.console.say(
            f"Trained in {train['seconds']:.1f} s at {train['rows_per_second']:,.0f} rows/s. "
            f"Kept the weights of step {train['best_step']:,}."
        )
        if test["rows"]:
            self.console.say(f"Test, {test['rows']:,} rows: {describe_metrics(test)}")
        report = "." if self.options.no_report else f". Open {self.out / REPORT_FILE} to judge it."
        self.console.say(f"Wrote {self.out}{report}")
