"""The DLRM (Naumov et al., arXiv:1906.00091): an interaction of the vectors, then the top MLP."""

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.bodies.base import Body
from dlrm_pipeline.model.bodies.interactions import built_in_interaction
from dlrm_pipeline.model.mlp import MLP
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
