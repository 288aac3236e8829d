"""The parts that MMoE and PLE have in common: gates that mix experts, and a tower for each outcome."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe


class Gate(nn.Module):
    def __init__(self, inputs: int, experts: int) -> None:
        super().__init__()
        self.scores = nn.Linear(inputs, experts, bias=False)

    def forward(self, values: Tensor, expert_outputs: Tensor) -> Tensor:
        """The mean of `expert_outputs` [B, E, W], weighted by a softmax of `values`."""
        return (self.scores(values).softmax(1).unsqueeze(2) * expert_outputs).sum(1)


class Experts(nn.ModuleList):
    def __init__(self, widths: Sequence[int], count: int, recipe: Recipe) -> None:
        super().__init__(MLP(widths, relu_last=True, recipe=recipe) for _ in range(count))

    def forward(self, values: Tensor) -> Tensor:
        """[B, E, W]"""
        return torch.stack([expert(values) for expert in self], 1)


class Towers(nn.Module):
    """For each outcome, one hidden layer and a head. Outcome k's head is row k of `output`."""

    def __init__(self, width: int, outcomes: int, recipe: Recipe) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(MLP([width, width], relu_last=True, recipe=recipe) for _ in range(outcomes))
        self.output = nn.Linear(width, outcomes)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        hidden = torch.stack([layer(values) for layer, values in zip(self.hidden, inputs, strict=True)], 1)
        return ((hidden * self.output.weight).sum(2) + self.output.bias).squeeze(1)
