"""The dot interaction of one row, forward and backward."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.products import TILE_HEIGHT
from dlrm_pipeline.base.arrays import aligned_zeros, round_up
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import LANES, Pointer, add_scaled, at, copy_scaled, tile_product, transpose_block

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
        copy_scaled(own, at(vectors, row * count * width), count * width, 1)
        dot_row(at(out, row * out.shape[1]), own, count, width, passed, scratch)


def dot_features(vectors: np.ndarray, passed: int) -> np.ndarray:
    """[rows, features] from `vectors` [rows, F, D]. A few columns at the end hold nothing."""
    rows, count, width = vectors.shape
    stride = round_up(count + TILE_HEIGHT, _TILE_WIDTH)
    out = np.empty((rows, passed * width + count * (count - 1) // 2 + LANES), np.float32)
    for_vectors = -(-(count + SPARE_VECTORS) * width // stride)
    dot_rows(vectors, passed, np.zeros((stride + width + _TILE_WIDTH + for_vectors, stride), np.float32), out)
    return out
