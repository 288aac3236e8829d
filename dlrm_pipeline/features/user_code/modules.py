"""A user's module as a network's body. Shapes: B rows, F vectors of width D, and K outcomes."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.body import Body
from dlrm_pipeline.model.bodies.dlrm import DLRMBody
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.user_code import CUSTOM, MODULE_OPTIONS, UserCode, missing_code
from dlrm_pipeline.storage import migrations

# Two sizes show a module that works for only one.
_TRIAL_ROWS = (2, 5)


class UserModel(Body):
    """The user's module, and a bias with which training can start at each outcome's mean."""

    def __init__(self, module: nn.Module, outcomes: int) -> None:
        nn.Module.__init__(self)
        self.module, self.bias = module, nn.Parameter(torch.zeros(outcomes))

    @property
    def output_bias(self) -> Tensor:
        return self.bias

    def forward(self, vectors: Tensor) -> Tensor:
        return (self.module(vectors).reshape(-1, len(self.bias)) + self.bias).squeeze(1)


def with_module_name(architecture: Architecture, code: UserCode) -> Recipe:
    """The architecture's recipe, with the name of the module's class."""
    with torch.random.fork_rng(devices=[]):
        given = (option for option in MODULE_OPTIONS if option in code)
        names: Any = {option: CUSTOM + type(_make(option, code, architecture)).__name__ for option in given}
    return dataclasses.replace(architecture.recipe, **names)


def build_user_body(architecture: Architecture, code: UserCode) -> Body:
    """The body around the module that the recipe records, which `code` must hold."""
    recorded, outcomes = architecture.recipe.user_module, len(architecture.schema.outcomes)
    for option in (code.keys() & MODULE_OPTIONS) - recorded.keys():
        raise PipelineError(f"This run has no custom {option}. Leave out {option}=.")
    ((option, name),) = recorded.items()
    if option not in code:
        raise missing_code(option, name)
    module, name = _make(option, code, architecture), name.removeprefix(CUSTOM)
    if not migrations.names_module(name, code[option], module):
        raise PipelineError(
            f"This run was trained with the {option} {name}, not {type(module).__name__}. Pass the same one."
        )
    if option == "model":
        _output_width(module, architecture, outcomes)
        return UserModel(module, outcomes)
    return DLRMBody(architecture.vectors, architecture.recipe, outcomes, (module, _output_width(module, architecture)))


def _make(option: str, code: UserCode, architecture: Architecture) -> nn.Module:
    if isinstance(given := code[option], nn.Module):
        return copy.deepcopy(given)  # The user's module stays untrained, so it gives the same run when used again.
    sizes = {"count": architecture.vectors, "width": architecture.recipe.embedding_dim}
    sizes |= {"outcomes": len(architecture.schema.outcomes)} if option == "model" else {}
    wanted = f"{option}= must make an nn.Module from ({', '.join(sizes)}), here {tuple(sizes.values())}"
    try:
        module = given(*sizes.values())
    except Exception as error:
        raise PipelineError(f"{wanted}, and this one failed: {error!r}") from error
    if not isinstance(module, nn.Module):
        raise PipelineError(f"{wanted}, and this one made a {type(module).__name__}.")
    return module


def _output_width(module: nn.Module, architecture: Architecture, outcomes: int | None = None) -> int:
    """Try a module out. A model must give `outcomes` numbers for each row, and an interaction any fixed count."""
    shape, width = (architecture.vectors, architecture.recipe.embedding_dim), outcomes
    whose, result = ("A model", f"logits [B, {outcomes}]") if outcomes else ("An interaction", "features [B, K]")
    wanted = f"{whose} must map vectors [B, {shape[0]}, {shape[1]}] to {result}"
    for rows in _TRIAL_ROWS:
        try:
            with torch.no_grad():
                output = module.eval()(torch.zeros(rows, *shape))
        except Exception as error:
            raise PipelineError(f"{wanted}, and for B = {rows} this one failed: {error!r}") from error
        found = list(output.shape) if isinstance(output, Tensor) else None
        width = width or (found[-1] if found else None)
        if found != [rows, width] and not (outcomes == 1 and found == [rows]):
            gave = f"a {type(output).__name__}" if found is None else found
            raise PipelineError(f"{wanted}, and for B = {rows} this one gave {gave}.")
    module.train()
    return width or 0
