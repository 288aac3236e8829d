"""The models of a comparison, each measured on the same rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.census import RowCensus
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.evaluation.gates import census_for, on_equal_terms
from dlrm_pipeline.evaluation.score_reader import ScoreReader
from dlrm_pipeline.metrics.collector import ScoreCollector, Scored, ScoreFunction, score_split
from dlrm_pipeline.metrics.definitions import Predictions, measure
from dlrm_pipeline.metrics.scores import Scores, Task, as_arrays, measure_scores
from dlrm_pipeline.options.scoring import CompareOptions
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.export_folder import EXPORT
from dlrm_pipeline.storage.run_folder import RunFolder


@dataclass(frozen=True)
class TaskResult:
    """One model on one task."""

    task: Task
    metrics: dict[str, Any]
    sample: Predictions
    """Up to a million of the rows, and the same for each model."""
    counts_clicks: bool = False

    def has_rows_of(self, other: "TaskResult") -> bool:
        same_kind = (self.metrics["rows"], self.task.is_regression) == (other.metrics["rows"], other.task.is_regression)
        return same_kind and all(map(np.array_equal, self.sample[1:], other.sample[1:]))


@dataclass(frozen=True)
class Candidate:
    name: str
    tasks: dict[str, TaskResult]
    folder: RunFolder | None = None

    @classmethod
    def of(
        cls,
        name: str,
        schema: Schema,
        scored: Scored,
        folder: RunFolder | None = None,
        covered: Collection[int] | None = None,
    ) -> "Candidate":
        """`covered` holds the outcomes that it predicts, if those are not all."""
        metrics, scores = scored.metrics, scored.sample
        tasks = [task for task in scores.tasks if covered is None or _needs(task) <= set(covered)]
        return cls(
            name,
            {
                one.name: TaskResult(one, one.within(metrics), scores.predictions(one), schema.counts_clicks)
                for one in tasks
            },
            folder,
        )

    @property
    def first(self) -> TaskResult:
        return next(iter(self.tasks.values()))

    def as_constant(self) -> "Candidate":
        """A model that predicts, for every row, the mean of these rows."""
        tasks = {}
        for name, own in self.tasks.items():
            mean = own.metrics["mean" if own.task.is_regression else "click_rate"] or 0
            sample = own.sample._replace(probabilities=np.full_like(own.sample.probabilities, mean))
            tasks[name] = replace(own, sample=sample, metrics=measure(sample) | {"rows": own.metrics["rows"]})
        return Candidate("a constant", tasks)

    def pairs_with(self, other: "Candidate") -> dict[str, tuple[TaskResult, TaskResult]]:
        """The tasks that both were measured on with the same labels and weights. The first may differ in its name."""
        theirs = {self.first.task.name: other.first} if self.first.task.index == other.first.task.index == 0 else {}
        theirs |= other.tasks
        pairs = {name: (own, theirs[name]) for name, own in self.tasks.items() if name in theirs}
        return {name: pair for name, pair in pairs.items() if pair[0].has_rows_of(pair[1])}


def _needs(task: Task) -> set[int | None]:
    return {task.index, task.condition} if task.is_conditional else {task.index}


@dataclass(frozen=True)
class Candidates:
    runs: list[Candidate]
    baselines: list[Candidate]
    source: str
    """What the rows are, as in "test rows"."""
    doubts: tuple[str, ...] = ()
    """Each is a reason why these rows cannot judge the runs."""


def on_new_rows(runs: Sequence[Any], inputs: Any, scores: dict[str, Any], options: CompareOptions) -> Candidates:
    """Each model reads the raw rows with its own encoder. The baselines are measured along with the first."""
    scorers = [load_scorer(run, gpu=options.gpu and not _is_export(run)) for run in runs]
    names, schema = _names([getattr(scorer, "path", None) for scorer in scorers]), scorers[0].encoder.schema
    baselines = _baselines(schema, scores, scorers[0].training_data() if options.baseline else None)
    censuses, served = list(map(census_for, scorers)), on_equal_terms(scorers, inputs, options)
    scorers = [scorer for scorer, _ in served]
    first, *measured = _score(scorers[0], censuses[0], inputs, options, list(baselines.values()))
    others = [
        _finished(*pair, schema, found, "rows of --on") for pair, found in zip(baselines.items(), measured, strict=True)
    ]
    results = [first, *(_score(*pair, inputs, options, [])[0] for pair in zip(scorers[1:], censuses[1:], strict=True))]
    candidates = [
        Candidate.of(name, scorer.encoder.schema, result, _folder_of(scorer))
        for name, result, scorer in zip(names, results, scorers, strict=True)
    ]
    for other in candidates[1:]:
        if not candidates[0].pairs_with(other):
            raise PipelineError(
                f"{names[0]} and {other.name} read other labels or weights from these rows, so they cannot be "
                "compared. Train both with the same --label, --positive and --weight, or evaluate each."
            )
    doubts = [
        f"{name} was trained on about {census.learned_share:.0%} of these rows, so its metrics are too good"
        for name, census in zip(names, censuses, strict=True)
        if census.has_many_learned
    ]
    doubts += [
        f"The counters of {name} lack events that another model's hold, so its metrics are too poor. Refresh it first"
        for name, (_, is_behind) in zip(names, served, strict=True)
        if is_behind
    ]
    return Candidates(candidates, others, "rows", tuple(doubts))


def _score(
    scorer: Scorer, census: RowCensus, inputs: Any, options: CompareOptions, baselines: list[ScoreFunction]
) -> list[Scored]:
    outcomes = scorer.encoder.schema.outcomes
    own, *others = collectors = [ScoreCollector(outcomes) for _ in range(1 + len(baselines))]
    with Console(options.is_silent).progress("compare", None, "rows") as progress:
        for block, predictions in scorer.score_blocks(inputs, options, labelled=True):
            census.add(block.parsed)
            own.add(Scores.of(outcomes, predictions, block.arrays))
            for collector, baseline in zip(others, baselines, strict=True):
                collector.add(Scores.of(outcomes, baseline(block.arrays), block.arrays))
            progress.advance(len(predictions))
    if not own.rows:
        raise PipelineError("--on holds no rows. Give labelled rows that no model was trained on.")
    return [collector.result() for collector in collectors]


def on_held_out_rows(runs: Sequence[Any], scores: dict[str, Any], options: CompareOptions) -> Candidates:
    """The runs' saved scores are used, so no model is loaded."""
    folders = [_run_folder(run) for run in runs]
    saved = [Scores(folder.encoder.schema.outcomes, folder.scores()) for folder in folders]
    candidates = [
        Candidate.of(name, folder.encoder.schema, Scored(folder.held_out_metrics(), own), folder)
        for name, folder, own in zip(_names([folder.path for folder in folders]), folders, saved, strict=True)
    ]
    for folder, candidate in zip(folders[1:], candidates[1:], strict=True):
        _require_same_rows(folders[0], candidates[0], folder, candidate)
    first, others = folders[0], []
    schema, split = first.encoder.schema, first.held_out().split
    for name, baseline in _baselines(schema, scores, first.training_data() if options.baseline else None).items():
        if isinstance(baseline, ScoreReader) and saved[0].rows == first.held_out_metrics()["rows"]:
            rows = as_arrays(saved[0])  # The dataset need not be there any more.
            own = Scores.of(schema.outcomes, baseline(rows), rows)
            result = Scored(measure_scores(own), own)
        else:
            result = score_split(baseline, first.training_data(), split)
        others.append(
            _finished(name, baseline, schema, result, f"{split} rows of {first.path} (--on names other rows)")
        )
    return Candidates(candidates, others, f"{split} rows")


def _baselines(schema: Schema, scores: dict[str, Any], data: Data | None) -> dict[str, ScoreFunction]:
    baselines: dict[str, ScoreFunction] = {name: ScoreReader(name, given, schema) for name, given in scores.items()}
    if data is not None:
        from dlrm_pipeline.evaluation.baseline import LinearBaseline

        baselines["linear baseline" if schema.outcomes[0].is_regression else "logistic baseline"] = LinearBaseline(data)
    return baselines


def _finished(name: str, baseline: ScoreFunction, schema: Schema, scored: Scored, rows_name: str) -> Candidate:
    if not isinstance(baseline, ScoreReader):
        return Candidate.of(name, schema, scored)
    baseline.finish(rows_name)
    candidate = Candidate.of(name, schema, scored, covered=baseline.covered)
    for task, measured in candidate.tasks.items():
        if len(measured.sample.labels) and np.array_equal(*measured.sample[:2]):
            raise PipelineError(f"--scores {name} holds the observed values of {task}. Give the model's predictions.")
    return candidate


def _names(paths: list[Any]) -> list[str]:
    names = [path.name if path else "model" for path in paths]
    if len(set(names)) == len(names):
        return names
    return [f"{number}: {path or 'model'}" for number, path in enumerate(paths, 1)]


def _folder_of(run: Any) -> RunFolder | None:
    return folder if isinstance(run, Scorer) and isinstance(folder := getattr(run, "folder", None), RunFolder) else None


def _is_export(run: Any) -> bool:
    return not hasattr(run, "forward") and EXPORT.holds(as_path(getattr(run, "path", run), "A run"))


def _run_folder(run: Any) -> RunFolder:
    if folder := _folder_of(run):
        return folder
    if _is_export(run):
        raise PipelineError(f"{getattr(run, 'path', run)} is an export, which keeps no scores. Name rows with --on.")
    found: RunFolder = load_scorer(as_path(getattr(run, "path", run), "A run")).folder
    return found


def _require_same_rows(first: RunFolder, first_results: Candidate, other: RunFolder, results: Candidate) -> None:
    ours, theirs = (folder.held_out().checksums for folder in (first, other))
    if not first_results.pairs_with(results) or any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
        raise PipelineError(
            f"{first.path} and {other.path} were scored on different rows, so they cannot be compared on those. Name "
            "labelled rows that neither was trained on with --on."
        )
