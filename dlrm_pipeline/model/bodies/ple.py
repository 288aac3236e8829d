"""PLE (Tang et al., RecSys 2020): levels of experts, some shared and some of one outcome alone.

Each layer of `top_mlp` is a level, so with one layer this is the paper's CGC.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.bodies.mmoe import Experts, Gate, Towers
from dlrm_pipeline.options.recipe import Recipe


class Level(nn.Module):
    """An outcome's gate mixes its own expert and the shared ones. The shared gate mixes all, for the next level."""

    def __init__(self, widths: tuple[int, int], outcomes: int, recipe: Recipe, is_last: bool) -> None:
        super().__init__()
        self.shared_experts = Experts(widths, recipe.experts, recipe)
        self.own_experts = nn.ModuleList(Experts(widths, 1, recipe) for _ in range(outcomes))
        self.gates = nn.ModuleList(Gate(widths[0], 1 + recipe.experts) for _ in range(outcomes))
        self.shared_gate = None if is_last else Gate(widths[0], outcomes + recipe.experts)

    def forward(self, inputs: list[Tensor], shared_input: Tensor) -> tuple[list[Tensor], Tensor | None]:
        shared = self.shared_experts(shared_input)
        own = [expert(values) for expert, values in zip(self.own_experts, inputs, strict=True)]
        mixed = [
            gate(values, torch.cat([its_own, shared], 1))
            for gate, values, its_own in zip(self.gates, inputs, own, strict=True)
        ]
        return mixed, self.shared_gate(shared_input, torch.cat([*own, shared], 1)) if self.shared_gate else None


class PLE(Body):
    options = ("top_mlp", "experts", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        widths, self.outcomes = [count * recipe.embedding_dim, *recipe.top_mlp], outcomes
        self.levels = nn.ModuleList(
            Level(pair, outcomes, recipe, is_last=number == len(recipe.top_mlp))
            for number, pair in enumerate(pairwise(widths), 1)
        )
        self.towers = Towers(widths[-1], outcomes, recipe)

    @property
    def output_bias(self) -> Tensor:
        return self.towers.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        shared = vectors.flatten(1)
        own = [shared] * self.outcomes
        for level in self.levels:
            own, shared = level(own, shared)
        return self.towers(own)
