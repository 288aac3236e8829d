"""DeepFM (Guo et al., arXiv:1703.04247): a factorization machine and an MLP on the same vectors, added up."""

from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe


class DeepFM(Body):
    options = ("top_mlp", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        # The paper's weight for each id is here a linear function of the id's vector, so no second table is needed.
        self.first_order = nn.Linear(count * recipe.embedding_dim, outcomes, bias=False)
        self.deep = MLP([count * recipe.embedding_dim, *recipe.top_mlp, outcomes], recipe=recipe)
        # Several outcomes cannot share one sum of products, so each weighs the D terms of a product in its own way.
        self.second_order = nn.Linear(recipe.embedding_dim, outcomes, bias=False) if outcomes > 1 else None

    @property
    def output_bias(self) -> Tensor:
        return self.deep.layers[-1].bias

    def forward(self, vectors: Tensor) -> Tensor:
        flat = vectors.flatten(1)
        # The sum of the dot products of all pairs is half the square of the sum, less the sum of the squares.
        if self.second_order is None:
            second_order = (vectors.sum(1).square().sum(1) - flat.square().sum(1)) / 2
        else:
            second_order = self.second_order(vectors.sum(1).square() - vectors.square().sum(1)) / 2
        return (self.first_order(flat) + self.deep(flat)).squeeze(1) + second_order
