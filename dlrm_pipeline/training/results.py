"""What every finished run holds and prints, whatever it has learned."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dlrm_pipeline.base import files, records
from dlrm_pipeline.model.devices import describe_device
from dlrm_pipeline.options.config_file import config_text
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import (
    CONFIG_FILE,
    HISTORY_FILE,
    METRICS_FILE,
    RUN,
    TENSORBOARD_FOLDER,
    Validation,
)
from dlrm_pipeline.storage.writing import record_files
from dlrm_pipeline.training.recipes import options_in_effect
from dlrm_pipeline.training.schedule import Schedule, TrainingState
from dlrm_pipeline.training.trainer import Trainer


class Conclusion(NamedTuple):
    """What a job ends with."""

    speed: dict[str, Any]
    """As `training_metrics` gives it."""
    lines: list[str]
    warnings: list[str]


def commit_results(
    run: RunFolder, metrics: dict[str, Any], history: list[Validation], written: Sequence[str] = (), **changes: Any
) -> None:
    """Finish a run. `written` names further files that are in its folder, and `changes` are those of its record."""
    files.write_json(run.path / METRICS_FILE, metrics)
    files.write_json(run.path / HISTORY_FILE, records.to_json(history))
    recipe = changes.get("recipe", run.record.recipe)
    (run.path / CONFIG_FILE).write_text(config_text(options_in_effect(recipe)), encoding="utf-8")
    ours = filter(RUN.file_names.fullmatch, files.files_below(run.path))
    logs = [name for name in ours if name.startswith(TENSORBOARD_FOLDER)]
    names = [METRICS_FILE, HISTORY_FILE, CONFIG_FILE, *written, *logs]
    run.commit(record_files(run.path, names), finished=True, **changes)


def training_metrics(trainer: Trainer, recipe: Recipe, state: TrainingState) -> dict[str, Any]:
    world, rows = trainer.world, Schedule(recipe, trainer.data.rows["train"]).rows_after(state.step)
    job_seconds = time.monotonic() - trainer.started
    return {
        "rows": rows,
        "steps": state.step,
        "best_step": state.best_step or state.step,
        "seconds": state.seconds,
        "rows_per_second": rows / state.seconds,
        "job_rows": trainer.rows_trained,
        "job_seconds": job_seconds,
        "job_rows_per_second": trainer.rows_trained / job_seconds,
        "waiting_share": state.waiting_seconds / state.seconds,
        "device": describe_device(world.device) + (f", {world.size} ranks" if world.size > 1 else ""),
    }
