"""Ids to vectors in a request, and the attention over a history's items.

The tables are read where they are, in a model's memory or in a mapped file.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.backends.cpu.inputs import capped_id, count_items
from dlrm_pipeline.backends.cpu.weights_file import TableRows, Weights
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import address_of, pointer_to, prefetch
from dlrm_pipeline.jit.simd import add_scaled, at

_LOOKAHEAD = 8
_ADDRESSES = ("values", "scales", "remainders", "remainder_scales", "has_row", "projection")
_TABLE = np.dtype([(name, np.int64) for name in (*_ADDRESSES, "width", "ids", "wraps", "collisions")])
LIST = np.dtype([(name, np.int64) for name in ("vector", "table", "start", "length")])
"""The mean of a table's rows for the ids in `length` slots from `start` is added to the vector of that number."""


@inline
def _id_with_row(table: Any, number: int) -> int:
    number = capped_id(number, table.ids, table.wraps != 0)
    return RARE_ID if table.has_row and not pointer_to(table.has_row, np.uint8)[number] else number


@inline
def _element(values: int, scales: int, row: int, width: int, index: int) -> Any:
    if scales:
        return np.float32(pointer_to(values, np.int8)[row * width + index]) * pointer_to(scales, np.float32)[row]
    return pointer_to(values, np.float32)[row * width + index]


@inline
def _add_row(target: Any, width: int, table: Any, number: int, share: np.float32) -> None:
    if not (table.scales or table.remainders or table.projection):
        add_scaled(target, at(pointer_to(table.values, np.float32), number * width), width, share)
        return
    quotient, remainder = divmod(number, table.collisions)
    for index in range(table.width):
        value = share * _element(table.values, table.scales, quotient, table.width, index)
        if table.remainders:
            value *= _element(table.remainders, table.remainder_scales, remainder, table.width, index)
        if table.projection:
            add_scaled(target, at(pointer_to(table.projection, np.float32), index * width), width, value)
        else:
            target[index] += value


@kernel
def _embed(ids: np.ndarray, lists: np.ndarray, tables: np.ndarray, out: np.ndarray) -> None:

    rows, count, width = out.shape
    for number in range(len(lists)):
        items = lists[number]
        table = tables[items.table]
        for row in range(rows):
            upcoming = min(ids[min(row + _LOOKAHEAD, rows - 1), items.start], table.ids - 1)
            prefetch(pointer_to(table.values, np.int8), upcoming * table.width * (1 if table.scales else 4))
            filled = count_items(at(ids, row * ids.shape[1] + items.start), items.length)
            target = at(out, (row * count + items.vector) * width)
            for slot in range(items.start, items.start + items.length):
                if slot == items.start or ids[row, slot] != MISSING_ID:
                    _add_row(target, width, table, _id_with_row(table, ids[row, slot]), np.float32(1 / filled))


class Tables:
    def __init__(self, weights: Weights, stored: Sequence[TableRows], width: int) -> None:
        """Each table of `weights` names one of `stored`, and its first row in that."""
        self.width, self._arrays = width, list[np.ndarray | None]()
        self._tables = np.array([self._record(table, stored) for table in weights.values()], _TABLE)

    def _record(self, table: Weights, stored: Sequence[TableRows]) -> tuple[int, ...]:
        def rows(place: Weights) -> list[np.ndarray | None]:
            first, stop = place["first"], place["first"] + place["rows"]
            if stop > len(stored[place["stored"]].values):
                raise ValueError("a table lies beyond the stored rows")
            return [None if part is None else part[first:stop] for part in stored[place["stored"]]]

        remainders = table.get("remainders")
        arrays = [*rows(table["place"]), *(rows(remainders) if remainders else (None, None))]
        arrays += [table.get("has_row"), table.get("projection")]
        self._arrays += arrays
        width = stored[table["place"]["stored"]].values.shape[1]
        return *map(address_of, arrays), width, table["ids"], table["wraps"], remainders["rows"] if remainders else 1

    def embed(self, ids: np.ndarray, lists: np.ndarray) -> np.ndarray:
        """[rows, vectors, D], for int32 ids and an array of `LIST` that ends with the last vector."""
        out = np.zeros((len(ids), lists["vector"][-1] + 1, self.width), np.float32)
        _embed(ids, lists, self._tables, out)
        return out


def as_lists(rows: np.ndarray) -> np.ndarray:
    """int64 [lists, 4] to an array of `LIST`."""
    return np.ascontiguousarray(rows, np.int64).view(LIST)[:, 0]


@kernel
def _attend(
    candidates: np.ndarray,
    items: np.ndarray,
    ids: np.ndarray,
    by_age: np.ndarray,
    sharpness: float,
    work: np.ndarray,
    out: np.ndarray,
    mean_matches: np.ndarray,
) -> None:
    (histories, length, width), matches, scores = items.shape, work[0], work[1]
    for row in range(len(candidates)):
        history, present, highest = min(row, histories - 1), 0, np.float32(0)
        for item in range(length):
            matches[item] = 0
            present += ids[history, item] != MISSING_ID
        for index in range(width):
            for item in range(length):
                matches[item] += candidates[row, 0, index] * items[history, item, index]
        for item in range(length):
            score = matches[item] * sharpness + by_age[max(present - 1 - item, 0)]
            scores[item] = score if ids[history, item] != MISSING_ID else -np.inf
            highest = max(highest, scores[item])
        total = math.exp(-highest)  # The entry for no item has the score 0.
        for item in range(length):
            scores[item] = math.exp(scores[item] - highest)
            total += scores[item]
        for item in range(length):
            weight = scores[item] / total
            add_scaled(at(out, 2 * row * width), at(items, (history * length + item) * width), width, weight)
            mean_matches[row, 0] += weight * matches[item]
        for index in range(width):
            out[row, 1, index] = out[row, 0, index] * candidates[row, 0, index]


def attend(
    candidates: np.ndarray, items: np.ndarray, ids: np.ndarray, by_age: np.ndarray, sharpness: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two vectors [rows, 2, D] and the weighted match [rows, 1] of `candidates` [rows, 1, D].

    `items` [rows, L, D] and their `ids` [rows, L] may have a single row, which all candidates then share.
    """
    rows, _, width = candidates.shape
    out, matches = np.zeros((rows, 2, width), np.float32), np.zeros((rows, 1), np.float32)
    _attend(candidates, items, ids, by_age, sharpness, np.empty((2, len(by_age)), np.float32), out, matches)
    return out, matches
