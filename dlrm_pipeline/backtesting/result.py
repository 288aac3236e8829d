"""What a backtest found: its folder, its tables and its chart."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.console import DisplayTable, Summary
from dlrm_pipeline.base.durations import format_time
from dlrm_pipeline.metrics.definitions import format_metric, metric_names
from dlrm_pipeline.storage.folder import FolderFormat

MODELS = ("frozen", "updated", "retrained")
TABLE_FILE, CHART_FILE = "backtest.csv", "backtest.png"
_SHOWN = ("auc", "logloss", "calibration", "rmse", "mae", "bias")
_IDEAL = {"calibration": 1, "bias": 0}


@dataclass(frozen=True)
class Measurement:
    start: int
    """Of the period, in seconds since 1970."""
    model: str
    metrics: dict[str, Any]


@dataclass(frozen=True)
class BacktestRecord:
    every: str
    measurements: list[Measurement]


BACKTEST = FolderFormat(
    "backtest",
    "backtest.json",
    version=1,
    record_type=BacktestRecord,
    file_names=re.compile(r"backtest\.(csv|png)"),
    remedy="Name a folder that backtest wrote.",
)


class Backtest(Summary):
    """`.periods` has a row for each period and model, and `.overall` each model's means over the periods."""

    def __init__(self, path: Path, record: BacktestRecord) -> None:
        self.path, self.record = path, record
        names = metric_names(record.measurements[0].metrics)
        self._headings = {key: heading for key, heading in names.items() if key in _SHOWN}
        formats: dict[str, Any] = dict.fromkeys(self._headings.values(), format_metric)
        rows = [[model, *(self._mean(model, key) for key in self._headings)] for model in MODELS]
        overall = DisplayTable({"model": str} | formats, rows, absent="undefined")
        note = f"These are means over the periods, by their rows. {path / CHART_FILE} shows each period."
        super().__init__({"overall": overall}, [note])

    def _mean(self, model: str, key: str) -> float | None:
        own = [one.metrics for one in self.record.measurements if one.model == model and one.metrics[key] is not None]
        return float(np.average([one[key] for one in own], weights=[one["rows"] for one in own])) if own else None

    @property
    def periods(self) -> Any:
        import pandas

        return pandas.DataFrame(
            {"period": pandas.Timestamp(format_time(one.start)), "model": one.model}
            | {key: one.metrics[key] for key in ("rows", *self._headings)}
            for one in self.record.measurements
        )

    def plot(self) -> Any:
        """A matplotlib figure, with a panel for each metric and a line for each model."""
        from matplotlib.dates import ConciseDateFormatter

        from dlrm_pipeline.reporting.plots import ShownFigure

        figure, periods = ShownFigure(figsize=(8, 8), layout="constrained"), self.periods
        panels = figure.subplots(len(self._headings), sharex=True)
        for axes, (key, heading) in zip(panels, self._headings.items(), strict=True):
            for model, own in periods.groupby("model", sort=False):
                axes.plot(own["period"], own[key].astype(float), marker="o", markersize=4, label=model)
            if key in _IDEAL:
                axes.axhline(_IDEAL[key], color="grey", linewidth=1)
            axes.set_ylabel(heading)
            axes.grid(alpha=0.3)
        panels[0].legend()
        panels[0].set_title(f"Each period of {self.record.every}, scored before any model has learned it")
        panels[-1].xaxis.set_major_formatter(ConciseDateFormatter(panels[-1].xaxis.get_major_locator()))
        return figure

    def save(self, folder: Path) -> None:
        self.periods.to_csv(folder / TABLE_FILE, index=False)
        self.plot().savefig(folder / CHART_FILE, dpi=110)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), "path", "periods", "plot"]
