"""The optimizers as compiled loops: for the tables' rows, which they prefetch, and for blocks of a layer's weights."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dlrm_pipeline.backends.cpu.layout import NO_BIAS, Layer
from dlrm_pipeline.base.arrays import FLOATS_PER_LINE
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import prefetch
from dlrm_pipeline.jit.simd import (
    LANES,
    PANEL_WIDTH,
    Pointer,
    add_scaled,
    at,
    copy_scaled,
    sum_of_squares,
    transpose_block,
)
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.optimizers import ADAGRAD_EPSILON, ADAM_BETAS, ADAM_EPSILON, RowOptimizer

_LOOKAHEAD = 16


class RowState(NamedTuple):
    """A `RowOptimizer` as arrays. For SGD, `squares` and `last_used` are empty."""

    weight: np.ndarray
    squares: np.ndarray
    last_used: np.ndarray
    penalty: float
    scale: float


class RowSettings(NamedTuple):
    rate: float
    step: int


class RowScratch(NamedTuple):
    """Room to add up the gradients of repeated rows."""

    slots: np.ndarray
    distinct: np.ndarray
    summed: np.ndarray

    @classmethod
    def of(cls, rows: int, width: int) -> "RowScratch":
        slots = np.empty(2 << rows.bit_length(), np.int32)
        return cls(slots, np.empty(rows, np.int64), np.empty((rows, width), np.float32))


def row_state(optimizer: RowOptimizer) -> RowState:
    squares, last_used = (
        optimizer.state[name].numpy() if optimizer.adagrad else np.empty(0, dtype)
        for name, dtype in (("squares", np.float32), ("last_used", np.int32))
    )
    return RowState(optimizer.weight.numpy(), squares, last_used, float(optimizer.penalty), optimizer.scale)


@inline
def _prefetch_row(weight: np.ndarray, rows: np.ndarray, index: int, count: int) -> int:
    row, width = at(rows, min(index + _LOOKAHEAD, count - 1))[0], weight.shape[1]
    for column in range(0, width, FLOATS_PER_LINE):
        prefetch(weight, row * width + column)
    return int(row)


@inline
def _sum_duplicates(rows: np.ndarray, gradient: np.ndarray, scratch: RowScratch) -> int:
    """Leave each row once in `distinct`, with its gradients added up in `summed`. Returns their count."""
    slots, distinct, width = at(scratch.slots, 0), at(scratch.distinct, 0), gradient.shape[1]
    count, mask = 0, len(scratch.slots) - 1
    while mask >= 8 * max(len(rows), 1):
        mask >>= 1
    for slot in range(mask + 1):
        slots[slot] = -1
    for index in range(len(rows)):
        row = rows[index]
        place = np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
        while slots[place] >= 0 and distinct[slots[place]] != row:
            place = (place + 1) & mask
        if slots[place] < 0:
            copy_scaled(at(scratch.summed, count * width), at(gradient, index * width), width, 1)
            slots[place], distinct[count] = count, row
            count += 1
        else:
            add_scaled(at(scratch.summed, slots[place] * width), at(gradient, index * width), width, 1)
    return count


@inline
def _adagrad(state: RowState, scratch: RowScratch, count: int, settings: RowSettings) -> None:
    squares, last_used, width = at(state.squares, 0), at(state.last_used, 0), state.weight.shape[1]
    to_mean_square, step_size = np.float32(state.scale**2 / width), np.float32(-settings.rate * state.scale)
    for index in range(count):
        ahead = _prefetch_row(state.weight, scratch.distinct, index, count)
        prefetch(state.squares, ahead)
        prefetch(state.last_used, ahead)
        row, gradient, column = scratch.distinct[index], at(scratch.summed, index * width), 0
        while column < width and gradient[column] == 0:
            column += 1
        if column == width:
            continue
        weight = at(state.weight, row * width)
        add_scaled(gradient, weight, width, state.penalty * (settings.step - last_used[row]) * (last_used[row] > 0))
        last_used[row] = settings.step
        squares[row] += sum_of_squares(gradient, width) * to_mean_square
        add_scaled(weight, gradient, width, step_size / math.sqrt(squares[row]))


@kernel
def update_rows(
    state: RowState, rows: np.ndarray, gradient: np.ndarray, settings: RowSettings, scratch: RowScratch
) -> None:
    if len(state.squares):
        _adagrad(state, scratch, _sum_duplicates(rows, gradient, scratch), settings)
        return
    width = state.weight.shape[1]
    for index in range(len(rows)):
        _prefetch_row(state.weight, rows, index, len(rows))
        add_scaled(at(state.weight, rows[index] * width), at(gradient, index * width), width, -settings.rate)


class NumbaRowOptimizer(RowOptimizer):
    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        super().__init__(weight, recipe)
        self._update(np.zeros(0, np.int64), np.zeros((0, weight.shape[1]), np.float32))  # Compiles, before any timing.

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.steps += self.adagrad
        self._update(rows.long().contiguous().numpy(), gradient.float().contiguous().numpy())

    def _update(self, rows: np.ndarray, gradient: np.ndarray) -> None:
        scratch = RowScratch.of(len(rows) if self.adagrad else 0, gradient.shape[1])
        update_rows(row_state(self), rows, gradient, RowSettings(float(self.rate), int(self.steps)), scratch)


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
    """[shares of the batch, size]"""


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
def _update(parameters: Parameters, start: int, gradient_start: int, count: int, shares: int, rates: Rates) -> None:
    values, gradient = at(parameters.values, start), at(parameters.gradients, gradient_start)
    for share in range(1, shares):
        add_scaled(gradient, at(gradient, share * parameters.gradients.shape[1]), count, 1)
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
def update_block(parameters: Parameters, layer: Layer, first: int, shares: int, rates: Rates) -> None:
    """Update the weights and biases of the outputs from `first` on, by the gradients of so many shares."""
    end = min(first + BLOCK_OUTPUTS, layer.outputs)
    for output in range(first, end + (layer.bias != NO_BIAS)):
        if output < end:
            start, gradient = layer.weight + output * layer.inputs, layer.weight_gradient + output * layer.input_stride
        else:
            start, gradient = layer.bias + first, layer.bias_gradient + first
        _update(parameters, start, gradient, layer.inputs if output < end else end - first, shares, rates)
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
