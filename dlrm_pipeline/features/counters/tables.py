"""The tables that hold the counts, and the loops that read them.

A table has an entry for each key and second that had events, sorted by both. An entry holds the key's views and clicks
up to and including that second, so the count in any span is the difference of two entries. Counts are whole numbers,
and those of several tables add up: neither the order in which events arrive nor their division into tables matters.

There are three kinds of key. The key 0 counts the whole log. Other even keys count one value of one counter. An odd key
is the identity of a single row, and tells that the row is counted.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from dlrm_pipeline.features.counters.column import FURTHER_NUMBERS, NUMBERS_PER_SPAN, Timing
from dlrm_pipeline.features.events.retention import latest_second
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import address_of, mix, pointer_to
from dlrm_pipeline.jit.simd import Pointer

ENTRY = np.dtype([("key", np.uint64), ("second", np.int64), ("views", np.int64), ("clicks", np.int64)])
"""An entry of a table. An event has the same fields, with its own views and clicks in place of running totals."""
_WORDS, _SECOND, _VIEWS, _CLICKS = 4, 1, 2, 3
NEVER = -(2**62)
PRIOR_VIEWS = 10
"""A rate is smoothed as if it also had so many views at the rate of the whole log."""
_PRESENT = 3
"""The last number of every counter. It stands out among standardised inputs, where a missing one is 0."""
UNTIMED, STALE, TOO_OLD = range(3)
"""Why a row gets no counters."""


def summed(events: np.ndarray) -> np.ndarray:
    """The events in order, with one for each key and second."""
    events = events.take(np.lexsort((events["second"], events["key"])))
    starts = np.flatnonzero(_differs(events["key"]) | _differs(events["second"]))
    result = events.take(starts)
    for field in ("views", "clicks") if len(events) else ():
        result[field] = np.add.reduceat(events[field], starts)
    return result


def table_of(events: np.ndarray) -> np.ndarray:
    table = summed(events)
    first_of_key = np.maximum.accumulate(np.arange(len(table)) * _differs(table["key"]))
    for field in ("views", "clicks"):
        totals = table[field].cumsum()
        table[field] = totals - (totals - table[field])[first_of_key]
    return table


def events_in(table: np.ndarray) -> np.ndarray:
    """The inverse of `table_of`."""
    events, continues_key = table.copy(), ~_differs(table["key"])
    for field in ("views", "clicks"):
        events[field][1:] -= table[field][:-1] * continues_key[1:]
    return events


def compacted(table: np.ndarray, exact_from: int, timing: Timing) -> np.ndarray:
    """Drop what no row needs that counts up to `exact_from` or later. Each key keeps its first entry and its totals."""
    is_old = table["second"] < exact_from - timing.max_lag - max(timing.spans, default=0)
    is_first = _differs(table["key"])
    is_needed = is_first | np.append((is_first | ~is_old)[1:], True)
    return table[np.where(table["key"] & np.uint64(1), table["second"] >= exact_from, is_needed)]


def without_idle_keys(table: np.ndarray, since: int) -> np.ndarray:
    """Drop the keys that had no event from this second on."""
    numbers = _differs(table["key"]).cumsum()
    return table[np.bincount(numbers, table["second"] >= since)[numbers] > 0]


def _differs(values: np.ndarray) -> np.ndarray:
    """Whether each value is the first of a run."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


@inline
def _counter_key(keys: np.ndarray, slots: np.ndarray, counter: int, row: int) -> np.uint64:
    key = mix(counter + 1)
    for part in range(slots.shape[1]):
        if slots[counter, part] >= 0:
            key = mix(key + keys[slots[counter, part], row])
    return np.uint64(key & ~np.uint64(1))


@kernel
def write_counter_keys(keys: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [counters, rows]. `slots` [counters, parts] has each counter's rows of `keys`, padded with -1."""
    for counter in range(len(slots)):
        for row in range(keys.shape[1]):
            out[counter, row] = _counter_key(keys, slots, counter, row)


@inline
def _search(words: Pointer, low: int, high: int, key: np.uint64, second: int) -> int:
    """The first entry from `low` to `high` that is not before this key and second."""
    while low < high:
        middle = (low + high) >> 1
        found = np.uint64(words[_WORDS * middle])
        if found < key or (found == key and words[_WORDS * middle + _SECOND] < second):
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _count(tables: np.ndarray, key: np.uint64, end: int, spans: np.ndarray, totals: np.ndarray) -> tuple[int, int]:
    """Write a key's views and clicks before `end` to `totals`: in each span, and last in all time.

    Returns the seconds of its first and its last event. The last is `NEVER` if it has none.
    """
    first_second, last_second = end, NEVER
    for span in range(len(spans) + 1):
        totals[span, 0] = totals[span, 1] = 0
    for table in range(len(tables)):
        words = pointer_to(tables[table, 0], np.int64)
        stop, reach = _search(words, 0, tables[table, 1], key, end), 1
        if not stop or np.uint64(words[_WORDS * (stop - 1)]) != key:
            continue
        while reach < stop and np.uint64(words[_WORDS * (stop - 1 - reach)]) == key:
            reach *= 4
        first, last = _search(words, max(stop - reach, 0), stop, key, NEVER), _WORDS * (stop - 1)
        first_second = min(first_second, words[_WORDS * first + _SECOND])
        last_second = max(last_second, words[last + _SECOND])
        for span in range(len(spans) + 1):
            start = _search(words, first, stop, key, end - spans[span]) if span < len(spans) else first
            for field in range(2):
                before = words[_WORDS * (start - 1) + _VIEWS + field] if start > first else 0
                totals[span, field] += words[last + _VIEWS + field] - before
    return first_second, last_second


@kernel
def _count_rows(tables: np.ndarray, keys: np.ndarray, spans: np.ndarray, totals: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(keys)):
        _count(tables, keys[row], -NEVER, spans, totals)
        out[0, row], out[1, row] = totals[0, 0], totals[0, 1]


@kernel
def _fill(
    tables: np.ndarray,
    limits: np.ndarray,
    spans: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    seconds: np.ndarray,
    order: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
    first_column: int,
    unfilled: np.ndarray,
) -> None:
    delay, max_lag, exact_from = limits[0], limits[1], limits[2]
    width, end, prior = NUMBERS_PER_SPAN * (len(spans) + 1) + FURTHER_NUMBERS, NEVER, 0.0
    for index in range(len(order)):
        row, last_row = order[index], order[max(index - 1, 0)]
        if math.isnan(seconds[row]):
            unfilled[UNTIMED] += 1
            continue
        cutoff, is_like_last = np.int64(seconds[row]) - delay, index > 0 and seconds[row] == seconds[last_row]
        if not is_like_last:
            # The spans end with the log's latest event, so a refresh that is a little late does not empty them.
            end = _count(tables, np.uint64(0), cutoff, spans[:0], totals)[1] + 1
            prior = (totals[0, 1] + 0.5) / (totals[0, 0] + 1)
        if cutoff < exact_from or cutoff - end > max_lag:
            unfilled[TOO_OLD if cutoff < exact_from else STALE] += 1
            continue
        for counter in range(len(slots)):
            key, start = _counter_key(keys, slots, counter, row), first_column + counter * width
            if is_like_last and key == _counter_key(keys, slots, counter, last_row):  # As the user of a request is.
                for column in range(start, start + width):
                    out[row, column] = out[last_row, column]
                continue
            first_second, last_second = _count(tables, key, end, spans, totals)
            for span in range(len(spans) + 1):
                views, clicks, column = totals[span, 0], totals[span, 1], start + NUMBERS_PER_SPAN * span
                odds = (clicks / prior + PRIOR_VIEWS) / (max(views - clicks, 0) / (1 - prior) + PRIOR_VIEWS)
                out[row, column] = math.log(1 + views) if views else 0
                out[row, column + 1] = math.log(1 + clicks) if clicks else 0
                out[row, column + 2] = math.log(odds) if views else 0
            if last_second != NEVER:
                out[row, start + width - 3] = math.log(end - first_second)
                out[row, start + width - 2] = math.log(end - last_second)
            out[row, start + width - 1] = _PRESENT


class Tables:
    """Some tables, read as their sum. It keeps no state of a call, so threads can share it."""

    def __init__(self, tables: Sequence[np.ndarray], timing: Timing, exact_from: int = NEVER) -> None:
        """A row that counts up to a second before `exact_from` gets no counters."""
        self.tables, self.timing, self.exact_from = list(tables), timing, exact_from
        self._addresses = np.array([(address_of(one), len(one)) for one in self.tables], np.int64).reshape(-1, 2)
        self._limits = np.array([timing.delay, timing.max_lag, exact_from], np.int64)
        self._spans = np.array(timing.spans, np.int64)

    def __reduce__(self) -> tuple[type["Tables"], tuple[list[np.ndarray], Timing, int]]:
        return Tables, (self.tables, self.timing, self.exact_from)

    @property
    def latest_second(self) -> int:
        """Of the whole log, whose key is the first in each table."""
        own = [table["second"][: bisect_right(table["key"], 0)] for table in self.tables]
        return int(max(latest_second(np.concatenate(own)), NEVER))

    def totals(self, keys: np.ndarray) -> np.ndarray:
        """int64 [2, keys]: all the views and clicks of each."""
        out = np.empty((2, len(keys)), np.int64)
        _count_rows(self._addresses, keys, self._spans[:0], np.empty((1, 2), np.int64), out)
        return out

    def fill(self, slots: np.ndarray, keys: np.ndarray, seconds: np.ndarray, out: np.ndarray, first: int) -> list[int]:
        """Write each row's counters to `out` [rows, N], from its column `first` on, where it must hold NaN.

        Returns how many rows got none, for each reason. `slots` and `keys` are as for `write_counter_keys`.
        """
        totals, unfilled = np.empty((len(self._spans) + 1, 2), np.int64), np.zeros(3, np.int64)
        order = seconds.argsort(kind="stable")  # Rows that are close in time read entries that are close in memory.
        _fill(self._addresses, self._limits, self._spans, slots, keys, seconds, order, totals, out, first, unfilled)
        return list(unfilled.tolist())
