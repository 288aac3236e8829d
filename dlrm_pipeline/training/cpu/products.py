"""Matrix products for tiles of a batch.

A BLAS library copies both operands into its own layout on every call, which for a few dozen rows costs a good part of
the product itself. Here the weights are laid out once for each step, and activations are read where they are.
"""

from dlrm_pipeline.base.compiled import inline, kernel
from dlrm_pipeline.base.simd import PANEL_WIDTH, Pointer, at, tile_product

Rows = tuple[Pointer, int]
"""A matrix: its first element, and the stride of its rows."""
Shape = tuple[int, int, int]
"""Of a product: its rows, its columns and its depth. Columns are rounded up to whole panels."""

TILE_HEIGHT = 6
SPARE_ROWS = 3
"""A product may read and write so many rows beyond the last."""
# A panel of the right operand of this depth takes 16 KB, and stays in the first cache while all rows meet it.
_MAX_DEPTH = 4096 // PANEL_WIDTH

_six_rows, _four_rows = tile_product(TILE_HEIGHT, PANEL_WIDTH), tile_product(4, PANEL_WIDTH)


@inline
def _multiply(
    out: Rows, left: tuple[Pointer, int, int], right: tuple[Pointer, int, int], shape: Shape, accumulate: bool
) -> None:
    """`left` comes with the strides of its rows and its depth, and `right` with those of its panels and its depth."""
    (rows, columns, depth), (out_start, out_stride) = shape, out
    (left_start, left_stride, left_step), (right_start, panel_stride, right_step) = left, right
    blocks = (depth + _MAX_DEPTH - 1) // _MAX_DEPTH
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
    _multiply(out, (left[0], left[1], 1), (panels, panel_depth * PANEL_WIDTH, PANEL_WIDTH), shape, False)


@kernel
def multiply_transposed(out: Rows, left: Rows, right: Rows, shape: Shape, accumulate: bool) -> None:
    """out = left.T @ right, or that is added to it."""
    _multiply(out, (left[0], 1, left[1]), (right[0], PANEL_WIDTH, right[1]), shape, accumulate)
