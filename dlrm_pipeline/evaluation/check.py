"""`check`: new rows against the profile that was saved at training."""

from collections.abc import Sequence
from typing import Any

from dlrm_pipeline.base.console import DisplayTable, percent
from dlrm_pipeline.checks.column_tests import SampledColumn, sampled_columns
from dlrm_pipeline.checks.distances import ColumnProfile, Difference, OutcomeProfile, Profile, format_number, median
from dlrm_pipeline.checks.log_tests import clock_differences, find_doubled_rows
from dlrm_pipeline.checks.outcome_tests import SampledOutcome
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import AbsentColumns, BadValue, Finding, PipelineError, listing, suggestion
from dlrm_pipeline.evaluation.gates import GateResult, NewRows
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import CheckOptions
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.onnx_scorer import Export
from dlrm_pipeline.scoring.scorer import Scorer, find_profile

_FEW_ROWS = 200
Json = dict[str, Any]


class Check(GateResult):
    """`.columns` and `.outcomes` are DataFrames. `.problems` has a dict for each finding that fails the rows."""

    def __init__(
        self,
        rows: int | None,
        failures: Sequence[Finding],
        differences: Sequence[Finding] = (),
        columns: Json | None = None,
        outcomes: Json | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        problems, drifts = _as_entries(failures), _as_entries(differences)
        self.problems, self.healthy = problems, not problems
        self.broken = list(dict.fromkeys(problem["column"] for problem in problems if problem["column"]))
        columns, outcomes = columns or {}, outcomes or {}
        # Where only outcomes fail, the inputs that drifted are the place to look.
        drifted = [name for name, entry in columns.items() if entry["status"] == "drifted"]
        self.suspects = drifted if self.broken and not columns.keys() & self.broken else []
        content: Json = {"healthy": self.healthy, "rows": rows, "broken": self.broken, "suspects": self.suspects}
        content |= {"problems": problems, "drifts": drifts, "columns": columns, "outcomes": outcomes, "notes": notes}
        lines = [*notes, *(f"Drift: {one['message']}" for one in drifts)]
        lines += [f"Problem: {one['message']}" for one in problems]
        verdict = f"Healthy: {rows:,} rows." if self.healthy else f"NOT HEALTHY: {listing(self.broken) or 'the input'}."
        verdict += f" The cause may be in {listing(self.suspects)}." if self.suspects else ""
        tables = {"columns": _columns_table(columns), "outcomes": _outcomes_table(outcomes)}
        super().__init__(tables, [*lines, verdict], content, self.healthy)


def _as_entries(findings: Sequence[Finding]) -> list[Json]:
    """An entry for each column of each finding. One that concerns the whole input has the column None."""
    return [
        {"column": name, "kind": one.kind, "message": one.message}
        for one in findings
        for name in one.columns or (None,)
    ]


@with_options(CheckOptions)
def check(run: Any, inputs: Any, **keywords: Any) -> Check:
    """Compare new rows with those that a model was trained on.

    Args:
        run: A run, an export, or the folder of either.
        inputs: Raw rows, with or without labels.

    Returns:
        A result that displays itself, with `.healthy`, the names of the `.broken` columns, and `.to_json()`.

    Example:
        >>> broken_columns = dp.check("runs/first", "today.csv").broken
    """
    options = CheckOptions.parse(keywords)
    scorer = load_scorer(run, gpu=options.gpu)
    schema, profile = scorer.encoder.schema, _profile(scorer)
    known = [*profile.columns, *profile.outcomes]
    if unknown := [name for name in options.ignore if name not in known]:
        raise PipelineError(f"--ignore names {unknown[0]!r}, which is not checked. {suggestion(unknown[0], known)}")
    try:
        rows = _read(scorer, inputs, options)
    except AbsentColumns as error:
        if {column.name for column in schema.inputs} - scorer.encoder.optional_columns <= set(error.columns):
            raise  # These are no rows of this model at all.
        return _unreadable("absent", error.columns, error)
    except BadValue as error:
        return _unreadable("unreadable", (error.column,) if error.column else (), error)
    if not rows.count:
        return Check(0, [Finding("empty", (), "The input has no rows.")])
    return _judge(scorer, profile, rows, options.ignore)


def _profile(scorer: Scorer) -> Profile:
    if profile := find_profile(scorer):
        return profile
    if isinstance(scorer, Export):
        raise PipelineError(
            f"{scorer.path} holds no profile of its training rows. Check the run that it came from, or export that "
            "again while its dataset is in place."
        )
    raise PipelineError(
        f"{getattr(scorer, 'path', 'This model')} holds no profile of its training rows, and its dataset is not there "
        "to make one from. Put the dataset back, or run calibrate on labelled rows that you know to be healthy: the "
        "new run has a profile of those."
    )


def _read(scorer: Scorer, inputs: Any, options: CheckOptions) -> NewRows:
    """With labels if the inputs have them."""
    try:
        return NewRows(scorer, inputs, options, labelled=True)
    except AbsentColumns:
        return NewRows(scorer, inputs, options, labelled=False)


def _unreadable(kind: str, columns: tuple[str, ...], error: PipelineError) -> Check:
    return Check(
        None, [Finding(kind, columns, str(error))], notes=["These rows cannot be scored, so nothing else was checked."]
    )


def _judge(scorer: Scorer, profile: Profile, rows: NewRows, ignored: Sequence[str]) -> Check:
    found: list[Difference] = []
    columns, outcomes, log = {}, {}, scorer.encoder.record.log
    for column in sampled_columns(scorer.encoder, rows.sample, scorer.encoder.side_tables):
        expected = profile.columns[column.name]
        own = column.differences(expected, profile.rows)
        if log and log.period and column.name == log.time:
            times = rows.sample["seconds"], column.cells[:, 0]
            own += clock_differences(column.name, log.period, *times, expected.histogram, rows.count)
        found += own
        columns[column.name] = _status(own, column.name in ignored) | _column_figures(column, expected)
    # The profile's scores are those of the logged slots, and rows with no position are all scored at the top one.
    lacks_position = any(scorer.encoder.schema.role_of(name) == "position" for name in rows.value_counts.emptied())
    for outcome in rows.outcomes():
        name = outcome.outcome.name
        own = [one for one in outcome.differences(profile.outcomes[name]) if one.kind != "scores" or not lacks_position]
        found += own
        outcomes[name] = _status(own, name in ignored) | _outcome_figures(outcome, profile.outcomes[name])
    problems = [one for one in found if one.is_broken and one.column not in ignored]
    broken = {one.column for one in problems}
    drifts = [one for one in found if one.has_drifted and one.column not in broken]
    notes = _notes(scorer.encoder.schema, rows, outcomes)
    failures = [one.finding for one in problems] + (find_doubled_rows(log, rows.census.copies) if log else [])
    return Check(rows.count, failures, [one.finding for one in drifts], columns, outcomes, notes)


def _status(differences: list[Difference], is_ignored: bool) -> Json:
    status = "drifted" if any(one.has_drifted for one in differences) else "ok"
    if any(one.is_broken for one in differences):
        status = "ignored" if is_ignored else "broken"
    tests = {
        one.kind: {"distance": one.distance.size, "noise": one.distance.noise, "limit": one.limit}
        for one in differences
    }
    return {"status": status, "tests": tests}


def _column_figures(column: SampledColumn, expected: ColumnProfile) -> Json:
    return {
        "missing": column.missing,
        "expected_missing": expected.missing,
        "unseen": column.unseen,
        "expected_unseen": expected.unseen,
        "median": column.nonzero and median(column.nonzero),
        "expected_median": expected.nonzero and median(expected.nonzero),
    }


def _outcome_figures(outcome: SampledOutcome, expected: OutcomeProfile) -> Json:
    rows = outcome.labelled
    return {
        "mean_score": outcome.mean_score,
        "expected_mean_score": expected.mean_score,
        "predicted": rows and rows.predicted,
        "observed": rows and rows.observed,
        "auc": rows and rows.metrics.get("auc"),
        "expected_auc": expected.auc,
        "metrics": rows and rows.metrics,
    }


def _notes(schema: Schema, rows: NewRows, outcomes: Json) -> list[str]:
    notes = []
    if unlabelled := [name for name, figures in outcomes.items() if figures["metrics"] is None]:
        needed = " and ".join([listing(unlabelled), *([schema.weight.name] if schema.weight else [])])
        notes.append(f"Calibration is not checked: that needs values in {needed}.")
    if rows.count < _FEW_ROWS:
        notes.append(f"In only {rows.count:,} rows, few faults but gross ones can be told from chance.")
    return notes


def _columns_table(columns: Json) -> DisplayTable:
    formats = {"missing": percent, "unseen": percent, "median": format_number}
    formats = {heading: write for key, write in formats.items() for heading in (key, f"expected {key}")}
    return _table("column", formats, columns)


def _outcomes_table(outcomes: Json) -> DisplayTable:
    headings = "mean score", "expected mean score", "predicted", "observed", "AUC", "expected AUC"
    return _table("outcome", dict.fromkeys(headings, format_number), outcomes)


def _table(title: str, formats: Json, entries: Json) -> DisplayTable:
    keys = [heading.lower().replace(" ", "_") for heading in formats]
    rows = [[name, entry["status"], *(entry[key] for key in keys)] for name, entry in entries.items()]
    return DisplayTable({title: str, "status": str} | formats, rows, text_columns=2)
