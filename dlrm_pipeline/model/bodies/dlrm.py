"""The DLRM (Naumov et al., arXiv:1906.00091): an interaction of the vectors, then the top MLP."""

from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP, HasFastPath
from dlrm_pipeline.options.recipe import Recipe


class DLRMBody(Body):
    options = ("top_mlp", "interaction", "cross_layers", "cross_rank", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int, given: tuple[nn.Module, int] | None = None) -> None:
        """`given` is an interaction and the count of its features, in place of the one that the recipe names."""
        super().__init__(count, recipe, outcomes)
        self.interaction, features = given or built_in_interaction(count, recipe)
        self.top = MLP([features, *recipe.top_mlp, outcomes], recipe=recipe)

    @property
    def output_bias(self) -> Tensor:
        return self.top.layers[-1].bias

    def forward(self, vectors: Tensor) -> Tensor:
        return self.top(self.interaction(vectors)).squeeze(1)


class _FastDot(torch.autograd.Function):
    """The products are symmetric, so the backward pass needs one gather and one product.

    The gradient of the passed vectors is added to that in place. Autograd would pad it to the size of all vectors.
    """

    @staticmethod
    def forward(context: Any, vectors: Tensor, passed: int, pairs: Tensor, mirror: Tensor) -> Tensor:
        context.save_for_backward(vectors, mirror)
        context.passed = passed
        return _dot_features(vectors, passed, pairs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        vectors, mirror = context.saved_tensors
        rows, count, width = vectors.shape
        of_passed, of_pairs = gradient.tensor_split([context.passed * width], 1)
        square = of_pairs.gather(1, mirror.expand(rows, -1)).view(rows, count, count)
        square.diagonal(dim1=1, dim2=2).zero_()
        of_vectors = torch.bmm(square.to(vectors.dtype), vectors)
        of_vectors[:, : context.passed].add_(of_passed.unflatten(1, (context.passed, width)))
        return of_vectors, None, None, None


def _dot_features(vectors: Tensor, passed: int, pairs: Tensor) -> Tensor:
    products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    return torch.cat([vectors[:, :passed].flatten(1), products.gather(1, pairs.expand(products.shape[0], -1))], 1)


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
            return _FastDot.apply(vectors, self.passed, self.pairs, self.mirror)
        return _dot_features(vectors, self.passed, self.pairs)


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


def built_in_interaction(count: int, recipe: Recipe) -> tuple[nn.Module, int]:
    """The module, and the count of the features that it gives."""
    width = count * recipe.embedding_dim
    if recipe.interaction == "cross":
        return Cross(width, recipe.cross_layers, recipe.cross_rank), width
    if recipe.interaction == "concat":
        return nn.Flatten(1), width
    dot = Dot(count, passed=1 if recipe.interaction == "dot" else count)
    return dot, dot.passed * recipe.embedding_dim + len(dot.pairs)
