"""A run's charts. They hold no text of the user's, which matplotlib would read as markup."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dlrm_pipeline.metrics.metrics import Predictions, Ranking
from dlrm_pipeline.storage.run_records import Validation

_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#9ca3af"


class _Charts(Figure):
    """A figure that a notebook shows even though pyplot has not been set up."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=90)
        return image.getvalue()


def draw(history: list[Validation], predictions: Predictions | None, split: str) -> Figure:
    figure = _Charts(figsize=(10, 7.2))
    figure.subplots_adjust(0.08, 0.07, 0.98, 0.95, 0.24, 0.34)
    (loss, auc), (roc, calibration) = axes = figure.subplots(2, 2)
    _curves(loss, history, {"train_loss": ("training", _GREY), "val_logloss": ("validation", _BLUE)})
    _curves(auc, history, {"val_auc": ("validation", _BLUE)})
    loss.set(title="Log loss", xlabel="epoch")
    auc.set(title="AUC", xlabel="epoch")
    roc.set(title=f"ROC, {split} rows", xlabel="false positive rate", ylabel="true positive rate")
    calibration.set(title=f"Calibration, {split} rows", xlabel="predicted click rate", ylabel="observed click rate")
    if predictions is not None and len(set(predictions.labels[predictions.weights > 0])) == 2:
        _roc(roc, predictions)
        _calibration(calibration, predictions)
    for chart in axes.flat:
        chart.spines[["top", "right"]].set_visible(False)
        if not chart.lines:
            chart.text(0.5, 0.5, "needs held-out rows of both classes", ha="center", color=_GREY)
    return figure


def _curves(chart: Any, history: list[Validation], series: dict[str, tuple[str, str]]) -> None:
    for key, (label, color) in series.items():
        if points := [(entry.epoch, getattr(entry, key)) for entry in history if getattr(entry, key) is not None]:
            chart.plot(*zip(*points, strict=True), "o-", color=color, label=label, markersize=3)
    if chart.lines:
        chart.legend(frameon=False)


def _roc(chart: Any, predictions: Predictions) -> None:
    ranking = Ranking.of(predictions)[0]
    rates = [np.cumsum(np.append(0, weights[::-1])) / weights.sum() for weights in (ranking.unclicked, ranking.clicked)]
    shown = np.unique(np.linspace(0, len(rates[0]) - 1, 400).astype(int))
    chart.plot([0, 1], [0, 1], "--", color=_GREY)
    chart.plot(rates[0][shown], rates[1][shown], color=_BLUE)


def _calibration(chart: Any, predictions: Predictions) -> None:
    """Equal shares of the rows by score, each with a 95% interval."""
    ordered = predictions.take(np.argsort(predictions.probabilities))
    ordered = ordered.take(ordered.weights > 0)
    count = int(np.clip(predictions.labels.sum() // 10, 2, 15))
    bins = np.arange(len(ordered.labels)) * count // len(ordered.labels)
    weight = np.bincount(bins, ordered.weights)
    predicted, observed = (np.bincount(bins, ordered.weights * part) / weight for part in ordered[:2])
    top = max(predicted.max(), observed.max()) * 1.05
    chart.plot([0, top], [0, top], "--", color=_GREY)
    effective_rows = weight**2 / np.bincount(bins, ordered.weights.astype(np.float64) ** 2)
    spread = 1.96 * np.sqrt((observed * (1 - observed)).clip(0) / effective_rows)
    chart.errorbar(predicted, observed, spread, fmt="o-", color=_ORANGE, markersize=3)
