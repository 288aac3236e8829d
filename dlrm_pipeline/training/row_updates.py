"""Optimizers for tables. A repeated row's gradients are added first, as in a dense update."""

import torch
from torch import Tensor

from dlrm_pipeline.options.presets import Recipe
from dlrm_pipeline.training.optimizers import Elementwise


class RowOptimizer:
    """SGD or row-wise Adagrad on the rows used, in plain torch, with fixed shapes and no reads to the host.

    Adagrad works on the gradient of the batch's summed loss, with accumulators that start at 1. A value seen
    once then moves by its own small gradient, and not by the full rate that would let it be memorised.
    """

    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        self.weight, self.rate, self.steps = (
            weight,
            weight.new_zeros(()),
            weight.new_zeros((), dtype=torch.float64),
        )
        self.adagrad = recipe.table_optimizer == "adagrad"
        self.scale = float(recipe.batch_size)
        self.state = {"squares": weight.new_ones(len(weight))} if self.adagrad else {}

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        """`rows` [M] may repeat; `gradient` is [M, D]."""
        gradient = gradient.float()
        if not self.adagrad:
            self.weight.index_add_(0, rows, gradient * -self.rate)
            return
        ordered, order, segments = segment(rows)
        summed = torch.zeros_like(gradient).index_add_(0, segments, gradient[order]).mul_(self.scale)
        # Unused segments add zeros. They are spread over the table so that their writes do not contend.
        distinct = (torch.arange(len(rows), device=rows.device) % len(self.weight)).scatter_(
            0, segments, ordered
        )
        squares = self.state["squares"].index_add_(0, distinct, summed.square().mean(1))
        self.weight.index_add_(
            0, distinct, summed.mul_((-self.rate * squares[distinct].rsqrt()).unsqueeze(1))
        )


def segment(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows sorted, where each came from, and the number of its run of equal rows."""
    ordered, order = rows.sort(stable=True)
    return ordered, order, torch.nn.functional.pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum(0)


class DenseAdam(RowOptimizer):
    """Adam with an L2 penalty on every row at every step. Its cost grows with the table."""

    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        super().__init__(weight, recipe)
        self.adam, self.penalty = Elementwise("adamw", weight), recipe.table_l2
        self.rate, self.steps, self.state = self.adam.rate, self.adam.steps, self.adam.state

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.adam.update((self.weight * self.penalty).index_add_(0, rows, gradient.float()))


def row_optimizer(weight: Tensor, recipe: Recipe, fast: bool) -> RowOptimizer:
    if recipe.table_optimizer == "adam":
        return DenseAdam(weight, recipe)
    if fast and weight.is_cpu:
        from dlrm_pipeline.training.row_kernels import CompiledRowOptimizer

        return CompiledRowOptimizer(weight, recipe)
    if fast and weight.is_cuda:
        from dlrm_pipeline.training.row_triton import TritonRowOptimizer

        return TritonRowOptimizer(weight, recipe)
    return RowOptimizer(weight, recipe)
