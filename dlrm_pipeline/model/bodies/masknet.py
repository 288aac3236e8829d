"""Serial MaskNet (Wang et al., arXiv:2102.07619): each layer's input is multiplied by a mask made from the row."""

from itertools import pairwise

from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.options.recipe import Recipe

# The paper's mask is wider in the middle than at its ends. With many columns that is most of the model's cost.
_MAX_MASK_WIDTH = 256


class MaskBlock(nn.Module):
    def __init__(self, row_width: int, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.mask = MLP([row_width, min(2 * inputs, _MAX_MASK_WIDTH), inputs])
        self.linear, self.norm = nn.Linear(inputs, outputs, bias=False), nn.LayerNorm(outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, row: Tensor, values: Tensor) -> Tensor:
        return self.dropout(self.norm(self.linear(self.mask(row) * values)).relu())


class MaskNet(Body):
    options = ("top_mlp", "dropout")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        widths = [count * recipe.embedding_dim, *recipe.top_mlp]
        self.vector_norm = nn.GroupNorm(count, widths[0])  # A layer norm of each vector, with its own scale and bias.
        self.blocks = nn.ModuleList(MaskBlock(widths[0], *pair, recipe.dropout) for pair in pairwise(widths))
        self.output = nn.Linear(widths[-1], outcomes)

    @property
    def output_bias(self) -> Tensor:
        return self.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        row = vectors.flatten(1)
        values = self.vector_norm(row)
        for block in self.blocks:
            values = block(row, values)
        return self.output(values).squeeze(1)
