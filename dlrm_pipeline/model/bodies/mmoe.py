"""MMoE (Ma et al., KDD 2018): the outcomes share several MLPs, the experts, and each mixes them by its own gate."""

from torch import Tensor, nn

from dlrm_pipeline.model.bodies.base import Body
from dlrm_pipeline.model.bodies.experts import Experts, Gate, Towers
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
