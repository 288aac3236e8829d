"""Linear layers. They run on the calling thread, without the GIL, which a BLAS library would not promise."""

import numpy as np

from dlrm_pipeline.base.arrays import aligned_zeros
from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.base.simd import PANEL_WIDTH, add_scaled, at, copy_scaled, rectify, tile_product
from dlrm_pipeline.serving.compiled.weights import Weights

TILE_HEIGHT = 6
# So many rows of a panel of weights stay in the first cache while all rows of the batch meet them.
_BLOCK_DEPTH = 64
_multiply_tile = tile_product(TILE_HEIGHT, PANEL_WIDTH)


def padded(width: int) -> int:
    return -(-width // PANEL_WIDTH) * PANEL_WIDTH


@kernel
def _linear(values: np.ndarray, weight: np.ndarray, bias: np.ndarray, lowest: float, out: np.ndarray) -> None:
    (rows, stride), (depth, width) = values.shape, weight.shape
    tiled = rows - rows % TILE_HEIGHT
    for row in range(rows):
        copy_scaled(at(out, row * width), at(bias, 0), width, 1)
    for first in range(0, depth if tiled else 0, _BLOCK_DEPTH):
        steps = min(_BLOCK_DEPTH, depth - first)
        for column in range(0, width, PANEL_WIDTH):
            panel = at(weight, first * width + column)
            for row in range(0, tiled, TILE_HEIGHT):
                target, source = at(out, row * width + column), at(values, row * stride + first)
                _multiply_tile(target, width, source, stride, 1, panel, width, steps, True)
    for row in range(tiled, rows):
        for step in range(depth):
            if values[row, step] != 0:
                add_scaled(at(out, row * width), at(weight, step * width), width, values[row, step])
    rectify(at(out, 0), at(out, 0), out.size, lowest)


def linear(values: np.ndarray, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> np.ndarray:
    """`values @ weight + bias`, all float32 and contiguous. Columns of `values` beyond the weight's rows are unused."""
    out = np.empty((len(values), len(bias)), np.float32)
    _linear(values, weight, bias, 0.0 if relu else -np.inf, out)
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


class MLP:
    def __init__(self, weights: Weights) -> None:
        self.layers = [Linear(layer) for layer in weights.values()]

    def __call__(self, values: np.ndarray, done: int = 0) -> np.ndarray:
        """The output, without padding. `values` is that of the first `done` layers."""
        for layer in self.layers[done:]:
            values = layer(values)
        return values[:, : self.layers[-1].outputs]
