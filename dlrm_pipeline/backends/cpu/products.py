"""Matrix products for a few dozen rows, and the dot interaction. They run on the calling thread, without the GIL.

A BLAS library copies both operands into its own layout on every call, which for so few rows costs a good part of the
product itself. Here training lays the weights out once for each step, and activations are read where they are.
"""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import aligned_zeros, round_up
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import (
    LANES,
    PANEL_WIDTH,
    Pointer,
    add_scaled,
    at,
    copy_scaled,
    rectify,
    tile_product,
    transpose_block,
)

Rows = tuple[Pointer, int]
"""A matrix: its first element, and the stride of its rows."""
Shape = tuple[int, int, int]
"""Of a product: its rows, its columns and its depth. Columns are rounded up to whole panels."""

TILE_HEIGHT = 6
SPARE_ROWS = 3
"""A product may read and write so many rows beyond the last."""
# A panel of the right operand of this depth takes 16 KB, and stays in the first cache while all rows meet it.
_MAX_DEPTH = 4096 // PANEL_WIDTH

# The rows of a plain matrix lie further apart, and fall on fewer cache sets.
_MAX_DEPTH_IN_PLACE = 64
_six_rows, _four_rows = tile_product(TILE_HEIGHT, PANEL_WIDTH), tile_product(4, PANEL_WIDTH)


@inline
def _multiply(
    out: Rows,
    left: tuple[Pointer, int, int],
    right: tuple[Pointer, int, int],
    shape: Shape,
    accumulate: bool,
    max_depth: int,
) -> None:
    """`left` comes with the strides of its rows and its depth, and `right` with those of its panels and its depth."""
    (rows, columns, depth), (out_start, out_stride) = shape, out
    (left_start, left_stride, left_step), (right_start, panel_stride, right_step) = left, right
    blocks = (depth + max_depth - 1) // max_depth
    for block in range(blocks):
        first = depth * block // blocks
        steps, adds = depth * (block + 1) // blocks - first, accumulate or block > 0
        for panel in range((columns + PANEL_WIDTH - 1) // PANEL_WIDTH):
            panel_start, row = at(right_start, panel * panel_stride + first * right_step), 0
            while row < rows:
                target = at(out_start, row * out_stride + panel * PANEL_WIDTH)
                source = at(left_start, row * left_stride + first * left_step)
                if rows - row <= 4 or TILE_HEIGHT < rows - row <= 8:
                    _four_rows(target, out_stride, source, left_stride, left_step, panel_start, right_step, steps, adds)
                    row += 4
                else:
                    _six_rows(target, out_stride, source, left_stride, left_step, panel_start, right_step, steps, adds)
                    row += TILE_HEIGHT


@kernel
def multiply_by_panels(out: Rows, left: Rows, panels: Pointer, panel_depth: int, shape: Shape) -> None:
    """out = left @ right, where `panels` holds the right operand as [panels, panel_depth, PANEL_WIDTH]."""
    _multiply(out, (left[0], left[1], 1), (panels, panel_depth * PANEL_WIDTH, PANEL_WIDTH), shape, False, _MAX_DEPTH)


@kernel
def multiply_transposed(out: Rows, left: Rows, right: Rows, shape: Shape, accumulate: bool) -> None:
    """out = left.T @ right, or that is added to it."""
    _multiply(out, (left[0], 1, left[1]), (right[0], PANEL_WIDTH, right[1]), shape, accumulate, _MAX_DEPTH)


@kernel
def linear_layer(values: np.ndarray, weight: np.ndarray, bias: np.ndarray, lowest: float, out: np.ndarray) -> None:
    """out = max(values @ weight + bias, lowest), with no spare rows. The weight's rows must be whole panels."""
    (rows, stride), (depth, width) = values.shape, weight.shape
    tiled = rows - rows % TILE_HEIGHT
    for row in range(rows):
        copy_scaled(at(out, row * width), at(bias, 0), width, 1)
    left, right = (at(values, 0), stride, 1), (at(weight, 0), PANEL_WIDTH, width)
    _multiply((at(out, 0), width), left, right, (tiled, width, depth if tiled else 0), True, _MAX_DEPTH_IN_PLACE)
    for row in range(tiled, rows):
        for step in range(depth):
            if values[row, step] != 0:
                add_scaled(at(out, row * width), at(weight, step * width), width, values[row, step])
    rectify(at(out, 0), at(out, 0), out.size, lowest)


SPARE_VECTORS = 32

_TILE_WIDTH = 16

_product = tile_product(TILE_HEIGHT, _TILE_WIDTH)


class DotScratch(NamedTuple):
    """Room for one row's matrices, padded to whole tiles."""

    transposed: np.ndarray
    """[D, F]: the vectors."""
    products: np.ndarray
    """[F, F]"""
    triangle: np.ndarray
    """[F, F]: the deltas of the products. All but the strict lower triangle stays 0."""
    deltas: np.ndarray
    """[F, D]: those of the vectors."""

    @classmethod
    def of(cls, count: int, width: int) -> "DotScratch":
        count, width = round_up(count + TILE_HEIGHT, _TILE_WIDTH), round_up(width, _TILE_WIDTH)
        shapes = (width, count), (count, count), (count, count), (count, width)
        return cls(*(aligned_zeros(*shape) for shape in shapes))


@inline
def dot_row(output: Pointer, vectors: Pointer, count: int, width: int, passed: int, scratch: DotScratch) -> None:
    """Write the first `passed` vectors, and then the products (1,0), (2,0), (2,1), ...

    It reads up to `SPARE_VECTORS` beyond the last vector, and writes up to `LANES` numbers beyond the last product.
    """
    transposed, products, stride = at(scratch.transposed, 0), at(scratch.products, 0), len(scratch.products)
    for first in range(0, count, LANES):
        for column in range(0, width, LANES):
            transpose_block(at(transposed, column * stride + first), stride, at(vectors, first * width + column), width)
    for first in range(1, count, TILE_HEIGHT):
        for other in range(0, min(first + TILE_HEIGHT, count) - 1, _TILE_WIDTH):
            target, left = at(products, first * stride + other), at(vectors, first * width)
            _product(target, stride, left, width, 1, at(transposed, other), stride, width, False)
    copy_scaled(output, vectors, passed * width, 1)
    output = at(output, passed * width)
    for vector in range(1, count):  # Whole lanes are copied, and the next vector's products overwrite the excess.
        copy_scaled(output, at(products, vector * stride), (vector + LANES - 1) & -LANES, 1)
        output = at(output, vector)


@inline
def dot_row_backward(
    deltas: Pointer, incoming: Pointer, vectors: Pointer, count: int, width: int, passed: int, scratch: DotScratch
) -> None:
    """With the products' deltas as a lower triangle L, those of the vectors V are L V + L' V."""
    triangle, stride, padded_width = at(scratch.triangle, 0), len(scratch.triangle), scratch.deltas.shape[1]
    source = at(incoming, passed * width)
    for vector in range(1, count):
        line = at(triangle, vector * stride)
        copy_scaled(line, source, (vector + LANES - 1) & -LANES, 1)
        for excess in range(LANES):
            line[vector + excess] = 0
        source = at(source, vector)
    for first in range(0, count, TILE_HEIGHT):
        below, corner = min(first + TILE_HEIGHT, count), at(triangle, first * stride + first)
        for column in range(0, width, _TILE_WIDTH):
            target, right = at(scratch.deltas, first * padded_width + column), at(vectors, column)
            _product(target, padded_width, at(triangle, first * stride), stride, 1, right, width, below, False)
            _product(target, padded_width, corner, 1, stride, at(right, first * width), width, count - first, True)
    for vector in range(count):
        copy_scaled(at(deltas, vector * width), at(scratch.deltas, vector * padded_width), width, 1)
    add_scaled(deltas, incoming, passed * width, 1)


@kernel
def dot_rows(vectors: np.ndarray, passed: int, work: np.ndarray, out: np.ndarray) -> None:
    """`dot_row` for each row of `vectors`, which has no spare ones. `work` [rows, stride] is scratch space."""
    (rows, count, width), stride = vectors.shape, work.shape[1]
    products, transposed = work[:stride], work[stride : stride + (width + _TILE_WIDTH)]
    scratch, own = DotScratch(transposed, products, products, products), at(work, stride * (stride + len(transposed)))
    for row in range(rows):
        source = at(vectors, row * count * width)
        if (rows - 1 - row) * count < SPARE_VECTORS:  # Later rows serve as the spare vectors, until too few are left.
            copy_scaled(own, source, count * width, 1)
            source = own
        dot_row(at(out, row * out.shape[1]), source, count, width, passed, scratch)


def dot_features(vectors: np.ndarray, passed: int) -> np.ndarray:
    """[rows, features] from `vectors` [rows, F, D]. A few columns at the end hold nothing."""
    rows, count, width = vectors.shape
    stride = round_up(count + TILE_HEIGHT, _TILE_WIDTH)
    out = np.empty((rows, passed * width + count * (count - 1) // 2 + LANES), np.float32)
    for_vectors = -(-(count + SPARE_VECTORS) * width // stride)
    dot_rows(vectors, passed, np.zeros((stride + width + _TILE_WIDTH + for_vectors, stride), np.float32), out)
    return out
