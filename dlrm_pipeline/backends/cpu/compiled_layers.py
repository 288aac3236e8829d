"""The layers of a DLRM that scores a request: its tables, the attention over a history, its interaction and its MLPs.

The tables are read where they are, in a model's memory or in a mapped file.

`bind` takes the vectors `shared` [F, D], with zeros for those that differ between rows, and the numbers of the latter.
It returns a function from those vectors alone, [rows, V, D], to the heads [rows, K].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.backends.cpu.inputs import capped_id, count_items
from dlrm_pipeline.backends.cpu.products import dot_features, linear_layer
from dlrm_pipeline.backends.cpu.weights_file import TableRows, Weights
from dlrm_pipeline.base.arrays import aligned_zeros, round_up
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import address_of, pointer_to, prefetch
from dlrm_pipeline.jit.simd import PANEL_WIDTH, add_scaled, at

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


def padded(width: int) -> int:
    return round_up(width, PANEL_WIDTH)


def linear(values: np.ndarray, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> np.ndarray:
    """`values @ weight + bias`, all float32 and contiguous. Columns of `values` beyond the weight's rows are unused."""
    out = np.empty((len(values), len(bias)), np.float32)
    linear_layer(values, weight, bias, 0.0 if relu else -np.inf, out)
    return out


class Linear:
    """`weight` is [inputs, outputs]. The outputs are padded with zeros to whole panels."""

    def __init__(self, weights: Weights) -> None:
        inputs, self.outputs = weights["weight"].shape
        self.weight, self.bias = aligned_zeros(inputs, padded(self.outputs)), aligned_zeros(padded(self.outputs))
        self.weight[:, : self.outputs], self.bias[: self.outputs] = weights["weight"], weights["bias"]
        self.relu = bool(weights["relu"])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return linear(values, self.weight, self.bias, self.relu)


class CompiledMLP:
    def __init__(self, weights: Weights) -> None:
        self.layers = [Linear(layer) for layer in weights.values()]

    def __call__(self, values: np.ndarray, done: int = 0) -> np.ndarray:
        """The output, without padding. `values` is that of the first `done` layers."""
        for layer in self.layers[done:]:
            values = layer(values)
        return values[:, : self.layers[-1].outputs]


Heads = Callable[[np.ndarray], np.ndarray]


@kernel
def _fold_products(weight: np.ndarray, pair_rows: np.ndarray, shared: np.ndarray, out: np.ndarray) -> None:
    """A product with a shared vector is linear in the other vector, so its weights can join that vector's own."""
    width, outputs = shared.shape[1], weight.shape[1]
    for vector in range(len(pair_rows)):
        for other in range(len(shared)):
            source = at(weight, pair_rows[vector, other] * outputs)
            for index in range(width):
                add_scaled(at(out, (vector * width + index) * outputs), source, outputs, shared[other, index])


class CompiledBody:
    def __init__(self, weights: Weights, count: int, width: int) -> None:
        self.top, self.count, self.width = CompiledMLP(weights["top"]), count, width
        self.first_layer = self.top.layers[0]

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """The heads of rows that share nothing."""
        return self.top(self.features(vectors))

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return vectors.reshape(len(vectors), -1)

    def bind(self, shared: np.ndarray, varying: np.ndarray) -> Heads:
        weight = self.first_layer.weight[self._rows_of_vectors(varying)]
        return self._with_first_layer(weight, shared, self.features)

    def _rows_of_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors[:, None] * self.width + np.arange(self.width)).ravel()

    def _with_first_layer(self, weight: np.ndarray, shared: np.ndarray, features: Heads) -> Heads:
        """The shared vectors' part of the first layer becomes its bias."""
        first = self.first_layer
        bias = linear(self.features(shared[None]), first.weight, first.bias)[0]
        return lambda vectors: self.top(linear(features(vectors), weight, bias, first.relu), done=1)


class CompiledDot(CompiledBody):
    def __init__(self, weights: Weights, count: int, width: int) -> None:
        super().__init__(weights, count, width)
        self.passed = weights["passed"]
        pairs = np.tri(count, k=-1, dtype=bool)
        self._pair_rows = np.zeros((count, count), np.int64)
        self._pair_rows[pairs] = self._pair_rows.T[pairs] = self.passed * width + np.arange(pairs.sum())

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return dot_features(vectors, self.passed)

    def bind(self, shared: np.ndarray, varying: np.ndarray) -> Heads:
        passed, is_shared = varying[varying < self.passed], np.ones(self.count, bool)
        is_shared[varying] = False
        pair_rows, others = self._pair_rows[varying], shared[is_shared]
        with_shared = np.ascontiguousarray(pair_rows[:, is_shared])
        rows = [self._rows_of_vectors(passed), pair_rows[:, varying][np.tri(len(varying), k=-1, dtype=bool)]]
        if len(passed) == len(varying):
            weight = self.first_layer.weight[np.concatenate(rows)]
            _fold_products(self.first_layer.weight, with_shared, others, weight)
            return self._with_first_layer(weight, shared, lambda vectors: dot_features(vectors, len(passed)))
        by_others = Linear({"weight": others.T, "bias": np.zeros(len(others)), "relu": False})

        def features(vectors: np.ndarray) -> np.ndarray:
            products = by_others(vectors.reshape(-1, self.width))[:, : len(others)].reshape(len(vectors), -1)
            return np.concatenate([products, dot_features(vectors, len(passed))], 1)

        weight = self.first_layer.weight[np.concatenate([with_shared.ravel(), *rows])]
        return self._with_first_layer(weight, shared, features)


class CompiledCross(CompiledBody):
    """Every feature depends on every vector, so there is nothing to compute once."""

    def __init__(self, weights: Weights, count: int, width: int) -> None:
        super().__init__(weights, count, width)
        self.layers = [CompiledMLP(layer) for layer in weights["cross"].values()]

    def features(self, vectors: np.ndarray) -> np.ndarray:
        first = crossed = vectors.reshape(len(vectors), -1)
        for layer in self.layers:
            crossed = crossed + first * layer(crossed)
        return crossed

    def bind(self, shared: np.ndarray, varying: np.ndarray) -> Heads:
        def heads(own: np.ndarray) -> np.ndarray:
            vectors = np.repeat(shared[None], len(own), 0)
            vectors[:, varying] = own
            return self(vectors)

        return heads


def build_body(weights: Weights, count: int, width: int) -> CompiledBody:
    kind = CompiledDot if "passed" in weights else CompiledCross if "cross" in weights else CompiledBody
    return kind(weights, count, width)
