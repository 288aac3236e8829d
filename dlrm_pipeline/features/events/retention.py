"""How far back a saved state keeps single events. Rows from then on read exactly what they would have in training."""

import numpy as np

from dlrm_pipeline.base.durations import DAY
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.splits import Splitter

RETAINED_SECONDS = 3 * DAY
"""Long enough to train on Friday's rows on Monday, from a state that has been refreshed since."""
_SAMPLE_ROWS = 1 << 18


def latest_second(seconds: np.ndarray) -> float:
    """The latest of some times, but for stray ones that are days ahead of the others. With none, minus infinity."""
    if not len(known := seconds[~np.isnan(seconds)]):
        return -np.inf
    return float(known[known <= np.quantile(known, 0.99, method="lower") + DAY].max())


def retained_from(chunks: list[Chunk], splitter: Splitter) -> float:
    """Task: the time from which a new dataset keeps single events. It covers the held-out rows, if they come last."""
    stride = sum(chunk.rows for chunk in chunks) // _SAMPLE_ROWS + 1
    seconds, held_out = [], [np.empty(0)]
    for chunk in chunks:
        rows = slice(-chunk.first_row % stride, None, stride)
        seconds.append(chunk.seconds()[rows].copy())
        held_out += [seconds[-1][chunk.held_out(splitter)[rows]]] if splitter.cut.time else []
    # A day's margin covers the rows that the sample lacks.
    first_held_out = -latest_second(-np.concatenate(held_out)) - DAY
    return min(latest_second(np.concatenate(seconds)) - RETAINED_SECONDS, first_held_out)
