"""`NumericInput` and `ClickStatistics`. A value that equals the previous row's is not computed again."""

import math
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import inline, kernel
from dlrm_pipeline.serving.compiled.weights import Weights


class KeyTable(NamedTuple):
    keys: np.ndarray
    slots: np.ndarray
    primes: np.ndarray


@inline
def _entry(keys: np.ndarray, slots: np.ndarray, primes: np.ndarray, key: int) -> int:
    entry = slots[np.uint64(key) % np.uint64(primes[0])]
    if keys[entry] != key:
        entry = slots[np.uint64(key) % np.uint64(primes[1]) + np.uint64(primes[0])]
    return entry if keys[entry] == key else 0


@inline
def _value_code(value: np.float32, prime: int) -> int:
    if math.isnan(value):
        return 0
    value = min(max(value, np.float32(-(2.0**51))), np.float32(2.0**51))
    whole = np.int64(value)
    return int((whole * 1024 + np.int64((value - np.float32(whole)) * np.float32(2.0**60))) % prime + 1)


@kernel
def _transform(
    dense: np.ndarray, logged: np.ndarray, mean: np.ndarray, scale: np.ndarray, limit: float, out: np.ndarray
) -> None:
    """A `limit` of 0 stands for the reference's transform, which is neither scaled nor clipped."""
    for row in range(len(dense)):
        for column in range(len(mean)):
            value = dense[row, column]
            if math.isnan(value):
                out[row, column] = 0
            elif row and value == dense[row - 1, column]:
                out[row, column] = out[row - 1, column]
            else:
                if not logged[column]:
                    value = math.asinh(value) if limit else math.log(max(value, np.float32(0)) + np.float32(1))
                out[row, column] = min(max((value - mean[column]) * scale[column], -limit), limit) if limit else value


@kernel
def _buckets(
    dense: np.ndarray,
    edges: np.ndarray,
    keys: np.ndarray,
    slots: np.ndarray,
    primes: np.ndarray,
    code_bits: int,
    code_prime: int,
    out: np.ndarray,
) -> None:
    columns, buckets = edges.shape
    for row in range(len(dense)):
        for column in range(columns):
            value = dense[row, column]
            if row and value == dense[row - 1, column]:
                out[row, column] = out[row - 1, column]
                continue
            entry = _entry(keys, slots, primes, _value_code(value, code_prime) + (column << code_bits))
            if entry:
                out[row, column] = columns * (buckets + 1) - 1 + entry
            else:
                bucket = 0
                for edge in range(buckets):
                    bucket += value >= edges[column, edge]
                out[row, column] = column * (buckets + 1) + bucket


class Numbers:
    def __init__(self, weights: Weights) -> None:
        self.count, self.edges = len(weights["mean"]), weights["edges"]
        self._transform = weights["logged"], weights["mean"], weights["scale"], float(weights["limit"])
        self._values = *KeyTable(**weights["values"]), weights["code_bits"], weights["code_prime"]

    def transform(self, dense: np.ndarray, out: np.ndarray) -> None:
        """Fill the first columns of `out`."""
        _transform(dense, *self._transform, out)

    def buckets(self, dense: np.ndarray) -> np.ndarray:
        out = np.empty((len(dense), self.count), np.int32)
        _buckets(dense, self.edges, *self._values, out)
        return out


@kernel
def _statistics(
    dense: np.ndarray,
    sparse: np.ndarray,
    columns: np.ndarray,
    keys: np.ndarray,
    slots: np.ndarray,
    primes: np.ndarray,
    totals: np.ndarray,
    count_center: np.ndarray,
    least_rows: np.ndarray,
    code_bits: int,
    code_prime: int,
    prior_rows: float,
    out: np.ndarray,
) -> None:
    """`columns` [P, 2] counts through the columns of `dense` and then those of `sparse`, with -1 for none."""
    prior, numbers = (totals[-1, 1] + 0.5) / (totals[-1, 0] + 1), dense.shape[1]
    for statistic in range(len(columns)):
        previous, log_odds, log_count = -1, 0.0, 0.0
        for row in range(len(dense)):
            key = statistic
            for side in range(2):
                column, code = columns[statistic, side], 0
                if column >= numbers:
                    code = sparse[row, column - numbers]
                    code = code if code < code_prime else code % code_prime
                elif column >= 0:
                    code = _value_code(dense[row, column], code_prime)
                key = (key << code_bits) + code
            if key != previous:
                entry = _entry(keys, slots, primes, key)
                rows, clicks = totals[entry, 0], totals[entry, 1]
                log_odds = math.log((clicks / prior + prior_rows) / ((rows - clicks) / (1 - prior) + prior_rows))
                log_count = (math.log(max(rows, least_rows[statistic]) + 1) - count_center[statistic]) / 2
                previous = key
            out[row, statistic], out[row, len(columns) + statistic] = log_odds, log_count


class Statistics:
    def __init__(self, weights: Weights) -> None:
        self.columns = weights["columns"]
        constants = weights["code_bits"], weights["code_prime"], weights["prior_rows"]
        counts = weights["totals"], weights["count_center"], weights["least_rows"]
        self._tables = *KeyTable(**weights["table"]), *counts, *constants

    def __call__(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        out = np.empty((len(dense), 2 * len(self.columns)), np.float32)
        _statistics(dense, sparse, self.columns, *self._tables, out)
        return out
