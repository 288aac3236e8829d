"""AutoInt (Song et al., arXiv:1810.11921): layers of multi-head self-attention over the vectors."""

from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.options.recipe import Recipe

_HEADS = 2


class InteractingLayer(nn.Module):
    def __init__(self, width: int, head_width: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.residual = (
            nn.Linear(width, _HEADS * head_width, bias=False) for _ in range(4)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, vectors: Tensor) -> Tensor:
        query, key, value = (
            layer(vectors).unflatten(2, (_HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        attention = self.dropout((query @ key.transpose(2, 3)).softmax(3))  # The paper does not scale the products.
        return ((attention @ value).transpose(1, 2).flatten(2) + self.residual(vectors)).relu()


class AutoInt(Body):
    options = ("cross_layers", "dropout")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        head_width = recipe.embedding_dim
        widths = [head_width, *[_HEADS * head_width] * (recipe.cross_layers - 1)]
        self.layers = nn.Sequential(*(InteractingLayer(width, head_width, recipe.dropout) for width in widths))
        self.output = nn.Linear(count * _HEADS * head_width, outcomes)

    @property
    def output_bias(self) -> Tensor:
        return self.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        return self.output(self.layers(vectors).flatten(1)).squeeze(1)
