"""MMoE (Ma et al., KDD 2018): the outcomes share several MLPs, the experts, and each mixes them by its own gate."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe


class MMoE(Body):
    options = ("top_mlp", "experts", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        widths = [count * recipe.embedding_dim, *recipe.top_mlp]
        self.experts = Experts(widths, recipe.experts, recipe)
        self.gates = nn.ModuleList(Gate(widths[0], recipe.experts) for _ in range(outcomes))
        self.towers = Towers(widths[-1], outcomes, recipe)

    @property
    def output_bias(self) -> Tensor:
        return self.towers.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        expert_outputs = self.experts(flat)
        return self.towers([gate(flat, expert_outputs) for gate in self.gates])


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
