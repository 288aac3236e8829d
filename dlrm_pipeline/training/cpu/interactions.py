"""The dot and cross interactions on a tile, forward and backward. Concatenation needs no work."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import aligned_zeros
from dlrm_pipeline.base.compiled import inline
from dlrm_pipeline.base.simd import LANES, add_scaled, at, copy_scaled, tile_product, transpose_block
from dlrm_pipeline.training.cpu.layers import Tile
from dlrm_pipeline.training.cpu.layout import Layout, round_up
from dlrm_pipeline.training.cpu.products import TILE_HEIGHT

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
def dot_forward(layout: Layout, tile: Tile, scratch: DotScratch) -> None:
    count, width, top, stride = (
        layout.vector_count,
        layout.width,
        layout.layers[layout.first_top],
        len(scratch.products),
    )
    transposed, products = at(scratch.transposed, 0), at(scratch.products, 0)
    for row in range(tile.rows):
        vectors = at(tile.activations, layout.vectors.start + row * layout.vectors.stride)
        for first in range(0, count, LANES):
            for column in range(0, width, LANES):
                block = at(vectors, first * width + column)
                transpose_block(at(transposed, column * stride + first), stride, block, width)
        for first in range(1, count, TILE_HEIGHT):
            for other in range(0, min(first + TILE_HEIGHT, count) - 1, _TILE_WIDTH):
                target, left = at(products, first * stride + other), at(vectors, first * width)
                _product(target, stride, left, width, 1, at(transposed, other), stride, width, False)
        output = at(tile.activations, top.input + row * top.input_stride)
        copy_scaled(output, vectors, layout.passed * width, 1)
        output = at(output, layout.passed * width)
        for vector in range(1, count):  # Whole lanes are copied, and the next vector's products overwrite the excess.
            copy_scaled(output, at(products, vector * stride), (vector + LANES - 1) & -LANES, 1)
            output = at(output, vector)


@inline
def dot_backward(layout: Layout, tile: Tile, scratch: DotScratch) -> None:
    """With the products' deltas as a lower triangle L, those of the vectors V are L V + L' V."""
    count, width, top, stride = (
        layout.vector_count,
        layout.width,
        layout.layers[layout.first_top],
        len(scratch.triangle),
    )
    triangle, padded_width = at(scratch.triangle, 0), scratch.deltas.shape[1]
    for row in range(tile.rows):
        vectors = at(tile.activations, layout.vectors.start + row * layout.vectors.stride)
        incoming = at(tile.deltas, top.input + row * top.input_stride)
        source = at(incoming, layout.passed * width)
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
        deltas = at(tile.deltas, layout.vectors.start + row * layout.vectors.stride)
        for vector in range(count):
            copy_scaled(at(deltas, vector * width), at(scratch.deltas, vector * padded_width), width, 1)
        add_scaled(deltas, incoming, layout.passed * width, 1)


@inline
def cross_input(layout: Layout, tile: Tile, number: int) -> None:
    """Set the input of layer `number`, which begins a cross layer or the top MLP: x0, or else x + x0 * (U V x + b)."""
    layer, size = layout.layers[number], layout.vector_count * layout.width
    for row in range(tile.rows):
        vectors = at(tile.activations, layout.vectors.start + row * layout.vectors.stride)
        crossed = at(tile.activations, layer.input + row * layer.input_stride)
        if number == layout.first_cross:
            copy_scaled(crossed, vectors, size, 1)
            continue
        down, up = layout.layers[number - 2], layout.layers[number - 1]
        previous = at(tile.activations, down.input + row * down.input_stride)
        gate = at(tile.activations, up.output + row * up.output_stride)
        for index in range(size):
            crossed[index] = previous[index] + vectors[index] * gate[index]


@inline
def cross_input_backward(layout: Layout, tile: Tile, number: int) -> None:
    """The backward pass of `cross_input`, once layer `number` has had its own."""
    layer, size = layout.layers[number], layout.vector_count * layout.width
    for row in range(tile.rows):
        place = layout.vectors.start + row * layout.vectors.stride
        vectors, vector_deltas = at(tile.activations, place), at(tile.deltas, place)
        delta = at(tile.deltas, layer.input + row * layer.input_stride)
        if number == layout.first_top:
            for index in range(size):
                vector_deltas[index] = 0
        else:
            following = layout.layers[number + 2]
            add_scaled(delta, at(tile.deltas, following.input + row * following.input_stride), size, 1)
        if number == layout.first_cross:
            add_scaled(vector_deltas, delta, size, 1)
            continue
        up = layout.layers[number - 1]
        place = up.output + row * up.output_stride
        gate, gate_delta = at(tile.activations, place), at(tile.deltas, place)
        for index in range(size):
            gate_delta[index] = delta[index] * vectors[index]
            vector_deltas[index] += delta[index] * gate[index]
