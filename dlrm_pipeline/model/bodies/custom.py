"""Interactions that users write. A folder records only the name of the module's class, never its code."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.recipe import CUSTOM, Recipe
from dlrm_pipeline.storage import migrations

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
