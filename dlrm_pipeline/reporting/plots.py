"""Charts, two to a row. A run has its learning curves, and then a row for each outcome."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.definitions import Predictions, Ranking, RegressionPredictions
from dlrm_pipeline.storage.run_records import Validation

BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#9ca3af"
_ROW_INCHES, _MAX_BINS = 3.6, 15


class ShownFigure(Figure):
    """A figure that a notebook shows even though pyplot has not been set up."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=90)
        return image.getvalue()


class Charts(ShownFigure):
    def __init__(self, rows: int) -> None:
        super().__init__(figsize=(10, _ROW_INCHES * rows))
        self.subplots_adjust(0.08, 0.14 / rows, 0.98, 1 - 0.1 / rows, 0.24, 0.34)
        self._free_rows = list(self.subplots(rows, 2, squeeze=False))
        for chart in self.axes:
            chart.spines[["top", "right"]].set_visible(False)

    def add_learning_curves(self, history: list[Validation], outcomes: tuple[Outcome, ...]) -> None:
        with self._row_of_curves(outcomes) as (loss, quality, metric):
            _curve(loss, history, "train_loss", "training", _GREY)
            _curve(loss, history, "val_loss", "validation", BLUE)
            _curve(quality, history, metric, "validation", BLUE)

    def add_validation_curves(self, histories: Mapping[str, list[Validation]], outcomes: tuple[Outcome, ...]) -> None:
        """A line for each of several runs. Their training losses are left out, since each run may have its own."""
        with self._row_of_curves(outcomes, ", validation rows") as (loss, quality, metric):
            for number, (name, history) in enumerate(histories.items()):
                _curve(loss, history, "val_loss", name, f"C{number}")
                _curve(quality, history, metric, name, f"C{number}")

    @contextmanager
    def _row_of_curves(self, outcomes: tuple[Outcome, ...], rows: str = "") -> Iterator[tuple[Any, Any, str]]:
        """Yields the charts of the loss and of the first outcome's metric, and that metric's name in a history."""
        loss, quality = self._free_rows.pop(0)
        is_regression, several = outcomes[0].is_regression, len(outcomes) > 1
        metric, name = ("val_rmse", "RMSE") if is_regression else ("val_auc", "AUC")
        yield loss, quality, metric
        title = "Loss of all outcomes" if several else "Loss" if is_regression else "Log loss"
        loss.set(title=title + rows, xlabel="epoch")
        quality.set(title=(f"{name} of the first outcome" if several else name) + rows, xlabel="epoch")
        _note_if_empty([loss, quality], "needs validation rows" + ("" if is_regression else " of both classes"))

    def add_outcomes(self, named: Mapping[str, Predictions], split: str) -> None:
        """A name that is not empty goes into the titles, as plain text."""
        for name, predictions in named.items():
            first, calibration = charts = self._free_rows.pop(0)
            weighted = predictions.take(predictions.weights > 0)
            if isinstance(weighted, RegressionPredictions):
                titles, unit, needs = ("Errors", "Calibration"), "amount", "needs held-out rows"
                first.set(xlabel="predicted - observed", ylabel="share of rows")
                if len(weighted.labels):
                    _errors(first, weighted)
            else:
                titles, unit, needs = ("ROC", "Calibration"), "rate", "needs held-out rows of both classes"
                first.set(xlabel="false positive rate", ylabel="true positive rate")
                if len(np.unique(weighted.labels)) == 2:
                    _roc(first, weighted)
            if first.lines:
                _calibration(calibration, weighted)
            calibration.set(xlabel=f"predicted {unit}", ylabel=f"observed {unit}")
            for chart, title in zip(charts, titles, strict=True):
                chart.set_title(f"{title}{f' of {name}' if name else ''}, {split} rows", parse_math=False)
            _note_if_empty(charts, needs)


def _note_if_empty(charts: Any, note: str) -> None:
    for chart in charts:
        if not chart.lines:
            chart.text(0.5, 0.5, note, ha="center", color=_GREY)


def _curve(chart: Any, history: list[Validation], key: str, label: str, color: str) -> None:
    if known := [(entry.epoch, value) for entry in history if (value := getattr(entry, key)) is not None]:
        chart.plot(*zip(*known, strict=True), "o-", color=color, label=label, markersize=3)
        # A run's name stays text. Left to itself, matplotlib hides one that begins with _, and reads $ as mathematics.
        for text in chart.legend(chart.lines, [line.get_label() for line in chart.lines], frameon=False).texts:
            text.set_parse_math(False)


def _roc(chart: Any, predictions: Predictions) -> None:
    ranking = Ranking.of(predictions)[0]
    rates = [np.cumsum(np.append(0, weights[::-1])) / weights.sum() for weights in (ranking.unclicked, ranking.clicked)]
    shown = np.unique(np.linspace(0, len(rates[0]) - 1, 400).astype(int))
    chart.plot([0, 1], [0, 1], "--", color=_GREY)
    chart.plot(rates[0][shown], rates[1][shown], color=BLUE)


def _errors(chart: Any, predictions: RegressionPredictions) -> None:
    """A histogram without the outer 1%, which would squeeze the rest into one bar."""
    errors, weights = predictions.errors(), predictions.weights.astype(np.float64)
    low, high = np.quantile(errors, [0.005, 0.995])
    shares, edges = np.histogram(errors, 40, (low, high), weights=weights / weights.sum())
    chart.stairs(shares, edges, fill=True, color=BLUE)
    chart.axvline(0, linestyle="--", color=_GREY)


def _calibration(chart: Any, predictions: Predictions) -> None:
    """Equal shares of the rows by prediction, each with a 95% interval."""
    ordered = predictions.take(np.argsort(predictions.probabilities))
    rows, weights = len(ordered.labels), ordered.weights.astype(np.float64)
    count = min(int(np.clip((rows if predictions.is_regression else ordered.labels.sum()) // 10, 2, _MAX_BINS)), rows)
    bins = np.arange(rows) * count // rows
    weight = np.bincount(bins, weights)
    predicted, observed = (np.bincount(bins, weights * part) / weight for part in ordered[:2])
    spread = 1.96 * np.sqrt(np.bincount(bins, (weights * (ordered.labels - observed[bins])) ** 2)) / weight
    ends = [
        min(predicted.min(), observed.min()) if predictions.is_regression else 0,
        max(predicted.max(), observed.max()),
    ]
    chart.plot(ends, ends, "--", color=_GREY)
    chart.errorbar(predicted, observed, spread, fmt="o-", color=_ORANGE, markersize=3)


def charts_of(results: Results) -> Charts:
    charts, several = Charts(1 + len(results.tasks)), len(results.tasks) > 1
    charts.add_learning_curves(results.history, results.scores.outcomes)
    named = {task.name if several else "": results.scores.predictions(task) for task in results.tasks}
    charts.add_outcomes(named, results.split or "held-out")
    return charts
