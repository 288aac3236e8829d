"""Updating a block of a layer's weights, and laying it out for the next step's products while it is in the cache."""

import math
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.layout import NO_BIAS, Layer
from dlrm_pipeline.base.arrays import FLOATS_PER_LINE
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import LANES, PANEL_WIDTH, Pointer, add_scaled, at, copy_scaled, transpose_block
from dlrm_pipeline.training.optimizers import ADAGRAD_EPSILON, ADAM_BETAS, ADAM_EPSILON

OPTIMIZERS = ("sgd", "adagrad", "adamw")
_SGD, _ADAGRAD, _ADAMW = range(3)
BLOCK_OUTPUTS = FLOATS_PER_LINE
"""Two threads then never write to the same cache line of the panels."""
# The moments of a unit that is never active decay towards subnormal numbers, which some processors handle very slowly.
_SMALLEST_MOMENT = np.float32(1e-30)


class Parameters(NamedTuple):
    """The arrays of a `DenseOptimizer`, and the fused step's own."""

    optimizer: int
    decay: float
    values: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    """Adagrad's sums, or Adam's variances."""
    panels: np.ndarray
    gradients: np.ndarray
    """[threads, size]"""


class Rates(NamedTuple):
    rate: np.float32
    mean_correction: np.float32
    variance_correction: np.float32


@inline
def rates_at(rate: float, step: float) -> Rates:
    corrections = 1 / (1 - ADAM_BETAS[0] ** step), 1 / (1 - ADAM_BETAS[1] ** step)
    return Rates(np.float32(rate), np.float32(corrections[0]), np.float32(corrections[1]))


@inline
def _adamw(parameters: Parameters, start: int, gradient: Pointer, count: int, rates: Rates) -> None:
    values, means, squares = at(parameters.values, start), at(parameters.means, start), at(parameters.squares, start)
    kept, zero = np.float32(1 - rates.rate * parameters.decay), np.float32(0)
    for index in range(count):
        mean = means[index] + (gradient[index] - means[index]) * np.float32(1 - ADAM_BETAS[0])
        square = squares[index] * np.float32(ADAM_BETAS[1]) + gradient[index] ** 2 * np.float32(1 - ADAM_BETAS[1])
        means[index] = zero if abs(mean) < _SMALLEST_MOMENT else mean
        squares[index] = zero if square < _SMALLEST_MOMENT else square
        deviation = math.sqrt(square * rates.variance_correction) + np.float32(ADAM_EPSILON)
        value = values[index] * kept - rates.rate * rates.mean_correction * mean / deviation
        values[index] = zero if abs(value) < _SMALLEST_MOMENT else value


@inline
def _update(parameters: Parameters, start: int, gradient_start: int, count: int, threads: int, rates: Rates) -> None:
    values, gradient = at(parameters.values, start), at(parameters.gradients, gradient_start)
    for thread in range(1, threads):
        add_scaled(gradient, at(gradient, thread * parameters.gradients.shape[1]), count, 1)
    if parameters.optimizer == _ADAMW:
        _adamw(parameters, start, gradient, count, rates)
        return
    if parameters.decay:
        add_scaled(gradient, values, count, parameters.decay)
    if parameters.optimizer == _ADAGRAD:
        squares = at(parameters.squares, start)
        for index in range(count):
            squares[index] += gradient[index] ** 2
            gradient[index] /= math.sqrt(squares[index]) + np.float32(ADAGRAD_EPSILON)
    add_scaled(values, gradient, count, -rates.rate)


@inline
def update_block(parameters: Parameters, layer: Layer, first: int, threads: int, rates: Rates) -> None:
    """Update the weights and biases of the outputs from `first` on, by the gradients of so many threads."""
    end = min(first + BLOCK_OUTPUTS, layer.outputs)
    for output in range(first, end + (layer.bias != NO_BIAS)):
        if output < end:
            start, gradient = layer.weight + output * layer.inputs, layer.weight_gradient + output * layer.input_stride
        else:
            start, gradient = layer.bias + first, layer.bias_gradient + first
        _update(parameters, start, gradient, layer.inputs if output < end else end - first, threads, rates)
    pack_block(parameters.values, parameters.panels, layer, first)


@kernel
def pack_block(values: np.ndarray, panels: np.ndarray, layer: Layer, first: int) -> None:
    """Copy a block of the weight into both kinds of panels. Their padding stays 0."""
    end = min(first + BLOCK_OUTPUTS, layer.outputs)
    forward = layer.forward_panels + first // PANEL_WIDTH * PANEL_WIDTH * layer.padded_inputs + first % PANEL_WIDTH
    for column in range(0, layer.inputs, PANEL_WIDTH):
        backward = at(panels, layer.backward_panels + column * layer.padded_outputs + first * PANEL_WIDTH)
        for output in range(first, end):
            target, source = at(backward, (output - first) * PANEL_WIDTH), at(values, layer.weight + column)
            if column + PANEL_WIDTH <= layer.inputs:
                copy_scaled(target, at(source, output * layer.inputs), PANEL_WIDTH, 1)
            else:
                copy_scaled(target, at(source, output * layer.inputs), layer.inputs - column, 1)
        for across in range(0, PANEL_WIDTH, LANES):
            for down in range(0, BLOCK_OUTPUTS, LANES):
                target = at(panels, forward + (column + across) * PANEL_WIDTH + down)
                transpose_block(target, PANEL_WIDTH, at(backward, down * PANEL_WIDTH + across), PANEL_WIDTH)
