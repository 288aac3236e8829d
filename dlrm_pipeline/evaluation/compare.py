"""`compare`: models side by side, with paired intervals, and a verdict by a rule that chance seldom meets."""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.console import DisplayTable
from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.evaluation.candidates import Candidate, Candidates, TaskResult, on_held_out_rows, on_new_rows
from dlrm_pipeline.evaluation.gates import GateResult
from dlrm_pipeline.metrics.definitions import format_metric, metric_names
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.options.declaration import flag, options_of, with_options
from dlrm_pipeline.options.scoring import CompareOptions, ScoreOptions
from dlrm_pipeline.storage.run_folder import RunFolder

WORSE, BETTER, NO_WORSE, TOO_FEW_ROWS = "worse", "better", "no worse", "too few rows to tell"
_HIGHER_IS_BETTER = {"auc": True, "pr_auc": True, "r2": True}
_HIGHER_IS_BETTER |= dict.fromkeys(("logloss", "normalized_entropy", "rmse", "mae"), False)
_ROUNDING = 1e-6
_MARGINS_TO_DECIDE = 3 / 1.96
"""Three standard errors, as a multiple of a 95% interval's half width."""
_MIN_ROWS, _MIN_ROWS_PER_CLASS = 30, 10
_RISE_TO_RULE_OUT = 0.02


class Change(NamedTuple):
    """A paired difference in one metric."""

    metric: str
    before: float
    difference: float
    margin: float

    @property
    def harm(self) -> float:
        """The difference, with the sign that makes it positive if it is for the worse."""
        return -self.difference if _HIGHER_IS_BETTER[self.metric] else self.difference

    @property
    def verdict(self) -> str:
        """By the 95% interval alone."""
        if abs(self.difference) <= max(self.margin, _ROUNDING):
            return "within noise"
        if self.metric not in _HIGHER_IS_BETTER:
            return "higher" if self.difference > 0 else "lower"
        return WORSE if self.harm > 0 else BETTER

    def is_decisive(self, tolerance: float) -> bool:
        return abs(self.difference) > max(_MARGINS_TO_DECIDE * self.margin, tolerance * self.before, _ROUNDING)


def changes(before: TaskResult, after: TaskResult) -> dict[str, Change]:
    """For each metric that is defined."""
    return {
        name: Change(name, before.metrics[name], after.metrics[name] - before.metrics[name], margin)
        for name, margin in margins(after.sample, after.metrics["rows"], before.sample, after.counts_clicks).items()
    }


def judge(before: TaskResult, found: dict[str, Change], tolerance: float) -> tuple[str, str]:
    """The verdict on the later model, and its reason."""
    labels, names = before.sample.labels[before.sample.weights > 0], metric_names(before.metrics)
    if len(labels) < _MIN_ROWS:
        return TOO_FEW_ROWS, f"it takes {_MIN_ROWS} rows with a value, and there are {len(labels)}"
    if (
        not before.task.is_regression
        and (rarer := min(np.count_nonzero(labels), (labels == 0).sum())) < _MIN_ROWS_PER_CLASS
    ):
        return TOO_FEW_ROWS, f"it takes {_MIN_ROWS_PER_CLASS} rows of each class, and one has {rarer}"
    loss, *ranking = (found[name] for name in (("rmse",) if before.task.is_regression else ("logloss", "auc")))

    def described(chosen: list[Change]) -> str:
        return ", ".join(f"{names[one.metric]} {one.difference:+.4f} ± {one.margin:.4f}" for one in chosen)

    decisive = [one for one in (loss, *ranking) if one.is_decisive(tolerance)]
    if harmed := [one for one in decisive if one.harm > 0]:
        return WORSE, described(harmed)
    if decisive:
        return BETTER, described(decisive)
    if (rise := loss.harm + loss.margin) > max(_RISE_TO_RULE_OUT, tolerance) * loss.before + _ROUNDING:
        return TOO_FEW_ROWS, f"its {names[loss.metric]} could be {rise / (loss.before or 1):.1%} higher"
    return NO_WORSE, described([loss, *ranking])


Json = dict[str, Any]


class Comparison(GateResult):
    """`.metrics`, `.differences` and `.options` are DataFrames. `.verdicts` has a dict for each outcome judged."""

    def __init__(self, candidates: Candidates, options: CompareOptions) -> None:
        models = first, *_ = [*candidates.runs, *candidates.baselines]
        differences, self.verdicts = _differences(models), _verdicts(candidates, options)
        self.worse = any(entry["verdict"] == WORSE for entry in self.verdicts)
        unjudged = _why_unjudged(candidates, self.verdicts)
        settings = _differing_options(candidates.runs)
        tables = {
            f"metrics of {task}" if number else "metrics": _metrics_table(task, models)
            for number, task in enumerate(first.tasks)
        }
        tables |= {"differences": _differences_table(first, differences), "options": _options_table(settings)}
        notes = _notes(candidates)
        content = {
            "worse": self.worse,
            "judged": not unjudged,
            "rows": first.first.metrics["rows"],
            "verdicts": self.verdicts,
            "metrics": {model.name: {task: own.metrics for task, own in model.tasks.items()} for model in models},
            "differences": differences,
            "options": settings,
            "notes": notes,
        }
        lines = [
            "{model} against {against}, on {outcome}: {verdict} ({reason}).".format(**one) for one in self.verdicts
        ]
        lines += [f"NOT JUDGED: {unjudged}."] if unjudged and options.fail_if_worse else []
        super().__init__(tables, notes + lines, content, not (options.fail_if_worse and (self.worse or unjudged)))
        self._histories = {run.name: run.folder.history for run in candidates.runs if run.folder}
        self._outcomes = next((run.folder.encoder.schema.outcomes for run in candidates.runs if run.folder), ())

    def plot(self) -> Any:
        """A matplotlib figure with the runs' validation curves. An ensemble's is that of its best member."""
        from dlrm_pipeline.reporting.plots import Charts  # matplotlib takes half a second to import.

        if not self._histories:
            raise PipelineError("An export keeps no learning curves. Compare the runs that they came from.")
        (charts := Charts(1)).add_validation_curves(self._histories, self._outcomes)
        return charts

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), "plot"]


@with_options(CompareOptions)
def compare(*runs: Any, on: Any = None, **keywords: Any) -> Comparison:
    """Compare runs with the first of them, with a paired interval on each difference.

    Args:
        runs: Runs or their folders. With `on`, exports are taken too.
        on: Labelled raw rows that none was trained on. By default the runs' own held-out rows are used.

    The option `scores` may also be a dict from names to files, DataFrames or arrays.

    Returns:
        A result that displays itself, with the DataFrames `.metrics`, `.differences` and `.options`, and `.plot()`.

    Example:
        >>> differences = dp.compare("runs/first", baseline=True).differences
    """
    scores = dict(keywords.pop("scores")) if isinstance(keywords.get("scores"), Mapping) else None
    options = CompareOptions.parse(keywords)
    scores = _named_files(options.scores) if scores is None else scores
    given: Any = runs[0] if len(runs) == 1 and isinstance(runs[0], list | tuple) else runs
    if not given or len(given) + len(scores) + options.baseline < 2:
        raise PipelineError("Give two or more runs to compare, or one and --baseline or --scores.")
    if on is not None:
        candidates = on_new_rows(given, on, scores, options)
    elif unused := options.changed_flags(*options_of(ScoreOptions).keys() - {"quiet"}):
        raise PipelineError(f"{listing(sorted(unused))} is for the rows of --on, and none are given. Leave it out.")
    else:
        candidates = on_held_out_rows(given, scores, options)
    names = [model.name for model in (*candidates.runs, *candidates.baselines)]
    if repeated := [name for name in scores if names.count(name) > 1]:
        raise PipelineError(f"--scores {repeated[0]} has the name of a run. Give it another.")
    return Comparison(candidates, options)


def _named_files(given: tuple[str, ...]) -> dict[str, str]:
    files: dict[str, str] = {}
    for entry in given:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise PipelineError(f"--scores takes NAME=FILE, as in catboost=scores.csv, and not {entry!r}.")
        if name in files:
            raise PipelineError(f"--scores has the name {name} twice. Give each file its own.")
        files[name] = path
    return files


def _differences(models: list[Candidate]) -> list[Json]:
    first, *others = models
    return [
        {
            "model": model.name,
            "against": first.name,
            "outcome": task,
            "metric": change.metric,
            "difference": change.difference,
            "low": change.difference - change.margin,
            "high": change.difference + change.margin,
            "verdict": change.verdict,
        }
        for model in others
        for task, pair in first.pairs_with(model).items()
        for change in changes(*pair).values()
    ]


def _verdicts(candidates: Candidates, options: CompareOptions) -> list[Json]:
    """Each later run is judged against the first. A run that is alone is judged against each baseline.

    A gate also fails a run that is worse than any other before it, or than a constant.
    """
    first, *later = runs = candidates.runs
    pairs = [(first, run) for run in later] or [(baseline, first) for baseline in candidates.baselines]
    entries = [entry for pair in pairs for entry in _judged(*pair, options.tolerance)]
    if options.fail_if_worse:
        pairs = [*combinations(later, 2), *((run.as_constant(), run) for run in later or runs)]
        entries += [entry for pair in pairs for entry in _judged(*pair, options.tolerance) if entry["verdict"] == WORSE]
    return entries


def _judged(before: Candidate, after: Candidate, tolerance: float) -> Iterator[Json]:
    for task, pair in before.pairs_with(after).items():
        if not pair[0].task.is_conditional:
            verdict, reason = judge(pair[0], changes(*pair), tolerance)
            yield {"model": after.name, "against": before.name, "outcome": task, "verdict": verdict, "reason": reason}


def _why_unjudged(candidates: Candidates, verdicts: list[Json]) -> str:
    """A further outcome of which no value is known yet need not be judged."""
    if candidates.doubts:
        return "the runs do not meet these rows on equal terms"
    absent = {name for name, own in candidates.runs[0].tasks.items() if own.task.index and not own.sample.weights.any()}
    if undecided := [
        one["outcome"] for one in verdicts if one["verdict"] == TOO_FEW_ROWS and one["outcome"] not in absent
    ]:
        return (
            f"the rows are too few to tell on {listing(dict.fromkeys(undecided))}. Give more, whose labels have arrived"
        )
    return "" if verdicts else "the models share no outcome on these rows"


def _notes(candidates: Candidates) -> list[str]:
    first, *others = *candidates.runs, *candidates.baselines
    rows = first.first.metrics["rows"]
    notes = [f"On {rows:,} {candidates.source}. Intervals are paired and 95%; they do not cover seeds."]
    notes += [f"{doubt}." for doubt in candidates.doubts]
    reasons = (own.metrics["undefined"] for own in first.tasks.values() if "undefined" in own.metrics)
    notes += [f"Undefined: {reason}." for reason in dict.fromkeys(reasons)]
    for model in others:
        pairs = first.pairs_with(model)
        paired = {own.task.name for pair in pairs.values() for own in pair}
        if left := [task for task in first.tasks | model.tasks if task not in paired]:
            notes.append(f"{first.name} and {model.name} are not compared on {listing(left)}: they do not share it.")
    for model in candidates.baselines:
        own = model.first
        if (
            own.metrics.get("auc")
            and own.metrics["auc"] - margins(own.sample, rows, None, own.counts_clicks)["auc"] <= 0.5
        ):
            notes.append(f"{model.name} ranks no better than chance. Check that its scores are in the rows' order.")
    return notes


def _metrics_table(task: str, models: list[Candidate]) -> DisplayTable:
    first, *others = models
    names = metric_names(first.tasks[task].metrics)
    found = {first.name: first.tasks[task]}
    found |= {model.name: pairs[task][1] for model in others if task in (pairs := first.pairs_with(model))}
    rows = [[name, *(own.metrics[key] for key in names)] for name, own in found.items()]
    title = "run" if len(first.tasks) == 1 else f"run, on {task}"
    return DisplayTable({title: str} | dict.fromkeys(names.values(), format_metric), rows, absent="undefined")


def _differences_table(first: Candidate, differences: list[Json]) -> DisplayTable:
    headings = {key: name for own in first.tasks.values() for key, name in metric_names(own.metrics).items()}
    texts = ("outcome", "metric") if len(first.tasks) > 1 else ("metric",)
    formats: Json = dict.fromkeys(texts, str) | dict.fromkeys(("difference", "low", "high"), "{:+.4f}".format)
    formats["verdict"] = str
    shown = [entry | {"metric": headings[entry["metric"]]} for entry in differences]
    rows = [[entry[key] for key in ("model", *formats)] for entry in shown]
    return DisplayTable({f"against {first.name}": str} | formats, rows, text_columns=1 + len(texts))


def _differing_options(runs: list[Candidate]) -> dict[str, Json]:
    """For each run, its values of the options that differ. An export does not know its options."""
    settings = {run.name: _settings(run.folder) for run in runs if run.folder}
    names = dict.fromkeys(name for own in settings.values() for name in own)
    differing = [name for name in names if len({json.dumps(own.get(name)) for own in settings.values()}) > 1]
    return {run: {name: own.get(name) for name in differing} for run, own in settings.items()}


def _settings(folder: RunFolder) -> Json:
    record = folder.record
    settings = {flag(name): value for name, value in to_json(record.recipe).items()}
    settings |= {
        f"preprocess {flag(name)}": value for name, value in (record.data.options if record.data else {}).items()
    }
    return settings | {"calibrated on rows": record.calibration and record.calibration.rows}


def _options_table(settings: dict[str, Json]) -> DisplayTable:
    rows = [[name, *(own[name] for own in settings.values())] for name in next(iter(settings.values()), {})]
    return DisplayTable({"options that differ": str} | dict.fromkeys(settings, str), rows)
