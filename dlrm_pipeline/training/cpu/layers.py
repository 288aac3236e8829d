"""Linear layers and ReLUs on a tile, forward and backward."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import inline, mix
from dlrm_pipeline.base.simd import Pointer, add_scaled, at, copy_scaled, mask_scaled, rectify
from dlrm_pipeline.training.cpu.layout import NO_BIAS, Layer
from dlrm_pipeline.training.cpu.products import multiply_by_panels, multiply_transposed


class Tile(NamedTuple):
    """Some rows of a batch, and the arrays that `Layout` describes."""

    rows: int
    is_first: bool
    """A thread's first tile sets its gradients of the parameters, and later ones add to them."""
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
    """From the output's delta to the gradients of the parameters and, if `to_input`, to the input's delta."""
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
