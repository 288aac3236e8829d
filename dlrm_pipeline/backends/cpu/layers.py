"""The linear layers and the interactions on a tile of a training batch, forward and backward."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.layout import NO_BIAS, Layer, Layout
from dlrm_pipeline.backends.cpu.products import (
    DotScratch,
    dot_row,
    dot_row_backward,
    multiply_by_panels,
    multiply_transposed,
)
from dlrm_pipeline.jit.compiling import inline
from dlrm_pipeline.jit.intrinsics import mix
from dlrm_pipeline.jit.simd import Pointer, add_scaled, at, copy_scaled, mask_scaled, rectify


class Tile(NamedTuple):
    """Some rows of a batch, and the arrays that `Layout` describes."""

    rows: int
    is_first: bool
    """A share's first tile sets its gradients of the parameters, and later ones add to them."""
    parameters: Pointer
    panels: Pointer
    activations: Pointer
    deltas: Pointer
    """The gradients of the activations."""
    gradients: Pointer


@inline
def linear_forward(layer: Layer, tile: Tile, relu: bool) -> None:
    output = at(tile.activations, layer.output)
    multiply_by_panels(
        (output, layer.output_stride),
        (at(tile.activations, layer.input), layer.input_stride),
        at(tile.panels, layer.forward_panels),
        layer.padded_inputs,
        (tile.rows, layer.outputs, layer.inputs),
    )
    for row in range(tile.rows):
        values = at(output, row * layer.output_stride)
        if layer.bias != NO_BIAS:
            add_scaled(values, at(tile.parameters, layer.bias), layer.outputs, 1)
        if relu:
            rectify(values, values, layer.outputs, 0)


@inline
def dropout_forward(layer: Layer, tile: Tile, rate: float, seed: int) -> None:
    """Unit j of the tile's row i is dropped by a hash of `seed + i * outputs + j`."""
    threshold, factor = np.uint64(rate * 2.0**64), np.float32(1 / (1 - rate))
    for row in range(tile.rows):
        values = at(tile.activations, layer.output + row * layer.output_stride)
        for unit in range(layer.outputs):
            values[unit] *= factor * np.float32(mix(seed + row * layer.outputs + unit) >= threshold)


@inline
def linear_backward(layer: Layer, tile: Tile, relu: bool, dropout: float, to_input: bool) -> None:
    """Turn the output's gradient into those of the parameters and, if `to_input`, into that of the input."""
    deltas, bias_gradient = at(tile.deltas, layer.output), at(tile.gradients, layer.bias_gradient)
    for row in range(tile.rows):
        delta = at(deltas, row * layer.output_stride)
        if relu:  # A unit that was dropped has the output 0, as one that was below 0 has.
            output = at(tile.activations, layer.output + row * layer.output_stride)
            mask_scaled(delta, output, layer.outputs, 1 / (1 - dropout))
        if tile.is_first and row == 0:
            copy_scaled(bias_gradient, delta, layer.outputs, 1)
        else:
            add_scaled(bias_gradient, delta, layer.outputs, 1)
    multiply_transposed(
        (at(tile.gradients, layer.weight_gradient), layer.input_stride),
        (deltas, layer.output_stride),
        (at(tile.activations, layer.input), layer.input_stride),
        (layer.outputs, layer.inputs, tile.rows),
        not tile.is_first,
    )
    if to_input:
        multiply_by_panels(
            (at(tile.deltas, layer.input), layer.input_stride),
            (deltas, layer.output_stride),
            at(tile.panels, layer.backward_panels),
            layer.padded_outputs,
            (tile.rows, layer.inputs, layer.outputs),
        )


@inline
def dot_forward(layout: Layout, tile: Tile, scratch: DotScratch) -> None:
    top = layout.layers[layout.first_top]
    for row in range(tile.rows):
        vectors = at(tile.activations, layout.vectors.start + row * layout.vectors.stride)
        output = at(tile.activations, top.input + row * top.input_stride)
        dot_row(output, vectors, layout.vector_count, layout.width, layout.passed, scratch)


@inline
def dot_backward(layout: Layout, tile: Tile, scratch: DotScratch) -> None:
    top = layout.layers[layout.first_top]
    for row in range(tile.rows):
        place, incoming = (
            layout.vectors.start + row * layout.vectors.stride,
            at(tile.deltas, top.input + row * top.input_stride),
        )
        deltas, vectors = at(tile.deltas, place), at(tile.activations, place)
        dot_row_backward(deltas, incoming, vectors, layout.vector_count, layout.width, layout.passed, scratch)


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
