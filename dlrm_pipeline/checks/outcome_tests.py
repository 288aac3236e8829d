"""The scores of some rows, and what was observed in them: their profile, and their differences from an earlier one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlrm_pipeline.checks.distances import (
    LIMITS,
    STANDARD_ERRORS,
    Difference,
    Distance,
    OutcomeProfile,
    format_number,
    quantile_distance,
    quantiles_of,
)
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.metrics.definitions import EPSILON, Predictions, Ranking

# A target's mean may be off by the lesser of these shares of its usual size and of its standard deviation.
_BIAS_OF_MAGNITUDE, _BIAS_OF_DEVIATION = 0.3, 0.5
# However many impressions a row counts, its log odds may be off by about this much, as the model does not know all.
_ROW_ERROR = 0.5


@dataclass(frozen=True)
class ObservedOutcome:
    """One outcome in labelled rows."""

    metrics: dict[str, Any]
    sample: Predictions
    """Some or all of the rows that the metrics cover."""
    counts_impressions: bool
    """Whether a weight is a count of trials. Otherwise a row is one trial, whatever its weight."""

    @property
    def observed(self) -> float:
        return float(self.metrics["mean" if self.sample.is_regression else "click_rate"])

    @property
    def predicted(self) -> float:
        if self.sample.is_regression:
            return self.observed + float(self.metrics["bias"])
        if self.metrics["calibration"] is None:
            return float(np.average(self.sample.probabilities, weights=self.sample.weights))
        return self.observed * float(self.metrics["calibration"])

    @property
    def effective_rows(self) -> float:
        """The count of rows of equal weight that would tell as much."""
        weights = self.sample.weights.astype(np.float64)
        return float(weights.sum() ** 2 / (weights**2).sum() * self.metrics["rows"] / len(weights))

    @property
    def trials(self) -> float:
        if not self.counts_impressions:
            return self.effective_rows
        return float(self.sample.weights.mean(dtype=np.float64) * self.metrics["rows"])

    @property
    def auc_error(self) -> float | None:
        """The AUC's standard error under a model with no skill. That is an upper bound, even with few clicks."""
        if self.metrics.get("auc") is None:
            return None
        return math.sqrt(1 / (12 * min(self.trials * self.observed * (1 - self.observed), self.effective_rows)))


@dataclass(frozen=True)
class SampledOutcome:
    outcome: Outcome
    scores: np.ndarray
    """The predictions for a sample of raw rows."""
    labelled: ObservedOutcome | None

    @property
    def mean_score(self) -> float | None:
        return float(self.scores.mean(dtype=np.float64)) if len(self.scores) else None

    def _compared_scores(self) -> np.ndarray:
        """Probabilities are compared as odds, so that a change near 1 counts as one near 0 does."""
        scores = self.scores.astype(np.float64)
        return scores if self.outcome.is_regression else scores / np.maximum(1 - scores, EPSILON)

    def profile(self) -> OutcomeProfile:
        profile = OutcomeProfile(quantiles_of(self._compared_scores()), self.mean_score)
        if (rows := self.labelled) is None:
            return profile
        profile = replace(profile, predicted=rows.predicted, observed=rows.observed)
        if not self.outcome.is_regression:
            return replace(profile, auc=rows.metrics["auc"], auc_error=rows.auc_error)
        amounts, weights = rows.sample.labels.astype(np.float64), rows.sample.weights
        magnitude, variance = np.average([np.abs(amounts), (amounts - rows.observed) ** 2], 1, weights).tolist()
        return replace(profile, magnitude=magnitude, deviation=math.sqrt(variance))

    def differences(self, expected: OutcomeProfile) -> list[Difference]:
        measured = []
        if len(self.scores) and expected.scores.count:
            distance = quantile_distance(expected.scores, self._compared_scores())
            description = (
                f"has another distribution of scores: {distance.size:.0%} of them have moved, and their mean is "
                f"{self.mean_score:.4g}, against {expected.mean_score:.4g} in training"
            )
            measured.append(("scores", distance, description))
        if (rows := self.labelled) and self.outcome.is_regression:
            measured += _compare_targets(rows, expected)
        elif rows:
            measured += [*_compare_rates(rows, expected), *_compare_ranking(rows, expected)]
        return [Difference(self.outcome.name, kind, distance, LIMITS[kind], text) for kind, distance, text in measured]


def _log_odds(rate: float, trials: float = math.inf) -> float:
    """Half a trial is added on each side, so that a rate of 0 or 1 has finite odds."""
    half = max(0.5 / trials, EPSILON)
    return math.log((rate + half) / (1 - rate + half))


def _outside(error: float, usual: float) -> float:
    """How far an error lies outside the range from none to that of the held-out rows."""
    return max(error - max(usual, 0), min(usual, 0) - error, 0)


def _compare_rates(rows: ObservedOutcome, expected: OutcomeProfile) -> list[tuple[str, Distance, str]]:
    """The distance is the difference between the predicted and the observed log odds."""
    trials, usual = rows.trials, 0.0
    if expected.auc is not None and expected.predicted is not None and expected.observed is not None:
        usual = _log_odds(expected.predicted) - _log_odds(expected.observed)
    predicted, observed = _log_odds(rows.predicted, trials), _log_odds(rows.observed, trials)
    middle = 1 / (1 + math.exp(-(predicted + observed) / 2))
    variance = 1 / (trials * middle * (1 - middle)) + rows.counts_impressions * _ROW_ERROR**2 / rows.effective_rows
    distance = Distance(_outside(predicted - observed, usual), STANDARD_ERRORS * math.sqrt(variance))
    return [("calibration", distance, f"has a rate of {rows.observed:.2%}, where {rows.predicted:.2%} is predicted")]


def _compare_ranking(rows: ObservedOutcome, expected: OutcomeProfile) -> list[tuple[str, Distance, str]]:
    """The distance is the share that is lost of the AUC's lead over 0.5."""
    auc, error = rows.metrics["auc"], rows.auc_error
    if error is None:
        return []
    if expected.auc is None:  # No rows were held out. A model's own scores promise too much, so half of that will do.
        promised = Ranking.of(rows.sample._replace(labels=rows.sample.probabilities))[0].auc()
        lead, usual = (promised - 0.5) / 2, f"where its scores promise {promised:.4f}"
    else:
        lead, usual = expected.auc - 0.5, f"against {expected.auc:.4f} in training"
    if not lead > 0:
        return []
    noise = STANDARD_ERRORS * math.hypot(error, expected.auc_error or 0)
    return [("ranking", Distance(max(0.5 + lead - auc, 0) / lead, noise / lead), f"has an AUC of {auc:.4f}, {usual}")]


def _compare_targets(rows: ObservedOutcome, expected: OutcomeProfile) -> list[tuple[str, Distance, str]]:
    """The distance is the error of the mean, as a multiple of what is tolerated."""
    usual = (expected.predicted or 0) - (expected.observed or 0)
    magnitude, deviation = expected.magnitude or abs(rows.predicted), expected.deviation or rows.metrics["rmse"]
    if not (tolerated := min(_BIAS_OF_MAGNITUDE * magnitude, _BIAS_OF_DEVIATION * deviation)):
        return []
    noise = STANDARD_ERRORS * max(rows.metrics["rmse"], deviation) / math.sqrt(rows.effective_rows)
    distance = Distance(_outside(rows.metrics["bias"], usual) / tolerated, noise / tolerated)
    description = f"has a mean of {format_number(rows.observed)}, where {format_number(rows.predicted)} is predicted"
    return [("bias", distance, description)]
