"""The DLRM's interactions: modules from vectors [B, F, D] to features [B, K]. The bottom MLP's output is vector 0."""

from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.mlp import HasFastPath
from dlrm_pipeline.options.recipe import Recipe


class _PairProducts(torch.autograd.Function):
    """The dot products of all pairs. They are symmetric, so the backward pass needs one gather and one product."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, pairs: Tensor, mirror: Tensor) -> Tensor:
        context.save_for_backward(vectors, mirror)
        return _pair_products(vectors, pairs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        vectors, mirror = context.saved_tensors
        rows, count, _ = vectors.shape
        square = gradient.gather(1, mirror.expand(rows, -1)).view(rows, count, count)
        square.diagonal(dim1=1, dim2=2).zero_()
        return torch.bmm(square.to(vectors.dtype), vectors), None, None


def _pair_products(vectors: Tensor, pairs: Tensor) -> Tensor:
    products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    return products.gather(1, pairs.expand(products.shape[0], -1))


class Dot(HasFastPath):
    """The first `passed` vectors, then the product of each pair: (1,0), (2,0), (2,1), ..."""

    pairs: Tensor
    mirror: Tensor

    def __init__(self, count: int, passed: int) -> None:
        super().__init__()
        self.passed = passed
        rows, columns = torch.tril_indices(count, count, -1)
        mirror = torch.zeros(count, count, dtype=torch.int64)
        mirror[rows, columns] = mirror[columns, rows] = torch.arange(len(rows))
        self.register_buffer("pairs", rows * count + columns, persistent=False)
        self.register_buffer("mirror", mirror.flatten(), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        if self.fast and len(self.pairs):
            products = _PairProducts.apply(vectors, self.pairs, self.mirror)
        else:
            products = _pair_products(vectors, self.pairs)
        return torch.cat([vectors[:, : self.passed].flatten(1), products], 1)


class Cross(nn.Module):
    """DCNv2's low-rank cross network: x becomes x0 * (U V x + b) + x in each layer."""

    def __init__(self, width: int, layers: int, rank: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        first = crossed = vectors.flatten(1)
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed


def built_in_interaction(count: int, recipe: Recipe) -> nn.Module:
    if recipe.interaction == "cross":
        return Cross(count * recipe.embedding_dim, recipe.cross_layers, recipe.cross_rank)
    if recipe.interaction == "concat":
        return nn.Flatten(1)
    return Dot(count, passed=1 if recipe.interaction == "dot" else count)
