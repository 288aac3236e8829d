"""The end of a job that predicts outcomes: after any search, score the held-out rows once, and write the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.base import files
from dlrm_pipeline.checks.distances import PROFILE_FILE, Profile, save_profile
from dlrm_pipeline.checks.leaks import find_suspicious_metrics
from dlrm_pipeline.checks.profile import build_profile
from dlrm_pipeline.checks.verdict import compare_with_constant, heading_of
from dlrm_pipeline.errors import warn
from dlrm_pipeline.evaluation.background import save_background
from dlrm_pipeline.metrics.collector import NewIdAccumulator, Results, Scored, ScoreFunction, describe_parts
from dlrm_pipeline.metrics.definitions import describe_metrics
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.reporting.importance import column_importance
from dlrm_pipeline.reporting.report import Report, render
from dlrm_pipeline.reporting.segments import inspect_held_out
from dlrm_pipeline.storage import run_records
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot, as_member, sampled_rows
from dlrm_pipeline.storage.run_records import HeldOut
from dlrm_pipeline.training import checkpoints
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.results import Conclusion, commit_results, training_metrics
from dlrm_pipeline.training.schedule import TrainingState
from dlrm_pipeline.training.trainer import Trainer
from dlrm_pipeline.training.validation import ModelScorer

_BLOCK_ROWS = 1 << 16


class _Evaluation(NamedTuple):
    results: Results
    profile: Profile
    report: Report | None
    """Only the first rank has one."""


def train_and_finish(trainer: Trainer, train_first: Callable[[], Loop]) -> Conclusion:
    plan, loop = trainer.plan, train_first()
    if not (plan.record.search and (run := loop.run)) or loop.state.is_stopped:
        return _conclusion(trainer, _finish_single(trainer, loop))
    search = registry.find(registry.SEARCH)(trainer, run, plan.record.search, trainer.console)
    first = search.first_trial(loop)
    del loop  # Its tables may take most of the memory.
    result = search.complete(first)
    return _conclusion(trainer, _finish_ensemble(trainer, run, result.members, result.summary))


def _conclusion(trainer: Trainer, results: Results) -> Conclusion:
    metrics, out = results.metrics, trainer.plan.out
    lines = [
        f"{name}, {metrics[split]['rows']:,} rows: {describe_metrics(metrics[split])}"
        for split, name in (("val", "Validation"), ("test", "Test"))
        if metrics[split]["rows"]
    ]
    lines += [f"  {line}" for line in describe_parts(metrics)]
    report = "." if trainer.options.no_report else f". Open {out / run_records.REPORT_FILE} to judge it."
    problems = [f"{heading_of(problem)}. {problem.message}" for problem in compare_with_constant(results)]
    return Conclusion(metrics["train"], [*lines, f"Wrote {out}{report}"], problems)


def _finish_single(trainer: Trainer, loop: Loop) -> Results:
    assert loop.run is not None
    scored = {"val": loop.restore_best(), "test": loop.score_split("test")}
    evaluation = _evaluate(trainer, loop.step.scorer.score_arrays, scored, loop.step.recipe, loop.state)
    trainer.world.run_on_leader(partial(_commit, trainer, loop.run, evaluation))
    return evaluation.results


def _finish_ensemble(trainer: Trainer, run: RunFolder, members: list[Snapshot], summary: dict[str, Any]) -> Results:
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
    metrics["train"] = training_metrics(trainer, recipe, state) | more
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
    names = [run_records.BACKGROUND_FILE, PROFILE_FILE, *written, *(report.save(run.path) if report else ())]
    if results.split:
        with files.replacing(run.path / run_records.SCORES_FILE) as path, path.open("wb") as file:
            np.save(file, results.scores.table)
        names.append(run_records.SCORES_FILE)
    save_profile(profile, run.path)
    save_background(trainer.data, run.path)
    held_out = describe_held_out(trainer.data, results.split) if results.split else None
    commit_results(run, results.metrics, results.history, names, held_out=held_out, **changes)


def describe_held_out(data: Data, split: str) -> HeldOut:
    columns = data.record.columns.items()
    return HeldOut(split, {f"{column.kind} {name}": column.checksums[split] for name, column in columns})
