"""A batch's stored values to table rows and the bottom MLP's input, one row at a time.

These are the compiled forms of `Network.table_indices` and `Network.bottom_input`, and read the same buffers.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dlrm_pipeline.base.compiled import inline
from dlrm_pipeline.base.simd import Pointer, at
from dlrm_pipeline.model.key_table import CODE_BITS, CODE_PRIME, KeyTable
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.numeric import CLIP_DEVIATIONS
from dlrm_pipeline.model.statistics.tables import FOLD_PRIME, FOLD_SHIFT, PRIOR_ROWS, ClickStatistics
from dlrm_pipeline.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.storage.folds import FOLDS

HASHED_FOLD = -1
"""In place of the fold of a row whose values decide it."""


class Keys(NamedTuple):
    """A `KeyTable`."""

    keys: np.ndarray
    slots: np.ndarray
    first_prime: int
    second_prime: int


class Ids(NamedTuple):
    """The buffers of `Embeddings`."""

    caps: np.ndarray
    hashed: bool
    first_ids: np.ndarray
    has_row: np.ndarray
    """Empty where every id below the cap has a row."""
    offsets: np.ndarray


class Numbers(NamedTuple):
    """The buffers of `NumericInput`."""

    standard: bool
    logged: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    edges: np.ndarray
    frequent_values: Keys


class Statistics(NamedTuple):
    """The buffers of `ClickStatistics`. A model with none has no `columns`."""

    code_slots: np.ndarray
    multipliers: np.ndarray
    columns: np.ndarray
    count_center: np.ndarray
    table: Keys
    other_folds: np.ndarray


class Encoding(NamedTuple):
    ids: Ids
    numbers: Numbers
    statistics: Statistics

    @classmethod
    def of(cls, model: Network) -> "Encoding":
        return cls(_ids_of(model), _numbers_of(model), _statistics_of(model.statistics))


def _array(tensor: Tensor | None, dtype: type, dimensions: int = 1) -> np.ndarray:
    """Absent parts become empty arrays of the same type, so that all models share one compiled step."""
    return np.zeros((0,) * dimensions, dtype) if tensor is None else np.ascontiguousarray(tensor.numpy(), dtype)


def _keys_of(table: KeyTable | None) -> Keys:
    table = table or KeyTable(0)
    return Keys(_array(table.keys, np.int64), _array(table.slots, np.int32), *table.primes.tolist())


def _ids_of(model: Network) -> Ids:
    embeddings = model.embeddings
    return Ids(
        _array(embeddings.caps, np.int64),
        bool(model.encoder.hash_size),
        _array(embeddings.first_ids, np.int64),
        _array(embeddings.has_row, np.bool_),
        _array(embeddings.groups[0].offsets, np.int64),
    )


def _numbers_of(model: Network) -> Numbers:
    numeric = model.numeric
    mean, scale, edges = (_array(buffer, np.float32) for buffer in (numeric.mean, numeric.scale, numeric.edges))
    logged = _array(numeric.logged, np.bool_)
    return Numbers(numeric.standard, logged, mean, scale, edges, _keys_of(numeric.frequent_values))


def _statistics_of(module: ClickStatistics | None) -> Statistics:
    return Statistics(
        _array(module.codes.slots if module else None, np.int64),
        _array(module.codes.multipliers if module else None, np.int64),
        _array(module.columns if module else None, np.int64, dimensions=2),
        _array(module.count_center if module else None, np.float32),
        _keys_of(module.table if module else None),
        _array(module.out_of_fold_totals() if module else None, np.float32, dimensions=2),
    )


@inline
def _find(table: Keys, key: int) -> int:
    first = at(table.slots, np.int64(np.uint64(key) % np.uint64(table.first_prime)))[0]
    second = at(table.slots, np.int64(np.uint64(key) % np.uint64(table.second_prime)) + table.first_prime)[0]
    return int(first * (at(table.keys, first)[0] == key) | second * (at(table.keys, second)[0] == key))


@inline
def _value_code(value: Any) -> int:
    if math.isnan(value):
        return 0
    clamped = min(max(np.float64(value), -(2.0**51)), 2.0**51)
    whole = np.int64(clamped)
    return int((whole * 1024 + np.int64((clamped - whole) * 2.0**60)) % CODE_PRIME + 1)


@inline
def id_row(ids: Ids, slot: int, value: int) -> int:
    cap = at(ids.caps, slot)[0]
    if ids.hashed and value >= cap:
        value = FIRST_ID + (value - FIRST_ID) % (cap - FIRST_ID)
    value = value if value < cap else RARE_ID
    if len(ids.has_row) and not ids.has_row[value + ids.first_ids[slot]]:
        value = RARE_ID
    return int(at(ids.offsets, slot)[0] + value)


@inline
def bucket_row(numbers: Numbers, column: int, value: Any) -> int:
    """Within the table of buckets."""
    columns, buckets = numbers.edges.shape
    edges, reached, remaining = at(numbers.edges, column * buckets), 0, buckets
    while remaining > 1:  # A binary search with no branch on the value.
        half = remaining >> 1
        reached += half * (value >= edges[reached + half])
        remaining -= half
    row = column * (buckets + 1) + reached + (value >= edges[reached])
    if len(numbers.frequent_values.keys) == 1:
        return int(row)
    entry = _find(numbers.frequent_values, _value_code(value) + (column << CODE_BITS))
    return int(columns * (buckets + 1) + entry - 1 if entry else row)


@inline
def transformed(numbers: Numbers, column: int, value: Any) -> Any:
    if math.isnan(value):
        return np.float32(0)
    if numbers.logged[column]:
        logarithm = value
    elif numbers.standard:  # The C library's asinh takes several times as long as its log.
        size = abs(np.float64(value))
        logarithm = np.float32(math.copysign(size if size < 1e-4 else math.log(size + math.sqrt(size**2 + 1)), value))
    else:
        logarithm = math.log(max(value, np.float32(0)) + np.float32(1))
    if not numbers.standard:
        return logarithm
    limit = np.float32(CLIP_DEVIATIONS)
    return min(max((logarithm - at(numbers.mean, column)[0]) * at(numbers.scale, column)[0], -limit), limit)


@inline
def write_statistics(
    statistics: Statistics, dense: Pointer, sparse: Pointer, fold: int, codes: np.ndarray, out: Pointer
) -> None:
    """The row's out-of-fold log odds, then its log counts. `codes` is scratch space, and its last entry stays 0."""
    numbers, count, mixed = len(codes) - 1 - len(statistics.code_slots), statistics.columns.shape[1], 0
    for column in range(len(codes) - 1):
        if column < numbers:
            codes[column] = _value_code(dense[column])
        else:
            codes[column] = sparse[statistics.code_slots[column - numbers]] % CODE_PRIME
        mixed += codes[column] * statistics.multipliers[column]
    if fold == HASHED_FOLD:
        mixed %= FOLD_PRIME
        fold = mixed * (mixed + FOLD_SHIFT) % FOLD_PRIME % FOLDS
    for number in range(count):  # A loop of lookups alone, so that their cache misses overlap.
        first, second = codes[statistics.columns[0, number]], codes[statistics.columns[1, number]]
        entry = _find(statistics.table, (number << 2 * CODE_BITS) + (first << CODE_BITS) + second)
        totals = at(statistics.other_folds, 2 * (entry * FOLDS + fold))
        out[count + number], out[number] = totals[0], totals[1]
    overall = at(statistics.other_folds, 2 * (len(statistics.other_folds) - FOLDS + fold))
    prior = (overall[1] + 0.5) / (overall[0] + 1)
    for number in range(count):
        rows, clicks = out[count + number], out[number]
        out[number] = math.log(np.float32((clicks / prior + PRIOR_ROWS) / ((rows - clicks) / (1 - prior) + PRIOR_ROWS)))
        out[count + number] = (math.log(rows + np.float32(1)) - statistics.count_center[number]) / 2
