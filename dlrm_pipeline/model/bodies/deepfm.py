"""DeepFM (Guo et al., arXiv:1703.04247): a factorization machine and an MLP on the same vectors, added up."""

from torch import Tensor, nn

from dlrm_pipeline.model.bodies.base import Body
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe


class DeepFM(Body):
    options = ("top_mlp", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe) -> None:
        super().__init__(count, recipe)
        # The paper's weight for each id is here a linear function of the id's vector, so no second table is needed.
        self.first_order = nn.Linear(count * recipe.embedding_dim, 1, bias=False)
        self.deep = MLP([count * recipe.embedding_dim, *recipe.top_mlp, 1], recipe=recipe)

    @property
    def output_bias(self) -> Tensor:
        return self.deep.layers[-1].bias

    def forward(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        # The sum of the dot products of all pairs is half the square of the sum, less the sum of the squares.
        second_order = (vectors.sum(1).square().sum(1) - flat.square().sum(1)) / 2
        return (self.first_order(flat) + self.deep(flat)).squeeze(1) + second_order
