"""95% confidence intervals, from each row's influence on each metric (for AUC, DeLong's method).

They cover the choice of held-out rows, and not the choice of seed. Each row is one draw whatever its weight, so
multiplying all weights by a constant changes nothing.
"""

from typing import Any

import numpy as np

from dlrm_pipeline.metrics.definitions import (
    Predictions,
    Ranking,
    RegressionPredictions,
    entropy,
    format_metric,
    measure,
)
from dlrm_pipeline.metrics.scores import Scores, Task

NORMAL_QUANTILE = 1.959964
_FEW_OF_A_CLASS = 30


def _influences(predictions: Predictions) -> dict[str, np.ndarray]:
    """How much each defined metric would move for each unit of weight added to a row."""
    if isinstance(predictions, RegressionPredictions):
        return _regression_influences(predictions)
    metrics, labels = measure(predictions), predictions.labels.astype(np.float64)
    if metrics["logloss"] is None:
        return {}
    total, rate = predictions.weights.sum(dtype=np.float64), metrics["click_rate"]
    loss = (predictions.losses() - metrics["logloss"]) / total
    if metrics["auc"] is None:
        return {"logloss": loss}
    ranking, level = Ranking.of(predictions)
    clicks, (clicked_above, all_above) = total * rate, ranking.at_or_above()
    outranked_by = (clicked_above - ranking.clicked / 2) / clicks
    precision = clicked_above / all_above
    by_click, by_row = (np.cumsum(ranking.clicked / all_above), np.cumsum(ranking.clicked * precision / all_above))
    baseline = np.log((1 - rate) / rate) * (labels - rate) / total
    return {
        "auc": np.where(
            labels > 0,
            (ranking.unclicked_below()[level] - metrics["auc"]) / clicks,
            (outranked_by[level] - metrics["auc"]) / (total - clicks),
        ),
        "logloss": loss,
        "normalized_entropy": (loss - metrics["normalized_entropy"] * baseline) / entropy(rate),
        "pr_auc": (labels * (precision[level] - metrics["pr_auc"] + by_click[level]) - by_row[level]) / clicks,
        "calibration": (predictions.probabilities - metrics["calibration"] * labels) / clicks,
    }


def _regression_influences(predictions: RegressionPredictions) -> dict[str, np.ndarray]:
    metrics, errors = measure(predictions), predictions.errors()
    if metrics["rmse"] is None:
        return {}
    total = predictions.weights.sum(dtype=np.float64)
    loss = (errors**2 - metrics["rmse"] ** 2) / total
    found = {"rmse": loss / (2 * metrics["rmse"] or 1), "mae": (np.abs(errors) - metrics["mae"]) / total}
    if metrics["r2"] is not None:
        squares = (predictions.labels.astype(np.float64) - metrics["mean"]) ** 2
        variance = np.average(squares, weights=predictions.weights)
        found["r2"] = ((1 - metrics["r2"]) * (squares - variance) / total - loss) / variance
    return found | {"bias": (errors - metrics["bias"]) / total}


def margins(
    predictions: Predictions, rows: int, baseline: Predictions | None = None, counts_clicks: bool = False
) -> dict[str, float]:
    """Half the width of each metric's interval, or of its paired difference from `baseline`.

    `predictions` may be an even sample of the `rows` that the metrics came from. With `counts_clicks`, a clicked row
    and the unclicked one after it are one raw row, and so one draw.
    """
    ours, other = _influences(predictions), _influences(baseline) if baseline else {}
    share = len(predictions.labels) / max(rows, 1)
    effects = {name: predictions.weights * (influence - other.get(name, 0)) for name, influence in ours.items()}
    if counts_clicks and share == 1:  # A sample holds no whole pairs.
        unclicked = predictions.labels == 0
        effects = {name: np.bincount(np.cumsum(unclicked) - unclicked, own) for name, own in effects.items()}
    variances = {name: float((own**2).sum()) for name, own in effects.items()}
    if "auc" in variances and baseline is None:
        variances["auc"] = max(variances["auc"], _least_auc_variance(predictions, counts_clicks))
    return {name: NORMAL_QUANTILE * (share * variance) ** 0.5 for name, variance in variances.items()}


def _least_auc_variance(predictions: Predictions, counts_clicks: bool) -> float:
    """A handful of clicks may happen to rank alike, so their spread is taken to be at least that of random ranks."""
    others, clicks = np.bincount(predictions.labels > 0, predictions.weights if counts_clicks else None).tolist()
    return (clicks + others + 1) / (12 * clicks * others) if min(clicks, others) < _FEW_OF_A_CLASS else 0.0


def task_margins(sample: Scores, metrics: dict[str, Any]) -> dict[Task, dict[str, float]]:
    """`margins` for each task, from a sample of the rows that a split's `metrics` came from."""
    return {
        task: margins(sample.predictions(task), task.within(metrics)["rows"], counts_clicks=task.outcome.counts_clicks)
        for task in sample.tasks
    }


def format_estimate(value: float | None, margin: float | None) -> str:
    return format_metric(value) + ("" if value is None or margin is None else f" ± {margin:.4f}")
