"""The DLRM (Naumov et al., arXiv:1906.00091): an interaction of the vectors, then the top MLP."""

from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.mlp import MLP, HasFastPath
from dlrm_pipeline.options.recipe import Recipe


class DLRMBody(Body):
    options = ("top_mlp", "interaction", "cross_layers", "cross_rank", "dropout", "batch_norm")

    def __init__(self, count: int, recipe: Recipe, outcomes: int, interaction: nn.Module | None = None) -> None:
        """`interaction` is a module of the user's, in place of the one that the recipe names."""
        super().__init__(count, recipe, outcomes)
        self.interaction = built_in_interaction(count, recipe) if interaction is None else interaction
        self.top = MLP(
            [_output_width(self.interaction, count, recipe.embedding_dim), *recipe.top_mlp, outcomes], recipe=recipe
        )

    @property
    def output_bias(self) -> Tensor:
        return self.top.layers[-1].bias

    def forward(self, vectors: Tensor) -> Tensor:
        return self.top(self.interaction(vectors)).squeeze(1)


def _output_width(interaction: nn.Module, count: int, width: int) -> int:
    wanted = f"An interaction must map vectors [B, {count}, {width}] to features [B, K]"
    try:
        with torch.no_grad():
            output = interaction.eval()(torch.zeros(2, count, width))
    except (RuntimeError, TypeError) as error:
        raise PipelineError(f"{wanted}, and this one failed: {error}") from error
    interaction.train()
    if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
        raise PipelineError(f"{wanted}, and for B = 2 this one gave {getattr(output, 'shape', type(output))}.")
    return output.shape[1]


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


def built_in_interaction(count: int, recipe: Recipe) -> nn.Module:
    if recipe.interaction == "cross":
        return Cross(count * recipe.embedding_dim, recipe.cross_layers, recipe.cross_rank)
    if recipe.interaction == "concat":
        return nn.Flatten(1)
    return Dot(count, passed=1 if recipe.interaction == "dot" else count)
