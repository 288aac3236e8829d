"""The optimizers of the dense layers and of the tables. Rates and step counts are tensors, for CUDA graphs.

All dense parameters are views of one flat tensor, so a step is a few operations and one all-reduce.
torch.optim would also load the compiler stack, which takes longer than training a small model.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dlrm_pipeline.options.recipe import Recipe

ADAM_BETAS, ADAM_EPSILON, ADAGRAD_EPSILON = (0.9, 0.999), 1e-8, 1e-10
_ALIGNMENT = 16


class DenseOptimizer:
    """SGD, Adagrad or AdamW, with the defaults of torch.optim."""

    def __init__(self, kind: str, values: Tensor, decay: float = 0.0) -> None:
        self.kind, self.values, self.decay = kind, values, decay
        self.rate = values.new_zeros(())
        self.steps = values.new_zeros(
            (), dtype=torch.float32 if values.is_mps else torch.float64
        )  # MPS has no float64.
        names = {"sgd": (), "adagrad": ("squares",), "adamw": ("mean", "variance")}[kind]
        self.state = {name: torch.zeros_like(values) for name in names}

    def update(self, gradient: Tensor) -> None:
        """`gradient` is overwritten."""
        if self.kind == "adamw":
            self._adamw(gradient)
            return
        if self.decay:
            gradient.add_(self.values, alpha=self.decay)
        if self.kind == "adagrad":
            gradient /= self.state["squares"].addcmul_(gradient, gradient).sqrt().add_(ADAGRAD_EPSILON)
        self.values.addcmul_(gradient, self.rate, value=-1)

    def _adamw(self, gradient: Tensor) -> None:
        self.steps += 1
        if self.decay:
            self.values.mul_(1 - self.rate * self.decay)
        mean = self.state["mean"].lerp_(gradient, 1 - ADAM_BETAS[0])
        variance = self.state["variance"].mul_(ADAM_BETAS[1]).addcmul_(gradient, gradient, value=1 - ADAM_BETAS[1])
        denominator = torch.div(variance, 1 - ADAM_BETAS[1] ** self.steps, out=gradient).sqrt_().add_(ADAM_EPSILON)
        self.values.addcmul_(
            torch.div(mean, denominator, out=denominator), self.rate / (1 - ADAM_BETAS[0] ** self.steps), value=-1
        )


class FlatParameters:
    """Moves parameters into one tensor, each on a cache line of its own."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]]) -> None:
        self.parameters = dict(named)
        self._spans, end = {}, 0
        for name, parameter in self.parameters.items():
            self._spans[name] = slice(end, end + parameter.numel())
            end += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
        self.values = next(iter(self.parameters.values())).detach().new_zeros(end)
        self.gradient = torch.zeros_like(self.values)
        self._gradients = list(self.views(self.gradient).values())
        for name, view in self.views(self.values).items():
            self.parameters[name].data = view.copy_(self.parameters[name].detach())

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[self._spans[name]].view(parameter.shape) for name, parameter in self.parameters.items()}

    def start_of(self, parameter: Tensor) -> int:
        """A parameter's position in `values`."""
        return (parameter.data_ptr() - self.values.data_ptr()) // self.values.element_size()

    def gather(self, gradients: Iterable[Tensor]) -> Tensor:
        for view, gradient in zip(self._gradients, gradients, strict=True):
            view.copy_(gradient)
        return self.gradient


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
