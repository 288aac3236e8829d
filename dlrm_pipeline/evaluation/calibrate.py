"""`calibrate`: fit a line from each outcome's logits to corrected ones, and write the result as a new run."""

import dataclasses
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import torch

from dlrm_pipeline.base import files
from dlrm_pipeline.base.arrays import count_rows
from dlrm_pipeline.base.console import DisplayTable
from dlrm_pipeline.checks.distances import PROFILE_FILE, Profile, save_profile
from dlrm_pipeline.checks.outcome_tests import ObservedOutcome
from dlrm_pipeline.checks.profile import profile_columns, profile_scores
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.evaluation.gates import GateResult, NewRows
from dlrm_pipeline.metrics.collector import Results, score_split
from dlrm_pipeline.metrics.definitions import EPSILON, Predictions, format_metric, measure
from dlrm_pipeline.metrics.scores import OutcomeAccumulator, Scores, as_arrays
from dlrm_pipeline.model.outputs import Calibration
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import CalibrateOptions
from dlrm_pipeline.reporting.importance import column_importance
from dlrm_pipeline.reporting.report import Report, render
from dlrm_pipeline.reporting.segments import inspect_held_out
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.run import Run
from dlrm_pipeline.scoring.scorer import find_profile
from dlrm_pipeline.storage import run_records, writing
from dlrm_pipeline.storage.run_records import METRICS_FILE, REPORT_FILE, RUN, SCORES_FILE, CalibrationRecord

MIN_SLOPE = 0.05
"""A positive slope keeps the order of the rows."""
_MIN_ROWS, _MIN_ROWS_PER_CLASS = 30, 10
# Few rows can tell a shift but not a slope. A normal prior around 1, of this deviation, then holds the slope there.
_SLOPE_DEVIATION = 0.25


class Line(NamedTuple):
    slope: float = 1.0
    shift: float = 0.0

    def after(self, earlier: "Line") -> "Line":
        return Line(self.slope * earlier.slope, self.slope * earlier.shift + self.shift)


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(
        scipy.special.logit(probabilities.astype(np.float64).clip(np.finfo(np.float32).tiny, 1 - EPSILON))
    )


def why_not_fitted(rows: ObservedOutcome | None) -> str | None:
    values = np.empty(0) if rows is None else rows.sample.labels[rows.sample.weights > 0]
    if rows is None or (rows.sample.is_regression and len(values) < _MIN_ROWS):
        return f"it takes {_MIN_ROWS} rows with a value, and there are {len(values)}"
    counts = np.bincount(
        values > 0, rows.sample.weights[rows.sample.weights > 0] if rows.counts_impressions else None, 2
    )
    if not rows.sample.is_regression and counts.min() < _MIN_ROWS_PER_CLASS:
        return f"it takes {_MIN_ROWS_PER_CLASS} rows of each class, and one has {counts.min():.0f}"
    return None


def fit_line(outcome: Outcome, rows: ObservedOutcome, min_slope: float) -> Line:
    """The result predicts the rows' weighted mean exactly."""
    weights = rows.sample.weights.astype(np.float64)
    weights *= rows.trials / weights.sum()
    if outcome.is_regression:
        return _fit_target(rows.sample, weights, min_slope, scale_only=outcome.given is not None)
    return _fit_label(rows.sample, weights, min_slope)


def _fit_label(rows: Predictions, weights: np.ndarray, min_slope: float) -> Line:
    """Logistic regression on the logit (Platt scaling)."""
    logits, total = logits_of(rows.probabilities), weights.sum()
    centre = weights @ logits / total
    centred, scale = logits - centre, min(weights @ rows.labels, weights @ (1 - rows.labels))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, fitted = parameters[0], parameters[0] * centred + parameters[1]
        errors = weights * (scipy.special.expit(fitted) - rows.labels)
        loss = weights @ (np.logaddexp(0, fitted) - rows.labels * fitted) + ((slope - 1) / _SLOPE_DEVIATION) ** 2 / 2
        return loss / scale, np.array([errors @ centred + (slope - 1) / _SLOPE_DEVIATION**2, errors.sum()]) / scale

    bounds, tolerances = [(min_slope, None), (None, None)], {"ftol": 1e-14, "gtol": 1e-8}
    slope, shift = scipy.optimize.minimize(
        loss_and_gradient, [1, centre], jac=True, bounds=bounds, options=tolerances
    ).x
    return Line(float(slope), float(shift - slope * centre))


def _fit_target(rows: Predictions, weights: np.ndarray, min_slope: float, scale_only: bool) -> Line:
    """Least squares. A target that follows a label, or that a shift could make negative, is only scaled."""
    predicted, observed = rows.probabilities.astype(np.float64), rows.labels.astype(np.float64)
    predicted_mean, observed_mean = np.average([predicted, observed], 1, weights).tolist()
    spread, deviations = predicted - predicted_mean, observed - observed_mean
    variance, covariance = weights @ spread**2, weights @ (spread * deviations)
    errors = np.average((deviations - spread * covariance / (variance or 1)) ** 2, weights=weights)
    prior = errors / _SLOPE_DEVIATION**2
    slope = max(float((covariance + prior) / (variance + prior)) if variance + prior else 1.0, min_slope)
    line = Line(slope, observed_mean - slope * predicted_mean)
    # Other rows may well get half the lowest prediction of these.
    turns_negative = min(observed.min(), predicted.min()) >= 0 > line.slope * predicted.min() / 2 + line.shift
    if (scale_only or turns_negative) and predicted_mean * observed_mean > 0:
        return Line(observed_mean / predicted_mean, 0.0)
    return line


Json = dict[str, Any]


class CalibratedRun(Run):
    """The new run, which shows what was fitted."""

    def __init__(self, path: Path, source: Run, result: GateResult) -> None:
        super().__init__(path, source.device.type != "cpu", source.code)
        self.result, self.exit_status = result, result.exit_status

    def to_json(self) -> Json:
        return self.result.to_json()

    def __repr__(self) -> str:
        return repr(self.result)

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


@with_options(CalibrateOptions)
def calibrate(run: Any, inputs: Any, out: files.PathLike, **keywords: Any) -> CalibratedRun:
    """Refit each outcome's scale, write the result as a run, and return that. The order of the rows' scores is kept.

    Args:
        run: A run or its folder.
        inputs: Labelled raw rows that it was not trained on.
        out: The run folder to write.

    Example:
        >>> calibrated = dp.calibrate("runs/first", "today.csv", "runs/calibrated")
    """
    options, out = CalibrateOptions.parse(keywords), files.as_path(out, "--out")
    source = _finished_run(load_scorer(run, gpu=options.gpu))
    if source.folder.folder.path in out.resolve().parents:
        raise PipelineError(f"{out} is inside {source.path}. Choose another --out.")
    with files.locked(out):
        writing.check_target(RUN, out, options.overwrite)
        rows = NewRows(source, inputs, options, labelled=True)
        if rows.labelled is None:
            raise PipelineError("The input has no rows. Give recent labelled rows.")
        for enricher in source.encoder.filling:
            enricher.check_for_calibration(rows.sample)
        saved = source.folder.record.calibration
        earlier = list(map(Line, saved.slopes, saved.shifts)) if saved else [Line()] * len(rows.schema.outcomes)
        lines, notes, unpredicted = _fit(rows, earlier)
        before = rows.labelled.sample
        after, combined = _corrected(before, lines), list(map(Line.after, lines, earlier))
        slopes, shifts = zip(*combined, strict=True)
        record = CalibrationRecord(slopes, shifts, rows.count, str(source.folder.folder.path))
        write_calibrated_run(source, record, _updated_profile(source, rows, after), out)
        return CalibratedRun(out, source, _result(out, rows, _describe(before, after, combined), notes, unpredicted))


def _finished_run(model: Any) -> Run:
    if not isinstance(model, Run):
        raise PipelineError("calibrate takes a run, and not an export or a DLRM. Calibrate the run, then export that.")
    if not model.folder.record.finished:
        raise PipelineError(f"{model.path} is not finished. Finish it: train --out {model.path} --resume")
    return model


def _fit(rows: NewRows, earlier: list[Line]) -> tuple[list[Line], list[str], list[str]]:
    """The lines, notes on them, and the outcomes that these rows cannot be trusted on.

    Each line starts from the predictions as the earlier line left them.
    """
    if rows.census.has_many_learned:
        share = rows.census.learned_share
        note = (
            f"The model was trained on about {share:.0%} of these rows, and is too sure of those, so it is left as it "
            "was. Calibrate on later rows."
        )
        return [Line()] * len(earlier), [note], [outcome.name for outcome in rows.schema.outcomes]
    lines, unpredicted, reasons = [], [], {}
    for sampled, before in zip(rows.outcomes(), earlier, strict=True):
        name, min_slope = sampled.outcome.name, MIN_SLOPE / max(before.slope, MIN_SLOPE)
        if reason := why_not_fitted(sampled.labelled):
            reasons[name] = reason
        lines.append(
            fit_line(sampled.outcome, sampled.labelled, min_slope) if sampled.labelled and not reason else Line()
        )
        if not reason and lines[-1].slope == min_slope:
            unpredicted.append(name)
    if len(reasons) == len(lines):
        why = "; ".join(f"for {name} {reason}" for name, reason in reasons.items())
        raise PipelineError(f"These rows are too few to calibrate on: {why}. Check the labels, or give more rows.")
    notes = [
        f"The model's scores hardly predict {name} in these rows. Its values may be wrong." for name in unpredicted
    ]
    return lines, notes + [f"{name} is left as it was: {reason}." for name, reason in reasons.items()], unpredicted


def _corrected(scores: Scores, lines: list[Line]) -> Scores:
    arrays, is_regression = as_arrays(scores), np.array([outcome.is_regression for outcome in scores.outcomes])
    logits = np.where(is_regression, arrays["predictions"], logits_of(arrays["predictions"]))
    slopes, shifts = zip(*lines, strict=True)
    corrected = Calibration(slopes, shifts, scores.outcomes)(torch.from_numpy(logits))
    return Scores.of(scores.outcomes, np.where(is_regression, corrected.numpy(), corrected.sigmoid().numpy()), arrays)


def _updated_profile(source: Run, rows: NewRows, scores: Scores) -> Profile:
    """The weights know the columns as they were in training, so those keep their profile if there is one."""
    outcomes = profile_scores(rows.schema, scores)
    if profile := find_profile(source):
        return profile if rows.census.has_many_learned else dataclasses.replace(profile, outcomes=outcomes)
    return Profile(count_rows(rows.sample), profile_columns(source.encoder, rows.sample), outcomes)


def _describe(before: Scores, after: Scores, lines: list[Line]) -> Json:
    return {
        task.name: lines[task.index]._asdict()
        | {"before": measure(before.predictions(task)), "after": measure(after.predictions(task))}
        for task in before.tasks
        if not task.is_conditional
    }


def _result(out: Path, rows: NewRows, outcomes: Json, notes: list[str], unpredicted: list[str]) -> GateResult:
    drifts = rows.value_counts.drifts()
    broken = list(dict.fromkeys(column for drift in drifts for column in drift.columns)) + unpredicted
    notes = [*notes, *(drift.message for drift in drifts)]
    last = f"Wrote {out}, calibrated on {rows.count:,} rows."
    if broken:
        last += f" NOT HEALTHY: {listing(broken)} may be broken in them. Run check before you use it."
    if rows.census.has_many_learned:
        last = f"Wrote {out}. NOT CALIBRATED: these are training rows."
    content = {"healthy": not broken, "run": str(out), "rows": rows.count, "broken": broken}
    content |= {"outcomes": outcomes, "notes": notes}
    return GateResult({"outcomes": _table(outcomes)}, [*notes, last], content, not broken)


def _table(outcomes: Json) -> DisplayTable:
    headings = {
        "calibration": "predicted / observed",
        "logloss": "log loss",
        "bias": "predicted - observed",
        "rmse": "RMSE",
    }
    rows = [
        [name, headings[key], own["before"][key], own["after"][key], own["slope"], own["shift"]]
        for name, own in outcomes.items()
        for key in headings
        if key in own["before"]
    ]
    formats: Json = {"outcome": str, "metric": str} | dict.fromkeys(
        ("before", "after", "slope", "shift"), format_metric
    )
    return DisplayTable(formats, rows, text_columns=2, absent="undefined")


_OUTDATED = (SCORES_FILE, REPORT_FILE, PROFILE_FILE, run_records.IMPORTANCE_FILE, run_records.TENSORBOARD_FOLDER)
_SPLITS = ("val", "test")


def write_calibrated_run(source: Run, calibration: CalibrationRecord, profile: Profile, out: Path) -> None:
    """The caller holds the lock of `out`."""
    folder = source.folder.folder
    record = dataclasses.replace(folder.record, id=uuid.uuid4().hex, calibration=calibration, replaces=None)
    with files.writing_to(out), writing.building(RUN, out) as built:
        for name in folder.files:
            if not name.startswith(_OUTDATED):
                if name != run_records.CONFIG_FILE:  # That one is for people to edit.
                    folder.check(name)
                (built / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder.path / name, built / name)
        folder.current()
        save_profile(profile, built)
        contents = writing.record_files(built)
        writing.write_marker(RUN, built, record, contents)
        if record.data:
            run = Run(built, source.device.type != "cpu", source.code)
            written = _write_results(run, out.resolve().name, with_report=(folder.path / REPORT_FILE).exists())
            record = record if SCORES_FILE in written else dataclasses.replace(record, held_out=None)
            writing.write_marker(RUN, built, record, contents | writing.record_files(built, written))


def _write_results(run: Run, name: str, with_report: bool) -> list[str]:
    """The source's held-out metrics no longer hold. They are measured anew, or without the dataset left empty."""
    record, outcomes = run.folder.record, run.encoder.schema.outcomes
    assert record.data is not None
    try:
        data = run.training_data()
    except PipelineError:
        empty = dict.fromkeys(_SPLITS, OutcomeAccumulator(outcomes).result())
        files.write_json(run.path / METRICS_FILE, run.metrics | empty)
        return [METRICS_FILE]
    scored = {split: score_split(run.score_outcomes, data, split) for split in _SPLITS}
    metrics = run.metrics | {split: found.metrics for split, found in scored.items()}
    split = record.held_out.split if record.held_out else None
    results = Results(metrics, run.folder.history, split, scored[split].sample if split else Scores.join(outcomes, []))
    files.write_json(run.path / METRICS_FILE, metrics)
    if split:
        np.save(run.path / SCORES_FILE, results.scores.table)
    written = [METRICS_FILE, SCORES_FILE] if split else [METRICS_FILE]
    if with_report:
        importance = column_importance(run.score_outcomes, data, "val") if data.rows["val"] else {}
        page = render(
            name, record.recipe, record.data, results, importance, inspect_held_out(data, results, importance)
        )
        written += Report(page, importance).save(run.path)
    return written
