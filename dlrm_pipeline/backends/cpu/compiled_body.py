"""The layers and the interaction of a DLRM that scores a request, whose rows share some of their vectors.

`bind` takes the vectors `shared` [F, D], with zeros for those that differ between rows, and the numbers of the latter.
It returns a function from those vectors alone, [rows, V, D], to the heads [rows, K].
"""

from collections.abc import Callable

import numpy as np

from dlrm_pipeline.backends.cpu.dot_products import dot_features
from dlrm_pipeline.backends.cpu.products import linear_layer
from dlrm_pipeline.backends.cpu.weights_file import Weights
from dlrm_pipeline.base.arrays import aligned_zeros, round_up
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.simd import PANEL_WIDTH, add_scaled, at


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
