"""DCNv3 (Li et al., arXiv:2407.13349): a linear and an exponential cross network side by side, with no MLP.

It is trained on the log loss of the mean of their logits. The paper adds a loss for each network, which we do not.
"""

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.options.recipe import Recipe


class MaskedCross(nn.Module):
    """Half of the cross vector is a linear map. The other half is the same, with its low values masked out."""

    def __init__(self, width: int, recipe: Recipe) -> None:
        super().__init__()
        half = -(-width // 2)
        self.linear, self.mask_norm = nn.Linear(width, half), nn.LayerNorm(half)
        self.batch_norm = nn.BatchNorm1d(half) if recipe.batch_norm else nn.Identity()
        self.dropout = nn.Dropout(recipe.dropout)

    def forward(self, anchor: Tensor, values: Tensor) -> Tensor:
        half = self.batch_norm(self.linear(values))
        cross = torch.cat([half, half * self.mask_norm(half).relu()], 1)[:, : values.shape[1]]
        return self.dropout(torch.addcmul(values, anchor, cross))


class DCNv3(Body):
    options = ("cross_layers", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        super().__init__(count, recipe, outcomes)
        width = count * recipe.embedding_dim
        self.linear_layers = nn.ModuleList(MaskedCross(width, recipe) for _ in range(recipe.cross_layers))
        self.exponential_layers = nn.ModuleList(MaskedCross(width, recipe) for _ in range(recipe.cross_layers))
        self.output = nn.Linear(2 * width, outcomes)

    @property
    def output_bias(self) -> Tensor:
        return self.output.bias

    def forward(self, vectors: Tensor) -> Tensor:
        # The first halves of all vectors come first, so that each vector meets both halves of the cross vector.
        first = linear = exponential = torch.cat([half.flatten(1) for half in vectors.chunk(2, 2)], 1)
        for linear_layer, exponential_layer in zip(self.linear_layers, self.exponential_layers, strict=True):
            linear, exponential = linear_layer(first, linear), exponential_layer(exponential, exponential)
        return self.output(torch.cat([linear, exponential], 1) / 2).squeeze(1)
