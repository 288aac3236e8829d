"""Fitting the line from one outcome's logits to corrected ones. A target's logit is its value itself."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from dlrm_pipeline.checks.outcome_tests import ObservedOutcome
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.metrics.definitions import EPSILON, Predictions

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
