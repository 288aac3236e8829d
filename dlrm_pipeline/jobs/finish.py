"""The end of a run: score its model on the held-out rows, once, and write the results."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base import files, records
from dlrm_pipeline.checks.distances import PROFILE_FILE, Profile, save_profile
from dlrm_pipeline.checks.leaks import find_suspicious_metrics
from dlrm_pipeline.checks.profile import build_profile
from dlrm_pipeline.errors import warn
from dlrm_pipeline.evaluation.background import save_background
from dlrm_pipeline.metrics.collector import NewIdAccumulator, Results, Scored, ScoreFunction
from dlrm_pipeline.model.devices import describe_device
from dlrm_pipeline.options.config_file import config_text
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.reporting.importance import column_importance
from dlrm_pipeline.reporting.report import Report, render
from dlrm_pipeline.reporting.segments import inspect_held_out
from dlrm_pipeline.storage import run_records
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot, as_member, sampled_rows
from dlrm_pipeline.storage.run_records import CONFIG_FILE, RUN, HeldOut
from dlrm_pipeline.storage.writing import record_files
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.recipes import options_in_effect
from dlrm_pipeline.training.schedule import Schedule, TrainingState
from dlrm_pipeline.training.trainer import Trainer
from dlrm_pipeline.training.validation import ModelScorer

_BLOCK_ROWS = 1 << 16


class _Evaluation(NamedTuple):
    results: Results
    profile: Profile
    report: Report | None
    """Only the first rank has one."""


def finish_single(trainer: Trainer, loop: Loop) -> Results:
    assert loop.run is not None
    scored = {"val": loop.restore_best(), "test": loop.score_split("test")}
    evaluation = _evaluate(trainer, loop.step.scorer.score_arrays, scored, loop.step.recipe, loop.state)
    trainer.world.run_on_leader(partial(_commit, trainer, loop.run, evaluation))
    return evaluation.results


def finish_ensemble(trainer: Trainer, run: RunFolder, members: list[Snapshot], summary: dict[str, Any]) -> Results:
    """The run's options, history and speed become those of its first member."""
    data, world, recipe = trainer.data, trainer.world, members[0].recipe
    model = trainer.load(members)
    scorer = ModelScorer(model, trainer.backend.scoring_lookups(model))
    scored = {split: trainer.backend.held_out_rows(data).score(scorer, split) for split in ("val", "test")}
    state = checkpoints.read_state(Snapshot.last_checkpoint(members[0].folder))
    evaluation = _evaluate(trainer, scorer.score_arrays, scored, recipe, state, search=summary)

    def write_members() -> list[str]:
        run.remove_stale_snapshots()  # A killed attempt may have left members.
        names = [name for number, member in enumerate(members) for name in run.copy_member(member, number)]
        owners = {one: own for own in model.networks for one in trainer.plan.features.of(own.architecture.recipe)}
        is_refit = bool(run.record.search and run.record.search.refit)
        names += [name for feature, own in owners.items() for name in feature.save(own, run.path, is_refit)]
        return names

    listed = tuple(as_member(member, number) for number, member in enumerate(members))
    changes = {"members": listed, "recipe": recipe, "factored": members[0].factored, "best": None, "checkpoint": None}
    world.run_on_leader(lambda: _commit(trainer, run, evaluation, write_members(), **changes))
    return evaluation.results


def _evaluate(
    trainer: Trainer, score: ScoreFunction, scored: dict[str, Scored], recipe: Recipe, state: TrainingState, **more: Any
) -> _Evaluation:
    """`more` is added to the metrics of the training."""
    data, wants_report = trainer.data, not trainer.options.no_report
    importance = column_importance(score, data, "val") if wants_report and data.rows["val"] else {}
    metrics = {split: own.metrics for split, own in scored.items()}
    metrics["train"] = _training_metrics(trainer, recipe, state) | more
    split = next((split for split in ("test", "val") if data.rows[split]), None)
    results = Results(metrics, state.history, split, scored[split or "test"].sample)
    metrics |= _by_new_ids(data, results)
    profile = build_profile(data, score, results.scores)
    if trainer.world.is_leader and (leak := find_suspicious_metrics(metrics, trainer.plan.data.reference, importance)):
        warn(leak.message)
    if not wants_report or not trainer.world.is_leader:
        return _Evaluation(results, profile, None)
    name, inspection = trainer.plan.out.resolve().name, inspect_held_out(data, results, importance)
    page = render(name, recipe, trainer.plan.data.reference, results, importance, inspection)
    return _Evaluation(results, profile, Report(page, importance))


def _by_new_ids(data: Data, results: Results) -> dict[str, Any]:
    accumulator, split = NewIdAccumulator(data.schema), results.split or "test"
    rows = sampled_rows(data.rows[split])
    for start in range(0, results.scores.rows, _BLOCK_ROWS):
        chosen = np.arange(start, min(start + _BLOCK_ROWS, results.scores.rows))
        accumulator.add(results.scores.take(chosen), data.splits[split].take(rows[chosen]))
    return accumulator.result()


def _commit(
    trainer: Trainer, run: RunFolder, evaluation: _Evaluation, written: Sequence[str] = (), **changes: Any
) -> None:
    """`written` names further files of the run, which are already in its folder."""
    results, profile, report = evaluation
    files.write_json(run.path / run_records.METRICS_FILE, results.metrics)
    files.write_json(run.path / run_records.HISTORY_FILE, records.to_json(results.history))
    names = [run_records.METRICS_FILE, run_records.HISTORY_FILE, run_records.BACKGROUND_FILE, PROFILE_FILE, *written]
    if results.split:
        with files.replacing(run.path / run_records.SCORES_FILE) as path, path.open("wb") as file:
            np.save(file, results.scores.table)
        names.append(run_records.SCORES_FILE)
    names += [CONFIG_FILE, *(report.save(run.path) if report else ())]
    recipe = changes.get("recipe", run.record.recipe)
    (run.path / CONFIG_FILE).write_text(config_text(options_in_effect(recipe)), encoding="utf-8")
    save_profile(profile, run.path)
    save_background(trainer.data, run.path)
    ours = filter(RUN.file_names.fullmatch, files.files_below(run.path))
    names += [name for name in ours if name.startswith(run_records.TENSORBOARD_FOLDER)]
    held_out = describe_held_out(trainer.data, results.split) if results.split else None
    run.commit(record_files(run.path, names), held_out=held_out, finished=True, **changes)


def _training_metrics(trainer: Trainer, recipe: Recipe, state: TrainingState) -> dict[str, Any]:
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


def describe_held_out(data: Data, split: str) -> HeldOut:
    columns = data.record.columns.items()
    return HeldOut(split, {f"{column.kind} {name}": column.checksums[split] for name, column in columns})
