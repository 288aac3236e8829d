"""Optimizers for tables. A repeated row's gradients are added first, as in a dense update."""

import torch
from torch import Tensor

from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.optimizers import DenseOptimizer


class RowOptimizer:
    """SGD or row-wise Adagrad on the rows used, in plain torch, with fixed shapes and no reads to the host.

    Adagrad works on the gradient of the batch's summed loss, with accumulators that start at 1. A value seen once
    then moves by its own small gradient. With accumulators from 0 it would move by the full rate, and be memorised.

    Lazy L2: when a row is used, add `l2 * steps_since_last_use * weight` to its gradient. Rare values thus get the
    largest penalty for each use, and no counts are needed.
    """

    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        self.weight, self.rate = weight, weight.new_zeros(())
        self.steps = weight.new_zeros((), dtype=torch.int32)
        self.adagrad = recipe.table_optimizer == "adagrad"
        self.scale, self.penalty = float(recipe.batch_size), recipe.table_l2
        self.state: dict[str, Tensor] = {}
        if self.adagrad:
            self.state = {"squares": weight.new_ones(len(weight)), "last_used": self.steps.new_zeros(len(weight))}

    def update_batch(self, rows: Tensor, gradient: Tensor) -> None:
        """`update` for `rows` [B, S] and `gradient` [B, S, D]. The latter is copied if it is a slice of a wider one."""
        self.update(rows.flatten(), gradient.flatten(0, 1))

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        """`rows` [M] may repeat; `gradient` is [M, D]. A row whose gradients add up to zero counts as unused."""
        gradient = gradient.float()
        if not self.adagrad:
            self.weight.index_add_(0, rows, gradient * -self.rate)
            return
        self.steps += 1
        ordered, order, segments = segment(rows)
        summed = torch.zeros_like(gradient).index_add_(0, segments, gradient[order])
        # Spare segments add zeros. They are spread over the table so that their writes do not contend.
        distinct = (torch.arange(len(rows), device=rows.device) % len(self.weight)).scatter_(0, segments, ordered)
        last = self.state["last_used"][distinct]
        idle_steps = (self.steps - last) * summed.any(1)
        self.state["last_used"].index_add_(0, distinct, idle_steps)
        summed.addcmul_(self.weight[distinct], (idle_steps * (last > 0)).unsqueeze(1) * self.penalty).mul_(self.scale)
        squares = self.state["squares"].index_add_(0, distinct, summed.square().mean(1))
        self.weight.index_add_(0, distinct, summed.mul_((-self.rate * squares[distinct].rsqrt()).unsqueeze(1)))


def segment(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows sorted, where each came from, and the number of its segment of equal rows."""
    ordered, order = rows.sort(stable=True)
    return ordered, order, torch.nn.functional.pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum(0)


class DenseAdam(RowOptimizer):
    """Adam with an L2 penalty on every row at every step. Its cost grows with the table."""

    def __init__(self, weight: Tensor, recipe: Recipe) -> None:
        super().__init__(weight, recipe)
        self.adam = DenseOptimizer("adamw", weight)
        self.rate, self.steps, self.state = self.adam.rate, self.adam.steps, self.adam.state

    def update(self, rows: Tensor, gradient: Tensor) -> None:
        self.adam.update((self.weight * self.penalty).index_add_(0, rows, gradient.float()))
