"""The metrics of one outcome over a whole split. A row of weight 2 counts as that row twice."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

METRICS = {
    "auc": "AUC",
    "logloss": "log loss",
    "normalized_entropy": "normalised entropy",
    "pr_auc": "PR-AUC",
    "calibration": "predicted / observed",
}
REGRESSION_METRICS = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "bias": "predicted - observed"}
EXACT_ROWS = 1 << 23
EPSILON = float(np.finfo(np.float32).eps)
_ROUNDING = 1e-13
# A bin is a float32 less its 7 lowest bits, so scores in one bin agree to 1 part in 65,536.
_DROPPED_BITS, _FIRST_BIN, BINS = 7, (127 - 32) << 16, (32 << 16) + 1


class Predictions(NamedTuple):
    """The predicted probabilities of a label, beside its values and weights."""

    probabilities: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, probabilities: Any, labels: Any, weights: Any = None) -> Self:
        weights = np.ones(len(labels)) if weights is None else weights
        return cls._make(np.asarray(part, np.float32) for part in (probabilities, labels, weights))

    @classmethod
    def join(cls, parts: list["Predictions"]) -> "Predictions":
        kind = type(parts[0]) if parts else cls
        return kind._make(map(np.concatenate, zip(cls.of([], []), *parts, strict=True)))

    @property
    def is_regression(self) -> bool:
        return isinstance(self, RegressionPredictions)

    def take(self, rows: Any) -> Self:
        return type(self)(*(part[rows] for part in self))

    def losses(self) -> np.ndarray:
        clipped = np.clip(self.probabilities.astype(np.float64), EPSILON, 1 - EPSILON)
        return -np.log(np.where(self.labels > 0, clipped, 1 - clipped))

    def mean_loss(self) -> float:
        weights = self.weights.astype(np.float64)
        return float((self.losses() * weights).sum() / (weights.sum() or 1))

    def summands(self) -> list[Any]:
        """What `summarize` needs the weighted sums of."""
        return [1, self.labels, self.probabilities, self.losses()]


class RegressionPredictions(Predictions):
    """The predictions of a target. `probabilities` holds the predicted amounts, and `labels` the observed ones."""

    __slots__ = ()

    def errors(self) -> np.ndarray:
        return self.probabilities.astype(np.float64) - self.labels

    def losses(self) -> np.ndarray:
        return self.errors() ** 2

    def summands(self) -> list[Any]:
        return [*super().summands(), np.abs(self.errors()), self.labels.astype(np.float64) ** 2]


@dataclass(frozen=True)
class Ranking:
    """The weight of clicked and of unclicked rows at each distinct score, lowest first, as two float64 arrays."""

    clicked: Any
    unclicked: Any

    @classmethod
    def of(cls, predictions: Predictions) -> tuple["Ranking", np.ndarray]:
        """The ranking, and each row's level in it."""
        levels = np.unique(predictions.probabilities, return_inverse=True)[1]
        clicked = predictions.weights * predictions.labels
        return cls(np.bincount(levels, clicked), np.bincount(levels, predictions.weights - clicked)), levels

    def unclicked_below(self) -> np.ndarray:
        """The share of unclicked rows below each level, with ties counted as half."""
        return (self.unclicked.cumsum(0) - self.unclicked / 2) / self.unclicked.sum()

    def at_or_above(self) -> tuple[Any, Any]:
        """Clicked rows and all rows. The latter is kept above zero, to divide by."""
        clicked, unclicked = np.cumsum(self.clicked[::-1])[::-1], np.cumsum(self.unclicked[::-1])[::-1]
        return clicked, np.maximum(clicked + unclicked, np.finfo(float).tiny)

    def auc(self) -> float:
        return float((self.clicked * self.unclicked_below()).sum() / self.clicked.sum())

    def average_precision(self) -> float:
        clicked_above, all_above = self.at_or_above()
        return float((self.clicked * (clicked_above / all_above)).sum() / self.clicked.sum())


def entropy(rate: float) -> float:
    return float(-rate * np.log(rate) - (1 - rate) * np.log1p(-rate))


class MetricAccumulator:
    """Collects predictions in bounded memory. To rank a label's, it holds them up to `EXACT_ROWS`, then bins them."""

    def __init__(self, is_regression: bool = False) -> None:
        self.is_regression, self.rows = is_regression, 0
        self.sums = np.zeros(6 if is_regression else 4)
        self.held: list[Predictions] = []
        self.bins: np.ndarray | None = None

    def add(self, predictions: Predictions) -> None:
        self.rows += len(predictions.labels)
        weights = predictions.weights.astype(np.float64)
        self.sums += [(weights * part).sum() for part in predictions.summands()]
        self._hold([predictions])

    def merge(self, other: "MetricAccumulator") -> None:
        """Add the rows that another has collected."""
        self.rows += other.rows
        self.sums += other.sums
        if other.bins is not None:
            self.bins = other.bins + (0 if self.bins is None else self.bins)
        self._hold(other.held)

    def _hold(self, parts: list[Predictions]) -> None:
        if self.is_regression:
            return
        self.held += parts
        if self.rows > EXACT_ROWS or self.bins is not None:
            self.bins = np.zeros((2, BINS)) if self.bins is None else self.bins
            while self.held:
                part = self.held.pop()
                bins = bins_of(part.probabilities.view(np.int32))
                np.add.at(self.bins.reshape(-1), bins + BINS * (part.labels == 0), part.weights.astype(np.float64))

    def result(self) -> dict[str, Any]:
        if self.is_regression:
            return summarize_regression(self.rows, self.sums.tolist())
        ranking = Ranking.of(Predictions.join(self.held))[0] if self.bins is None else Ranking(*self.bins)
        return summarize(self.rows, self.sums.tolist(), ranking)


def bins_of(bits: Any) -> Any:
    """The bin of each probability, from its bits as an int32 array or tensor."""
    return ((bits >> _DROPPED_BITS) - _FIRST_BIN).clip(0, BINS - 1)


def summarize(rows: int, sums: list[float], ranking: Ranking) -> dict[str, Any]:
    """Each metric, or None where it is undefined; `undefined` then gives the reason.

    `sums` are the weighted sums of 1, the labels, the probabilities and the losses.
    """
    total, clicks, predicted, loss = sums
    result: dict[str, Any] = dict.fromkeys(METRICS) | {"rows": rows, "click_rate": None}
    if not total:
        return result | _without_weight(rows)
    result |= {"logloss": loss / total, "click_rate": clicks / total}
    result["calibration"] = predicted / clicks if clicks else None
    if not clicks or not ranking.unclicked.any():
        return result | {"undefined": f"one class only: {'every' if clicks else 'no'} row is a click"}
    normalized = loss / total / entropy(clicks / total)
    return result | {"auc": ranking.auc(), "pr_auc": ranking.average_precision(), "normalized_entropy": normalized}


def summarize_regression(rows: int, sums: list[float]) -> dict[str, Any]:
    """As `summarize`. The losses are squared errors, and the sums of absolute errors and of squared amounts follow."""
    result: dict[str, Any] = dict.fromkeys(REGRESSION_METRICS) | {"rows": rows, "mean": None}
    if not sums[0]:
        return result | _without_weight(rows)
    mean, predicted, squared_error, absolute_error, square = (part / sums[0] for part in sums[1:])
    result |= {"rmse": squared_error**0.5, "mae": absolute_error, "bias": predicted - mean, "mean": mean}
    if (variance := square - mean**2) <= square * _ROUNDING:
        return result | {"undefined": "every row has the same amount"}
    return result | {"r2": 1 - squared_error / variance}


def _without_weight(rows: int) -> dict[str, str]:
    return {"undefined": "no row has any weight" if rows else "there are no rows"}


def measure(predictions: Predictions) -> dict[str, Any]:
    meter = MetricAccumulator(predictions.is_regression)
    meter.add(predictions)
    return meter.result()


def metric_names(metrics: dict[str, Any]) -> dict[str, str]:
    """The keys that one outcome's metrics have, each with its heading."""
    return REGRESSION_METRICS if "rmse" in metrics else METRICS


def mean_loss(metrics: dict[str, Any]) -> float | None:
    """A label's log loss, or a target's mean squared error."""
    if "rmse" in metrics:
        return None if metrics["rmse"] is None else float(metrics["rmse"] ** 2)
    return None if metrics["logloss"] is None else float(metrics["logloss"])


def format_metric(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def describe_metrics(metrics: dict[str, Any]) -> str:
    """The main two metrics of each outcome, on one line."""
    reason = f" ({metrics['undefined']})" if "undefined" in metrics else ""
    if "rmse" in metrics:
        own = f"RMSE {format_metric(metrics['rmse'])}, MAE {format_metric(metrics['mae'])}{reason}"
    else:
        own = f"AUC {format_metric(metrics['auc'])}{reason}, log loss {format_metric(metrics['logloss'])}"
    further = (f"{name}: {describe_metrics(its)}" for name, its in metrics.get("outcomes", {}).items())
    return "; ".join([own, *further])
