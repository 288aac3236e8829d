"""How far back a saved state keeps single events. Rows from then on read exactly what they would have in training."""

import time

import numpy as np

from dlrm_pipeline.base.durations import DAY
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.splits import Splitter

RETAINED_SECONDS = 3 * DAY
"""Long enough to train on Friday's rows on Monday, from a state that has been refreshed since."""
_SAMPLE_ROWS = 1 << 18
_MAX_STRAY_MOMENTS, _LONG_PAUSE, _TIMES_USUAL_GAP = 200, 2 * DAY, 20


def latest_second(seconds: np.ndarray) -> float:
    """The latest of a log's times, or minus infinity if it has none.

    A broken clock must not make all true events look old. So times in the future are left out, unless most are, and so
    are a few times that follow a long pause.
    """
    known = seconds[~np.isnan(seconds)]
    is_past = known <= time.time() + DAY
    moments = np.unique(known[is_past] if 2 * is_past.sum() >= len(known) else known)
    if len(moments) < 2:
        return float(moments.max(initial=-np.inf))
    last = moments[-min(_MAX_STRAY_MOMENTS, len(moments) // 5) - 1 :]
    is_pause = np.diff(last) > max(_LONG_PAUSE, _TIMES_USUAL_GAP * np.median(np.diff(moments)))
    return float(last[is_pause.argmax() if is_pause.any() else -1])


def earliest_second(seconds: np.ndarray) -> float:
    """As `latest_second`, from the other end."""
    return -latest_second(-seconds)


def retained_from(chunks: list[Chunk], splitter: Splitter) -> float:
    """Task: the time from which a new dataset keeps single events. It covers the held-out rows, if they come last."""
    stride = sum(chunk.rows for chunk in chunks) // _SAMPLE_ROWS + 1
    seconds, held_out = [], [np.empty(0)]
    for chunk in chunks:
        rows = slice(-chunk.first_row % stride, None, stride)
        seconds.append(chunk.seconds()[rows].copy())
        held_out += [seconds[-1][chunk.held_out(splitter)[rows]]] if splitter.cut.time else []
    # A day's margin covers the rows that the sample lacks.
    first_held_out = earliest_second(np.concatenate(held_out)) - DAY
    return min(latest_second(np.concatenate(seconds)) - RETAINED_SECONDS, first_held_out)
