"""`train`: a dataset folder to a run folder."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.jobs.plan import default_run_path, make_plan, pending_replacement
from dlrm_pipeline.model.devices import is_out_of_memory
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.config_file import with_config
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.options.user_code import pop_user_code
from dlrm_pipeline.storage import staging, writing
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder, create_run, remove_search_folders
from dlrm_pipeline.storage.run_records import RUN
from dlrm_pipeline.training.feature import Plan
from dlrm_pipeline.training.results import Conclusion
from dlrm_pipeline.training.trained_run import TrainedRun
from dlrm_pipeline.training.trainer import Callback, Trainer
from dlrm_pipeline.training.world import World, join_world


@with_options(TrainOptions)
def train(
    data: Data | files.PathLike | None = None,
    out: files.PathLike | None = None,
    *,
    loss: Callable[..., Any] | None = None,
    callback: Callback | None = None,
    **keywords: Any,
) -> Any:
    """Train a model, write its run folder, and return the open run.

    Args:
        data: A dataset or its folder. The default is data/processed.
        out: The run folder to write. The default is runs/<time>.
        loss: A function from logits and labels to a loss for each row, in place of the log loss.
        callback: Gets each row of the first model's history, as a dict. If it returns True, the run ends there.

    The option `model` may also be a class, `Mine(count, width, outcomes)`, whose modules map vectors [B, F, D] to
    logits [B, K]. Likewise `interaction` may be a class of `(count, width)`, whose features go to the DLRM's top MLP.

    Example:
        >>> dp.train(data, "runs/quick", trials=1, epochs=1, quiet=True).metrics["test"]["auc"]
        0...
    """
    started, keywords = time.monotonic(), with_config(keywords | {"loss": loss})
    code = pop_user_code(keywords)
    if callback is not None and not callable(callback):
        raise PipelineError(f"callback= takes a function of one row of the history, not {callback!r}.")
    if isinstance(earlier := keywords.get("init_from"), TrainedRun):
        keywords["init_from"] = earlier.current_path()
        code = earlier.user_modules | dict(code)
    options = TrainOptions.parse(keywords)
    if options.resume and out is None:
        raise PipelineError("--resume needs the run's folder. Name it with --out.")
    with join_world(options.gpu) as world, ExitStack() as held:
        path = world.run_on_leader(lambda: default_run_path() if out is None else files.as_path(out, "--out"))
        world.run_on_leader(lambda: held.enter_context(files.locked(path)))
        plan = world.run_on_all_ranks(lambda: make_plan(data, path, options, code))
        console = Console(options.quiet or not world.is_leader)
        with files.writing_to(path), _explaining_memory_errors():
            if plan.record.finished:
                console.say(f"{path} is finished: there is nothing to resume.")
            else:
                local_data = world.run_on_all_ranks(lambda: _local_data(plan.data, options, world, console))
                with _discarding_empty_build(path) if world.is_leader else nullcontext(), console.as_one_bar() as bar:
                    conclusion = _train_and_finish(Trainer(plan, local_data, options, world, bar, started), callback)
                if world.is_leader:
                    _summarize(conclusion, plan, console)
            world.run_on_leader(lambda: _put_in_place(path))
        return registry.find(plan.data.schema.task.run)(path, options.gpu, code)


def _train_and_finish(trainer: Trainer, callback: Callback | None) -> Conclusion:
    train_first = partial(trainer.train_first, partial(_prepare_folder, trainer.plan), callback)
    with trainer.torch_settings():
        conclusion: Conclusion = registry.find(trainer.data.schema.task.finish)(trainer, train_first)
    return conclusion


def _summarize(conclusion: Conclusion, plan: Plan, console: Console) -> None:
    speed = conclusion.speed
    if "search" not in speed and plan.record.recipe.schedule != "frozen":
        console.say(
            f"Trained in {speed['seconds']:.1f} s at {speed['rows_per_second']:,.0f} rows/s. "
            f"Kept the weights of step {speed['best_step']:,}."
        )
    console.say(
        f"The whole job, with set-up and evaluation, took {speed['job_seconds']:.1f} s: "
        f"{speed['job_rows_per_second']:,.0f} rows/s."
    )
    for line in conclusion.lines:
        console.say(line)
    for problem in conclusion.warnings:
        warn(problem)


def _local_data(data: Data, options: TrainOptions, world: World, console: Console) -> Data:
    if options.cache_dir:
        return staging.stage(data, Path(options.cache_dir), console)
    if world.is_leader and (kind := staging.network_file_system(data.path)):
        warn(f"{data.path} is on a network file system ({kind}). --cache-dir with a local folder may be much faster.")
    return data


def _prepare_folder(plan: Plan, model: Network) -> Path:
    """Returns the folder to train in. With --overwrite it is a hidden one, so that the old run stays usable."""
    if plan.resumed:
        plan.resumed.commit({})  # Finds out now, and not at the next checkpoint, whether the folder can be written.
        return plan.resumed.path
    built = writing.build_path(plan.out)
    shutil.rmtree(built, ignore_errors=True)
    built.mkdir()
    for feature in plan.features.of(model.architecture.recipe):
        feature.save(model, built, is_refit=False)
    create_run(built, plan.record, plan.data.encoder.ignoring(plan.record.recipe.ignore))
    if RUN.holds(plan.out):
        return built
    writing.publish(RUN, built, plan.out)
    return plan.out


def _put_in_place(out: Path) -> None:
    if built := pending_replacement(out):
        remove_search_folders(built)
        writing.publish(RUN, built, out)
    remove_search_folders(out)


@contextmanager
def _discarding_empty_build(out: Path) -> Iterator[None]:
    """A replacement that fails is kept for --resume, unless it has no checkpoint to resume from."""
    try:
        yield
    except Exception:
        built = writing.build_path(out)
        if not RUN.holds(built) or not RunFolder(built).has_weights:
            shutil.rmtree(built, ignore_errors=True)
        raise


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise PipelineError(
            f"Training ran out of memory ({str(error).partition(chr(10))[0][:160]}). Pass a smaller --batch-size or "
            "--max-ids; on a GPU, --host-tables-above moves tables and --num-workers 1 keeps the data off it."
        ) from error
