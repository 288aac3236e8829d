"""What turns the vectors into logits: the base class of the models, and a user's own interaction."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dlrm_pipeline import registry
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.recipe import CUSTOM, Recipe
from dlrm_pipeline.storage import migrations


class Body(nn.Module):
    """Maps vectors [B, F, D] to a head for each outcome: [B] for one, and [B, K] for several.

    With numeric columns, vector 0 is the bottom MLP's output.
    To run on a GPU and to export, `forward` must not read values back to the host or branch on them.
    """

    options: ClassVar[tuple[str, ...]] = ()
    """The options tagged BODY that this body reads. Giving any other is an error."""

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        """`count` is F, `recipe.embedding_dim` is D, and `outcomes` is K."""
        super().__init__()

    @property
    def output_bias(self) -> Tensor:
        """The parameter [K] that is added to the heads last. Training starts it at each outcome's mean."""
        raise NotImplementedError


def body_class(model: str) -> type[Body]:
    body: type[Body] = registry.find(registry.MODELS[model])
    return body


CustomInteraction = nn.Module | Callable[[int, int], nn.Module]
"""A module from [B, F, D] to [B, K], or a class or function that makes one from F and D."""


def pop_custom_interaction(keywords: dict[str, Any]) -> CustomInteraction | None:
    """Remove a module from the keywords, where the options would expect a name."""
    return keywords.pop("interaction") if callable(keywords.get("interaction")) else None


def recorded_name(custom: CustomInteraction, count: int, width: int) -> str:
    with torch.random.fork_rng(devices=[]):
        return CUSTOM + type(_instantiate(custom, count, width)).__name__


def build_custom_interaction(custom: CustomInteraction | None, count: int, recipe: Recipe) -> nn.Module | None:
    """The user's module, checked against the one that the recipe records. None if the recipe has none."""
    if not recipe.interaction.startswith(CUSTOM):
        if custom is not None:
            raise PipelineError("This model has no custom interaction. Leave out interaction=.")
        return None
    if custom is None:
        raise PipelineError(
            f"This model has the interaction {recipe.interaction}, and folders hold no code. In Python, pass the same "
            "module as interaction=, for example to load; export then makes a model that needs no code."
        )
    module, recorded = _instantiate(custom, count, recipe.embedding_dim), recipe.interaction.removeprefix(CUSTOM)
    if not migrations.names_interaction(recorded, custom, module):
        raise PipelineError(
            f"This model was trained with the interaction {recorded}, not {type(module).__name__}. Pass the same one."
        )
    return module


def _instantiate(custom: CustomInteraction, count: int, width: int) -> nn.Module:
    # A copy leaves the user's module untrained, so that it gives the same run when it is used again.
    module = copy.deepcopy(custom) if isinstance(custom, nn.Module) else custom(count, width)
    if not isinstance(module, nn.Module):
        raise PipelineError(f"interaction= must make an nn.Module from F and D, and made a {type(module).__name__}.")
    return module
