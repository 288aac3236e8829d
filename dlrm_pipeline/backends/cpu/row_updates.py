"""The tables' update on a CPU, as compiled loops that prefetch rows."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dlrm_pipeline.base.arrays import FLOATS_PER_LINE
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import prefetch
from dlrm_pipeline.jit.simd import add_scaled, at, copy_scaled, sum_of_squares
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.row_optimizers import RowOptimizer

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
