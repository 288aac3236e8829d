"""Optimizers that update every element of one tensor. Rates and step counts are tensors, for CUDA graphs.

All dense parameters are views of one flat tensor, so a step is a few operations and one all-reduce.
torch.optim would also load the compiler stack, which takes longer than training a small model.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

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
