"""Matrix products for a few dozen rows. They run on the calling thread, without the GIL.

A BLAS library copies both operands into its own layout on every call, which for so few rows costs a good part of the
product itself. Here training lays the weights out once for each step, and activations are read where they are.
"""

import numpy as np

from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import PANEL_WIDTH, Pointer, add_scaled, at, copy_scaled, rectify, tile_product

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
