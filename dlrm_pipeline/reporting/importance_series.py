"""What `run.importance()` returns: a pandas Series that draws itself."""

from typing import Any

import numpy as np
import pandas

from dlrm_pipeline.reporting.plots import BLUE, ShownFigure

_MAX_BARS = 25


class _Plots(pandas.plotting.PlotAccessor):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """With no arguments, a figure with a bar for each of the first columns. With any, what pandas would draw."""
        if arguments or keywords:
            return super().__call__(*arguments, **keywords)
        shown = self._parent[:_MAX_BARS]
        figure = ShownFigure(figsize=(7, 1 + 0.26 * len(shown)), layout="constrained")
        chart, places = figure.subplots(), -np.arange(len(shown))
        chart.barh(places, shown.to_numpy(), color=BLUE)
        chart.set_yticks(places, shown.index, parse_math=False)
        left_out = f", in the first {len(shown)} of {len(self._parent)}" if len(self._parent) > len(shown) else ""
        chart.set(xlabel=f"{shown.name} when the column is shuffled{left_out}")
        chart.spines[["top", "right"]].set_visible(False)
        return figure


class ImportanceSeries(pandas.Series):
    @property
    def plot(self) -> _Plots:
        return _Plots(self)

    def _repr_png_(self) -> bytes:
        image: bytes = self.plot()._repr_png_()
        return image
