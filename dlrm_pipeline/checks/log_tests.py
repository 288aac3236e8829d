"""Faults of a day as a whole, which no column's values show: a broken clock, and rows that were delivered twice."""

import math
from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.base.durations import DAY, HOUR, format_time
from dlrm_pipeline.checks.distances import LIMITS, STANDARD_ERRORS, Difference, Distance, Histogram, histogram_distance
from dlrm_pipeline.encoding.census import Copies
from dlrm_pipeline.encoding.log_record import LogRecord, Period
from dlrm_pipeline.errors import Finding

# Of rows that are drawn independently, at most 37% have exactly one copy, however few values there are.
_PAIRED_BY_CHANCE = 0.4
_TIMES_BUSIEST, _MIN_ROWS = 5, 100
_LONG_BEFORE, _LONG_AFTER, _WHOLE_DAY = 60 * DAY, 270 * DAY, 22 * HOUR


def find_doubled_rows(log: LogRecord, copies: Copies) -> list[Finding]:
    share = copies.paired / max(copies.rows, 1)
    if share <= log.copies + _PAIRED_BY_CHANCE + STANDARD_ERRORS / math.sqrt(2 * copies.rows or 1):
        return []
    message = (
        f"{share:.0%} of the rows come exactly twice, where {log.copies:.0%} of the training rows had a copy. Check "
        "that no file or batch was delivered twice."
    )
    return [Finding("doubled", (), message)]


def clock_differences(
    name: str, period: Period, seconds: np.ndarray, hours: np.ndarray, usual_hours: Histogram, rows: int
) -> Iterator[Difference]:
    """`seconds` and the ids of their `hours` are those of a sample of all the `rows`."""
    hours, seconds = hours[~np.isnan(seconds)], seconds[~np.isnan(seconds)]
    if not len(seconds):
        return
    duration = period.last - period.first
    is_far = (seconds < period.first - max(_LONG_BEFORE, duration)) | (
        seconds > period.last + max(_LONG_AFTER, duration)
    )
    example = format_time(seconds[is_far.argmax()])
    description = (
        f"has times such as {example} in {is_far.mean():.0%} of rows, far from those of training, which end on "
        f"{format_time(period.last)}"
    )
    yield Difference(name, "date", Distance(float(is_far.mean()), 0), LIMITS["date"], description)

    # A moment is crowded if it has far more rows than the log's traffic explains.
    _, counts = np.unique(seconds, return_counts=True)
    is_crowded = counts * rows / len(seconds) > _TIMES_BUSIEST * period.busiest_tick + _MIN_ROWS
    share = float(counts[is_crowded].sum() / len(seconds))
    description = f"has the same few times in {share:.0%} of rows, as if the clock had stopped or lost its time of day"
    yield Difference(name, "stuck", Distance(share, 0), LIMITS["stuck"], description)

    if min(duration + HOUR, np.ptp(np.quantile(seconds, [0.001, 0.999]))) >= _WHOLE_DAY and usual_hours.count:
        distance = histogram_distance(usual_hours, hours, len(counts))
        description = f"has its rows at other hours, as in another time zone: {distance.size:.0%} would have to move"
        yield Difference(name, "hours", distance, LIMITS["hours"], description)
