"""A run's verdict in plain words: what is wrong with it, and what to do about that."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.checks.drift import ValueCounts
from dlrm_pipeline.errors import Finding, listing, typed
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.definitions import EPSILON, Predictions, entropy
from dlrm_pipeline.metrics.intervals import NORMAL_QUANTILE, format_estimate
from dlrm_pipeline.metrics.scores import Task

# A run has several checks of calibration, so each limit must be passed by the 99% interval: this many 95% ones.
_SURE = 1.314
_MAX_RATE_ERROR, _MAX_BIAS_IN_RMSE, _MAX_SLOPE_ERROR = 0.05, 0.1, 0.15
_GROSS_RATE_ERROR = 1.5
"""A factor, such as a focal or class-weighted loss gives."""
_MIN_OF_EACH_CLASS, _MAX_ROWS_FOR_SLOPE = 30, 200_000
# Of the gain over a constant, the share that the second half of training may bring.
_MAX_LATE_GAIN = 0.15
_MIN_CHANGE_OF_LOSS = 0.01
# A loss that falls at each of so many validations does not do so by chance, and a smaller change counts.
_STEADY_VALIDATIONS, _MIN_STEADY_CHANGE = 5, 0.001
_MORE_UNSEEN, _NEARLY_ALL_UNSEEN, _MIN_VALUES = 0.2, 0.8, 50
_CALIBRATE = "Refit the predictions on recent labelled rows: calibrate RUN recent.csv --out NEW_RUN"


def find_problems(results: Results, held_out: ValueCounts, is_frozen: bool = False) -> list[Finding]:
    """The gravest problems come first.

    `held_out` has counted some of the held-out rows. A frozen model, such as the regression, has no use for more steps.
    """
    return [
        *(problem for task in results.tasks for problem in _unmeasured(results, task)),
        *compare_with_constant(results),
        *(problem for task in results.tasks for problem in _miscalibrated(results, task)),
        *_unseen_ids(held_out, results.split),
        *_overfitting(results),
        *(() if is_frozen else _still_improving(results)),
    ]


def gain_over_constant(results: Results, task: Task) -> tuple[float, float] | None:
    """The share of the best constant's loss that the model removes, and half the width of its interval."""
    metrics, key = results.held_out_metrics(task), "r2" if task.is_regression else "normalized_entropy"
    if metrics.get(key) is None:
        return None
    return metrics[key] if task.is_regression else 1 - metrics[key], results.margins[task].get(key, 0.0)


def heading_of(finding: Finding) -> str:
    return finding.kind.capitalize() + (f", for {listing(finding.columns)}" if finding.columns else "")


def _finding(kind: str, outcomes: tuple[str, ...], evidence: str, remedy: str) -> Finding:
    return Finding(kind, outcomes, f"{evidence} {remedy}")


def _named(results: Results, task: Task) -> tuple[str, ...]:
    """A run's only outcome need not be named."""
    return (task.name,) if len(results.tasks) > 1 else ()


def _unmeasured(results: Results, task: Task) -> Iterator[Finding]:
    if gain_over_constant(results, task) is None:
        reason = results.held_out_metrics(task).get("undefined", "there are none")
        yield _finding(
            "not measured",
            _named(results, task),
            f"The {results.split or 'held-out'} rows cannot judge the model: {reason}.",
            "Hold out more rows with preprocess --split, or run evaluate on labelled files.",
        )


def compare_with_constant(results: Results) -> list[Finding]:
    """A problem for each outcome that is predicted worse than by a constant, and then for each that is no better."""
    worse = [
        _finding("worse than a constant", _named(results, task), _against_constant(results, task), _why(results, task))
        for task in results.tasks
        if _is_worse_than_constant(results, task)
    ]
    return worse + [problem for task in results.tasks for problem in _no_better_than_constant(results, task)]


def _why(results: Results, task: Task) -> str:
    """The likely reason that a model is worse than a constant, and its remedy."""
    if _orders_better_than_chance(results, task):
        ratio = results.held_out_metrics(task)["calibration"]
        if not 1 / _GROSS_RATE_ERROR < ratio < _GROSS_RATE_ERROR:
            return f"It orders the rows better than chance, but predicts {ratio:.2f} times their rate. {_CALIBRATE}"
    return (
        "Do not use this model. It has learned what does not hold in the held-out rows. Train with no options, which "
        "falls back to a simpler model, and check that the held-out rows are logged as the training rows are."
    )


def _orders_better_than_chance(results: Results, task: Task) -> bool:
    return not task.is_regression and results.held_out_metrics(task)["auc"] - results.margins[task].get("auc", 0) > 0.5


def _is_worse_than_constant(results: Results, task: Task) -> bool:
    gain, margin = gain_over_constant(results, task) or (0, 0)
    return gain < -max(margin, _MIN_CHANGE_OF_LOSS)


def _against_constant(results: Results, task: Task) -> str:
    gain, margin = gain_over_constant(results, task) or (0, 0)
    loss, mean = ("squared error", "mean") if task.is_regression else ("log loss", "rate")
    return (
        f"Its {loss} is {abs(gain):.2%} {'below' if gain > 0 else 'above'} that of always predicting the {mean} of the "
        f"{results.split} rows, give or take {margin:.2%}."
    )


def _no_better_than_constant(results: Results, task: Task) -> Iterator[Finding]:
    found = gain_over_constant(results, task)
    if found is None or found[0] > found[1] or _is_worse_than_constant(results, task):
        return
    if _orders_better_than_chance(results, task):
        if found[0] > 0:
            return  # The AUC is the more sensitive test of a small gain.
        remedy = f"It does order the rows better than chance, so its probabilities are at fault. {_CALIBRATE}"
    else:
        remedy = (
            "Check that the outcome is the right column, and that the columns which should predict it have the right "
            "roles in schema.toml. Then add rows or columns."
        )
    yield _finding("no better than a constant", _named(results, task), _against_constant(results, task), remedy)


def _miscalibrated(results: Results, task: Task) -> Iterator[Finding]:
    """A model that is worse than a constant has a finding of its own."""
    predictions = results.scores.predictions(task)
    clicks = 0 if task.is_regression else np.count_nonzero(predictions.labels)
    if len(predictions.labels) - clicks < _MIN_OF_EACH_CLASS or gain_over_constant(results, task) is None:
        return
    evidence = _wrong_mean(results, task) or _wrong_spread(predictions)
    if evidence and not _is_worse_than_constant(results, task):
        yield _finding("miscalibrated", _named(results, task), evidence, _CALIBRATE)


def _wrong_mean(results: Results, task: Task) -> str | None:
    metrics, margins = results.held_out_metrics(task), results.margins[task]
    if task.is_regression:
        bias, margin = metrics["bias"], margins.get("bias", 0)
        if abs(bias) - _SURE * margin > _MAX_BIAS_IN_RMSE * metrics["rmse"]:
            return (
                f"Its predictions are too {'high' if bias > 0 else 'low'} by {format_estimate(abs(bias), margin)} on "
                f"average, where the mean of the {results.split} rows is {metrics['mean']:.4f}."
            )
    elif abs(metrics["calibration"] - 1) - _SURE * margins.get("calibration", 0) > _MAX_RATE_ERROR:
        return (
            f"It predicts a rate of {metrics['calibration'] * metrics['click_rate']:.2%}, and the {results.split} rows "
            f"have {metrics['click_rate']:.2%}."
        )
    return None


def _wrong_spread(predictions: Predictions) -> str | None:
    rows = len(predictions.labels)
    if rows > _MAX_ROWS_FOR_SLOPE:
        predictions = predictions.take(np.random.default_rng(0).permutation(rows)[:_MAX_ROWS_FOR_SLOPE])
    if not predictions.is_regression and np.count_nonzero(predictions.labels) < _MIN_OF_EACH_CLASS:
        return None
    slope, margin = calibration_slope(predictions)
    if not abs(slope - 1) - _SURE * margin > _MAX_SLOPE_ERROR:
        return None
    what, scale = ("predictions", "amounts") if predictions.is_regression else ("probabilities", "log odds")
    return (
        f"Its {what} are too {'extreme' if slope < 1 else 'near their mean'}: when the predicted {scale} rise by 1, "
        f"the observed ones rise by {slope:.2f} ± {margin:.2f}."
    )


def calibration_slope(predictions: Predictions) -> tuple[float, float]:
    """The slope of the outcome's regression on the logits, or on the predicted amounts, and half its interval.

    Both are NaN where there is no such slope: the predictions are all alike, or separate the classes.
    """
    predicted, observed, weights = (part.astype(np.float64) for part in predictions)
    if not predictions.is_regression:
        predicted = predicted.clip(EPSILON, 1 - EPSILON)
        predicted = np.log(predicted / (1 - predicted))
    if not weights.any() or not (deviation := predicted.std()) > 1e-6 * np.abs(predicted).max():
        return np.nan, np.nan
    design, line = np.stack([(predicted - predicted.mean()) / deviation, np.ones_like(predicted)]), np.zeros(2)
    for _ in range(20):  # Newton's method.
        fitted = line @ design if predictions.is_regression else (1 + np.tanh(line @ design / 2)) / 2
        curvature = weights if predictions.is_regression else weights * fitted * (1 - fitted)
        influences = np.linalg.pinv((design * curvature) @ design.T) @ (design * weights * (observed - fitted))
        line += influences.sum(1)
        if abs(influences[0].sum()) <= 1e-4 * abs(line[0]):
            return line[0] / deviation, NORMAL_QUANTILE * np.sqrt((influences[0] ** 2).sum()) / deviation
    return np.nan, np.nan


def _unseen_ids(held_out: ValueCounts, split: str | None) -> Iterator[Finding]:
    found, usual = held_out.unseen_shares(_MIN_VALUES), held_out.record.unseen_shares
    # A time column's own name is not among them, since a new hour or weekday is no surprise.
    names = [column.name for column in held_out.schema.inputs if column.name in usual]
    shares = {name: (found[name] or 0.0, usual[name]) for name in names}
    if new := [name for name, (share, expected) in shares.items() if share > expected + _MORE_UNSEEN]:
        where = listing(f"{name} ({shares[name][0]:.0%}, against {shares[name][1]:.0%} expected)" for name in new)
        yield _finding(
            "many unseen ids",
            (),
            f"The {split} rows have far more values without an id than training led to expect, in {where}.",
            "Check that they are written as in the training rows. If they are really new, retrain more often with "
            "preprocess --extend, and describe them by their attributes with --join.",
        )
    if rare := [name for name, (share, _) in shares.items() if share > _NEARLY_ALL_UNSEEN and name not in new]:
        yield _finding(
            "many unseen ids",
            (),
            f"Nearly all values of {listing(f'{name} ({shares[name][0]:.0%})' for name in rare)} are new or too rare "
            "to have an id, so the model knows little of them.",
            "Describe them by their attributes with --join. If they are rare, train on more rows, or preprocess with a "
            f"lower --min-count or with {typed('--ignore', *rare)}.",
        )


def _curve(results: Results) -> tuple[np.ndarray, np.ndarray]:
    """The epoch and the loss of each validation. The loss of rows of one class says nothing of a model."""
    entries = [entry for entry in results.history if entry.val_auc is not None or entry.val_rmse is not None]
    return np.array([entry.epoch for entry in entries]), np.array([entry.val_loss for entry in entries])


def _least_change(results: Results) -> float:
    """The share by which the validation loss must move to count. It moves more by chance when the rows are few."""
    return max(_MIN_CHANGE_OF_LOSS, 0.5 / max(results.metrics["val"]["rows"], 1) ** 0.5)


def _overfitting(results: Results) -> Iterator[Finding]:
    epochs, losses = _curve(results)
    if not len(losses):
        return
    best, history = int(losses.argmin()), results.history
    fits_better = history[-1].train_loss < next(one.train_loss for one in history if one.epoch == epochs[best])
    if fits_better and losses[-1] > losses[best] * (1 + _least_change(results)):
        yield _finding(
            "overfitting",
            (),
            f"The validation loss was lowest at epoch {epochs[best]:.3g}, at {losses[best]:.4f}, and then rose to "
            f"{losses[-1]:.4f} while the training loss fell. The run keeps the weights of its best epoch.",
            "Train with fewer --epochs, or with a higher --table-l2, --min-count or --dropout.",
        )


def _still_improving(results: Results) -> Iterator[Finding]:
    epochs, losses = _curve(results)
    if not len(losses) or losses.argmin() < len(losses) - 1:
        return
    halfway = max(epochs[-1] / 2, epochs[0])
    earlier = float(np.interp(halfway, epochs, losses))
    is_steady = len(losses) >= _STEADY_VALIDATIONS and (np.diff(losses) < 0).all()
    noise = _MIN_STEADY_CHANGE if is_steady else _least_change(results) / 2
    late_gain = max(_MAX_LATE_GAIN * (_constant_over_model(results) - 1), noise)
    if earlier > losses[-1] * (1 + late_gain):
        evidence = (
            f"The validation loss was lowest at the very end, having fallen from {earlier:.4f} to {losses[-1]:.4f} "
            f"since epoch {halfway:.3g}."
        )
    elif epochs[-1] < 0.5 and len(losses) == 1:
        evidence = f"Training stopped after {epochs[-1]:.0%} of the rows, at its first validation."
    else:
        return
    yield _finding(
        "still improving", (), evidence, "Train with more --epochs or --max-steps, or a higher --learning-rate."
    )


def _constant_over_model(results: Results) -> float:
    """The best constant's validation loss as a multiple of the model's, with the outcomes added up as in training."""
    model = constant = 0.0
    for task in results.tasks:
        found = task.within(results.metrics["val"])
        if task.is_conditional or "undefined" in found:
            continue
        own = 1 / 2 if task.is_regression else entropy(found["click_rate"])
        model += found["rows"] * (own * (1 - found["r2"]) if task.is_regression else found["logloss"])
        constant += found["rows"] * own
    return constant / model if model else np.inf
