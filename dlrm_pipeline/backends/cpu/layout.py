"""Where the fused step keeps each layer's weights, activations and gradients.

A kernel is compiled for the types of its arguments. So that one serves every model, each kind of number lives in one
flat array, and a table of records gives each layer's positions in those arrays.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dlrm_pipeline.backends.cpu.products import SPARE_ROWS, SPARE_VECTORS
from dlrm_pipeline.base.arrays import FLOATS_PER_LINE, round_up
from dlrm_pipeline.jit.simd import PANEL_WIDTH
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.training.optimizers import FlatParameters

CONCAT, DOT, CROSS = range(3)
NO_BIAS = -1


class Matrix(NamedTuple):
    """A row for each row of a tile. It has the same place among the activations and among their gradients."""

    start: int
    stride: int


class _Layer(NamedTuple):
    inputs: int
    outputs: int
    input: int
    input_stride: int
    output: int
    output_stride: int
    weight: int
    """Among the model's parameters, as `bias` is."""
    bias: int
    forward_panels: int
    """The weight's transpose, as [panels of outputs, inputs, PANEL_WIDTH]."""
    backward_panels: int
    """The weight, as [panels of inputs, outputs, PANEL_WIDTH]."""
    padded_inputs: int
    padded_outputs: int
    weight_gradient: int
    """Among a share's gradients of parameters, with rows of `input_stride`."""
    bias_gradient: int


Layer = Any
"""A record with the fields of `_Layer`."""


class Layout(NamedTuple):
    layers: np.ndarray
    """The bottom MLP's, then two for each cross layer, then the top MLP's."""
    first_cross: int
    first_top: int
    interaction: int
    vector_count: int
    """F"""
    width: int
    """D"""
    passed: int
    """How many vectors the top MLP reads beside their dot products."""
    vectors: Matrix
    slot_starts: np.ndarray
    """For each vector that comes from the tables, its first slot. Then the count of slots."""
    tile_rows: int
    activation_size: int
    panel_size: int
    gradient_size: int


class _Space:
    """Hands out consecutive parts of an array, each starting on a cache line."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, floats: int) -> int:
        start, self.size = self.size, self.size + round_up(floats, FLOATS_PER_LINE)
        return start


class _Builder:
    def __init__(self, flat: FlatParameters, tile_rows: int) -> None:
        self.flat, self.tile_rows = flat, tile_rows
        self.activations, self.panels, self.gradients = _Space(), _Space(), _Space()
        self.layers: list[_Layer] = []

    def matrix(self, columns: int) -> Matrix:
        # Rows have room for whole panels and for one vector's overrun. An odd count of cache lines keeps a column's
        # entries from falling on the same few cache sets.
        stride = (round_up(columns, PANEL_WIDTH) + FLOATS_PER_LINE) | FLOATS_PER_LINE
        return Matrix(self.activations.take((self.tile_rows + SPARE_ROWS) * stride), stride)

    def add(self, linears: list[nn.Linear], values: Matrix) -> None:
        """Layers that each read the output of the one before."""
        for linear in linears:
            output = self.matrix(linear.out_features)
            inputs, outputs = (round_up(count, PANEL_WIDTH) for count in (linear.in_features, linear.out_features))
            layer = _Layer(
                linear.in_features,
                linear.out_features,
                *values,
                *output,
                weight=self.flat.start_of(linear.weight),
                bias=NO_BIAS if linear.bias is None else self.flat.start_of(linear.bias),
                forward_panels=self.panels.take(inputs * outputs),
                backward_panels=self.panels.take(inputs * outputs),
                padded_inputs=inputs,
                padded_outputs=outputs,
                weight_gradient=self.gradients.take((linear.out_features + SPARE_ROWS) * values.stride),
                bias_gradient=self.gradients.take(outputs),
            )
            self.layers.append(layer)
            values = output


def lay_out(model: Network, flat: FlatParameters, tile_rows: int) -> Layout:
    architecture, builder = model.architecture, _Builder(flat, tile_rows)
    count, width, name = architecture.vectors, architecture.recipe.embedding_dim, architecture.recipe.interaction
    interaction = {"concat": CONCAT, "cross": CROSS}.get(name, DOT)
    if model.bottom:
        builder.add(list(model.bottom.layers), builder.matrix(architecture.bottom_inputs))
    body: Any = model.body
    first_cross, top = len(builder.layers), list(body.top.layers)
    for pair in body.interaction.layers if interaction == CROSS else ():
        builder.add(list(pair), builder.matrix(count * width))
    first_top, top_input = len(builder.layers), builder.matrix(top[0].in_features)
    builder.add(top, top_input)
    # The dot products read a few vectors beyond the last.
    vectors = top_input if interaction == CONCAT else builder.matrix((count + SPARE_VECTORS) * width)
    lengths = [*(feature.length for feature in architecture.schema.features), *[1] * architecture.bucketed]
    return Layout(
        np.array(builder.layers, [(field, np.int64) for field in _Layer._fields]),
        first_cross,
        first_top,
        interaction,
        count,
        width,
        1 if name == "dot" else count,
        vectors,
        np.cumsum([0, *lengths]),
        tile_rows,
        builder.activations.size,
        builder.panels.size,
        builder.gradients.size,
    )
