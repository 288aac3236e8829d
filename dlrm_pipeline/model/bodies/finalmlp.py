"""FinalMLP (Mao et al., arXiv:2304.00902): two MLPs on differently gated inputs, fused by a bilinear layer."""

import math

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe

_MAX_HEADS = 8


class FinalMLP(Body):
    options = ("top_mlp", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        widths = [count * recipe.embedding_dim, *recipe.top_mlp]
        # The paper can condition a gate on chosen columns. These are its gates with none: learned constants.
        self.gates = nn.Parameter(torch.zeros(2, widths[0]))
        self.streams = nn.ModuleList(MLP(widths, relu_last=True, recipe=recipe) for _ in range(2))
        heads = math.gcd(widths[-1], _MAX_HEADS)
        head_width = widths[-1] // heads
        # Each head has a square matrix for each outcome, side by side.
        self.bilinear = nn.Parameter(torch.randn(heads, head_width, outcomes * head_width) / widths[-1])
        self.output = nn.Linear(2 * widths[-1], outcomes)

    @property
    def output_bias(self) -> Tensor:
        return self.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        flat, gates, heads = vectors.flatten(1), 2 * self.gates.sigmoid(), (len(self.bilinear), -1)
        left, right = self.streams[0](flat * gates[0]), self.streams[1](flat * gates[1])
        projected = torch.einsum("bhi,hij->bhj", left.unflatten(1, heads), self.bilinear)
        by_outcome = projected.unflatten(2, (self.output.out_features, -1)).transpose(1, 2).flatten(2)
        return (self.output(torch.cat([left, right], 1)) + (by_outcome * right.unsqueeze(1)).sum(2)).squeeze(1)
