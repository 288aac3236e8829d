"""The tables' update on a CPU, as compiled loops that prefetch rows."""

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.base.compiled import inline, kernel, prefetch
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.optim.rows import RowOptimizer

_LOOKAHEAD = 16
_FLOATS_PER_LINE = 16


@inline
def _prefetch_row(weight: np.ndarray, rows: np.ndarray, index: int, count: int) -> int:
    row, width = rows[min(index + _LOOKAHEAD, count - 1)], weight.shape[1]
    for column in range(0, width, _FLOATS_PER_LINE):
        prefetch(weight, row * width + column)
    return int(row)


@inline
def _add_scaled(target: np.ndarray, source: np.ndarray, factor: np.float32) -> None:
    for column in range(len(target)):
        target[column] += factor * source[column]


@kernel
def _sgd(weight: np.ndarray, rows: np.ndarray, gradient: np.ndarray, rate: float) -> None:
    for index in range(len(rows)):
        _prefetch_row(weight, rows, index, len(rows))
        _add_scaled(weight[rows[index]], gradient[index], np.float32(-rate))


@kernel
def _sum_duplicates(
    rows: np.ndarray, gradient: np.ndarray, slots: np.ndarray, distinct: np.ndarray, summed: np.ndarray
) -> int:
    """Leave each row once in `distinct`, with its gradients added up in `summed`. Returns their count."""
    count, mask = 0, np.uint64(len(slots) - 1)
    for slot in range(len(slots)):
        slots[slot] = -1
    for index in range(len(rows)):
        place = np.uint64(rows[index]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32) & mask
        while slots[place] >= 0 and distinct[slots[place]] != rows[index]:
            place = (place + np.uint64(1)) & mask
        if slots[place] < 0:
            slots[place], distinct[count] = count, rows[index]
            for column in range(summed.shape[1]):
                summed[count, column] = 0
            count += 1
        _add_scaled(summed[slots[place]], gradient[index], np.float32(1))
    return count


@kernel
def _adagrad(
    weight: np.ndarray,
    squares: np.ndarray,
    last_used: np.ndarray,
    rows: np.ndarray,
    summed: np.ndarray,
    step: int,
    penalty: float,
    scale: float,
    rate: float,
) -> None:
    for index in range(len(rows)):
        ahead = _prefetch_row(weight, rows, index, len(rows))
        prefetch(squares, ahead)
        prefetch(last_used, ahead)
        row, gradient, used = rows[index], summed[index], False
        for column in range(len(gradient)):
            used |= gradient[column] != 0
        if not used:
            continue
        if last_used[row]:
            _add_scaled(gradient, weight[row], np.float32(penalty * (step - last_used[row])))
        last_used[row], total = step, np.float32(0)
        for column in range(len(gradient)):
            total += gradient[column] * gradient[column]
        squares[row] += total * scale * scale / len(gradient)
        _add_scaled(weight[row], gradient, np.float32(-rate * scale / np.sqrt(squares[row])))


class NumbaRowOptimizer(RowOptimizer):
    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        super().__init__(weight, recipe)
        self._weight = weight.numpy()
        self.update(torch.zeros(0, dtype=torch.int64), torch.zeros(0, weight.shape[1]))  # Compiles, before any timing.
        self.steps.zero_()

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        numbers, values = rows.contiguous().numpy(), gradient.float().contiguous().numpy()
        if not self.adagrad:
            _sgd(self._weight, numbers, values, float(self.rate))
            return
        slots, distinct, summed = (
            np.empty(2 << len(rows).bit_length(), np.int32),
            np.empty_like(numbers),
            np.empty_like(values),
        )
        count = _sum_duplicates(numbers, values, slots, distinct, summed)
        self.steps += 1
        squares, last_used = self.state["squares"].numpy(), self.state["last_used"].numpy()
        settings = int(self.steps), self.penalty, self.scale, float(self.rate)
        _adagrad(self._weight, squares, last_used, distinct[:count], summed, *settings)
