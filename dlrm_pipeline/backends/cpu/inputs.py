"""From a row's stored values to its rows of the tables and to the bottom MLP's input.

These restate `Embeddings.table_indices`, `NumericInput` and `ClickStatistics`. Each record is made from the weights
that `conversion.py` gives.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.weights_file import Weights
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import Pointer, at
from dlrm_pipeline.model.constants import CODE_BITS, CODE_PRIME, FOLD_PRIME, FOLD_SHIFT, PRIOR_ROWS
from dlrm_pipeline.storage.folds import FOLDS

HASHED_FOLD = -1
"""In place of the fold of a row whose values decide it."""


class Keys(NamedTuple):
    """A `KeyTable`."""

    keys: np.ndarray
    slots: np.ndarray
    primes: np.ndarray


class Numbers(NamedTuple):
    """A `NumericInput`."""

    logged: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    limit: float
    """Of a standardised value. 0 stands for the reference's transform, which is neither scaled nor clipped."""
    edges: np.ndarray
    frequent_values: Keys

    @classmethod
    def of(cls, weights: Weights) -> "Numbers":
        scales = weights["logged"], weights["mean"], weights["scale"], float(weights["limit"])
        return cls(*scales, weights["edges"], Keys(**weights["values"]))


class Statistics(NamedTuple):
    """A `ClickStatistics`."""

    columns: np.ndarray
    """[P, 2]. It counts through the columns of `dense` and then those of `sparse`, with -1 for none."""
    table: Keys
    totals: np.ndarray
    """The rows and clicks of each entry, and last of all rows. In training, each entry has them for each fold."""
    count_center: np.ndarray
    least_rows: np.ndarray

    @classmethod
    def of(cls, weights: Weights) -> "Statistics":
        counts = weights["totals"], weights["count_center"], weights["least_rows"]
        return cls(weights["columns"], Keys(**weights["table"]), *counts)


@inline
def _find(table: Keys, key: int) -> int:
    first = at(table.slots, np.int64(np.uint64(key) % np.uint64(table.primes[0])))[0]
    second = at(table.slots, np.int64(np.uint64(key) % np.uint64(table.primes[1])) + table.primes[0])[0]
    return int(first * (at(table.keys, first)[0] == key) | second * (at(table.keys, second)[0] == key))


@inline
def capped_id(number: int, cap: int, wraps: bool) -> int:
    """An id beyond its table is rare. Hashed ids have no rare one, so they wrap around."""
    if wraps and number >= cap:
        number = FIRST_ID + (number - FIRST_ID) % (cap - FIRST_ID)
    return number if number < cap else RARE_ID


@inline
def count_items(ids: Pointer, length: int) -> int:
    """How many slots a list's mean is taken over. The first always counts, so an empty list reads the missing id."""
    count = 1
    for slot in range(1, length):
        count += ids[slot] != MISSING_ID
    return count


@inline
def _value_code(value: Any) -> int:
    if math.isnan(value):
        return 0
    clamped = min(max(np.float64(value), -(2.0**51)), 2.0**51)
    whole = np.int64(clamped)
    return int((whole * 1024 + np.int64((clamped - whole) * 2.0**60)) % CODE_PRIME + 1)


@inline
def _quantile_row(numbers: Numbers, column: int, value: Any) -> int:
    buckets = numbers.edges.shape[1]
    edges, reached, remaining = at(numbers.edges, column * buckets), 0, buckets
    while remaining > 1:  # A binary search with no branch on the value.
        half = remaining >> 1
        reached += half * (value >= edges[reached + half])
        remaining -= half
    return int(column * (buckets + 1) + reached + (value >= edges[reached]))


@inline
def bucket_row(numbers: Numbers, column: int, value: Any) -> int:
    """A number's row in the table of buckets: its own if it is frequent, and else that of its quantile."""
    columns, buckets = numbers.edges.shape
    has_frequent_values = len(numbers.frequent_values.keys) > 1
    entry = _find(numbers.frequent_values, _value_code(value) + (column << CODE_BITS)) if has_frequent_values else 0
    return int(columns * (buckets + 1) + entry - 1 if entry else _quantile_row(numbers, column, value))


@inline
def transformed(numbers: Numbers, column: int, value: Any) -> Any:
    if math.isnan(value):
        return np.float32(0)
    if numbers.logged[column]:
        logarithm = value
    elif numbers.limit:  # The C library's asinh takes several times as long as its log.
        size = abs(np.float64(value))
        logarithm = np.float32(math.copysign(size if size < 1e-4 else math.log(size + math.sqrt(size**2 + 1)), value))
    else:
        logarithm = math.log(max(value, np.float32(0)) + np.float32(1))
    if not numbers.limit:
        return logarithm
    limit = np.float32(numbers.limit)
    return min(max((logarithm - at(numbers.mean, column)[0]) * at(numbers.scale, column)[0], -limit), limit)


@inline
def _column_code(dense: Pointer, sparse: Pointer, numbers: int, column: int) -> int:
    if column >= numbers:
        return int(sparse[column - numbers] % CODE_PRIME)
    return _value_code(dense[column]) if column >= 0 else 0


@inline
def _statistic_key(number: int, first_code: int, second_code: int) -> int:
    return (number << 2 * CODE_BITS) + (first_code << CODE_BITS) + second_code


@inline
def _log_odds(rows: Any, clicks: Any, overall: Pointer) -> Any:
    prior = (overall[1] + 0.5) / (overall[0] + 1)
    return math.log(np.float32((clicks / prior + PRIOR_ROWS) / ((rows - clicks) / (1 - prior) + PRIOR_ROWS)))


@inline
def _log_count(statistics: Statistics, number: int, rows: Any) -> Any:
    return (math.log(rows + np.float32(1)) - statistics.count_center[number]) / 2


@inline
def write_training_statistics(
    statistics: Statistics,
    hashed: np.ndarray,
    dense: Pointer,
    sparse: Pointer,
    numbers: int,
    fold: int,
    codes: np.ndarray,
    out: Pointer,
) -> None:
    """One row's log odds, then its log counts, from the folds that it may read.

    `hashed` [columns, 2] holds each column that has a code, with its multiplier in the hash of a fold. `codes` is
    scratch space with an entry for every column, and a last one that stays 0.
    """
    count, mixed = len(statistics.columns), 0
    for index in range(len(hashed)):
        codes[hashed[index, 0]] = _column_code(dense, sparse, numbers, hashed[index, 0])
        mixed += codes[hashed[index, 0]] * hashed[index, 1]
    if fold == HASHED_FOLD:
        mixed %= FOLD_PRIME
        fold = mixed * (mixed + FOLD_SHIFT) % FOLD_PRIME % FOLDS
    for number in range(count):  # This loop only looks up, so that its cache misses overlap.
        key = _statistic_key(number, codes[statistics.columns[number, 0]], codes[statistics.columns[number, 1]])
        totals = at(statistics.totals, 2 * (_find(statistics.table, key) * FOLDS + fold))
        out[count + number], out[number] = totals[0], totals[1]
    overall = at(statistics.totals, 2 * (len(statistics.totals) - FOLDS + fold))
    for number in range(count):
        rows, clicks = out[count + number], out[number]
        out[number], out[count + number] = _log_odds(rows, clicks, overall), _log_count(statistics, number, rows)


# The rows of a request share many values, so the three loops below skip a value that equals the previous row's.


@kernel
def transform_rows(numbers: Numbers, dense: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(dense)):
        for column in range(len(numbers.mean)):
            is_repeated = row > 0 and dense[row, column] == dense[row - 1, column]
            out[row, column] = out[row - 1, column] if is_repeated else transformed(numbers, column, dense[row, column])


@kernel
def bucket_rows(numbers: Numbers, dense: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(dense)):
        for column in range(len(numbers.edges)):
            is_repeated = row > 0 and dense[row, column] == dense[row - 1, column]
            out[row, column] = out[row - 1, column] if is_repeated else bucket_row(numbers, column, dense[row, column])


@kernel
def write_scoring_statistics(statistics: Statistics, dense: np.ndarray, sparse: np.ndarray, out: np.ndarray) -> None:
    count, numbers, overall = len(statistics.columns), dense.shape[1], at(statistics.totals, statistics.totals.size - 2)
    for number in range(count):
        previous, log_odds, log_count = -1, np.float32(0), 0.0
        for row in range(len(dense)):
            values, ids = at(dense, row * numbers), at(sparse, row * sparse.shape[1])
            first = _column_code(values, ids, numbers, statistics.columns[number, 0])
            key = _statistic_key(number, first, _column_code(values, ids, numbers, statistics.columns[number, 1]))
            if key != previous:
                totals, previous = at(statistics.totals, 2 * _find(statistics.table, key)), key
                log_odds = _log_odds(totals[0], totals[1], overall)
                log_count = _log_count(statistics, number, max(totals[0], statistics.least_rows[number]))
            out[row, number], out[row, count + number] = log_odds, log_count
