"""The DLRM's interactions and top MLP, for rows that share some of their vectors.

A body is given the vectors `shared` [F, D], with zeros for those that differ between rows, and the numbers of the
latter as `varying`. `bind` then returns a function from those vectors alone, [rows, V, D], to the heads [rows, K].
"""

from collections.abc import Callable

import numpy as np

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.base.simd import PANEL_WIDTH, add_scaled, at, copy_scaled, tile_product
from dlrm_pipeline.serving.compiled.layers import MLP, linear, padded
from dlrm_pipeline.serving.compiled.weights import Weights

Heads = Callable[[np.ndarray], np.ndarray]
_TILE_HEIGHT = 4
_multiply_tile = tile_product(_TILE_HEIGHT, PANEL_WIDTH)


@kernel
def _dot_features(vectors: np.ndarray, passed: int, others: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    """Each row's first `passed` vectors, the products (1,0), (2,0), (2,1), ..., then each vector's with `others`.

    `work` is room for a row's vectors, for those and `others` transposed, and for all their products.
    """
    (rows, count, width), stride = vectors.shape, work.shape[1]
    columns, products, own = work[:width], work[width:-_TILE_HEIGHT], at(work, work.size - _TILE_HEIGHT * stride)
    for other in range(len(others)):
        for index in range(width):
            columns[index, count + other] = others[other, index]
    for row in range(rows):
        start, position = row * count * width, row * out.shape[1]
        copy_scaled(at(out, position), at(vectors, start), passed * width, 1)
        position += passed * width
        for vector in range(count):
            for index in range(width):
                columns[index, vector] = vectors[row, vector, index]
        for first in range(0, count, _TILE_HEIGHT):
            height = min(_TILE_HEIGHT, count - first)
            copy_scaled(own, at(vectors, start + first * width), height * width, 1)
            for column in range(0, count + len(others) if len(others) else first + height - 1, PANEL_WIDTH):
                target = at(products, first * stride + column)
                _multiply_tile(target, stride, own, width, 1, at(columns, column), stride, width, False)
        for vector in range(count):
            copy_scaled(at(out, position), at(products, vector * stride), vector, 1)
            position += vector
        for vector in range(count if len(others) else 0):
            copy_scaled(at(out, position), at(products, vector * stride + count), len(others), 1)
            position += len(others)


def dot_features(vectors: np.ndarray, passed: int, others: np.ndarray) -> np.ndarray:
    rows, count, width = vectors.shape
    out = np.empty((rows, passed * width + count * (count - 1) // 2 + count * len(others)), np.float32)
    work = np.zeros((width + count + 2 * _TILE_HEIGHT, padded(max(count + len(others), width))), np.float32)
    _dot_features(vectors, passed, others, work, out)
    return out


@kernel
def _fold_products(weight: np.ndarray, pair_rows: np.ndarray, shared: np.ndarray, out: np.ndarray) -> None:
    """A product with a shared vector is linear in the other vector, so its weights can join that vector's own."""
    width, outputs = shared.shape[1], weight.shape[1]
    for vector in range(len(pair_rows)):
        for other in range(len(shared)):
            source = at(weight, pair_rows[vector, other] * outputs)
            for index in range(width):
                add_scaled(at(out, (vector * width + index) * outputs), source, outputs, shared[other, index])


class Body:
    def __init__(self, weights: Weights, count: int, width: int) -> None:
        self.top, self.count, self.width = MLP(weights["top"]), count, width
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


class Dot(Body):
    def __init__(self, weights: Weights, count: int, width: int) -> None:
        super().__init__(weights, count, width)
        self.passed, self._no_others = weights["passed"], np.empty((0, width), np.float32)
        pairs = np.tri(count, k=-1, dtype=bool)
        self._pair_rows = np.zeros((count, count), np.int64)
        self._pair_rows[pairs] = self._pair_rows.T[pairs] = self.passed * width + np.arange(pairs.sum())

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return dot_features(vectors, self.passed, self._no_others)

    def bind(self, shared: np.ndarray, varying: np.ndarray) -> Heads:
        passed, is_shared = varying[varying < self.passed], np.ones(self.count, bool)
        is_shared[varying] = False
        pair_rows, others = self._pair_rows[varying], shared[is_shared]
        with_shared = np.ascontiguousarray(pair_rows[:, is_shared])
        rows = [self._rows_of_vectors(passed), pair_rows[:, varying][np.tri(len(varying), k=-1, dtype=bool)]]
        can_fold = len(passed) == len(varying)
        weight = self.first_layer.weight[np.concatenate(rows if can_fold else [*rows, with_shared.ravel()])]
        if can_fold:
            _fold_products(self.first_layer.weight, with_shared, others, weight)
            others = self._no_others
        return self._with_first_layer(weight, shared, lambda vectors: dot_features(vectors, len(passed), others))


class Cross(Body):
    """Every feature depends on every vector, so there is nothing to compute once."""

    def __init__(self, weights: Weights, count: int, width: int) -> None:
        super().__init__(weights, count, width)
        self.layers = [MLP(layer) for layer in weights["cross"].values()]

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


def build_body(weights: Weights, count: int, width: int) -> Body:
    kind = Dot if "passed" in weights else Cross if "cross" in weights else Body
    return kind(weights, count, width)
