"""Trial steps that leave no trace, and whether two ways to take a step agree."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.training.step import Step, StepFunction

_Watched = list[tuple[Tensor, Tensor | None]]
"""Tensors, each with the rows of it that matter, or None for all."""
# Relative to the size of the update. bf16 rounds differently in the two steps; a wrong kernel is off by far more.
_TOLERANCE = 0.1


def loss_and_updates(step: Step, function: StepFunction, batch: Tensors) -> list[Tensor]:
    """The loss of one step, and its change to each tensor."""
    with rolled_back(step, batch) as changed:
        before, loss = _read(changed), function(batch)
        return [loss.clone(), *(after - old for after, old in zip(_read(changed), before, strict=True))]


def agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    # Adam's first update is the sign of the gradient, which rounding flips where that is near zero.
    # The sum of differences, unlike their norm, is not dominated by those few.
    return all(
        bool((ours - theirs).abs().sum() <= _TOLERANCE * theirs.abs().sum() + 1e-12 * theirs.numel())
        for ours, theirs in zip(actual, expected, strict=True)
    )


@contextmanager
def rolled_back(step: Step, batch: Tensors) -> Iterator[_Watched]:
    """Steps on `batch` within this block are undone. Yields the weights and table state that they change."""
    updated, device = step.lookup.updated_rows(step.model.table_indices(batch)), step.world.device
    changed: _Watched = [(step.flat.values, None)]
    whole = [step.flat.values, *step.optimizer.state.values(), step.optimizer.steps, *step.model.buffers()]
    for group, optimizer in step.tables.items():
        tensors, rows = (optimizer.weight, *optimizer.state.values()), updated[group].unique()
        changed += [(tensor, rows) for tensor in tensors]
        whole += [optimizer.steps, *(tensors if step.recipe.table_optimizer == "adam" else ())]
    watched = changed + [(tensor, None) for tensor in whole]
    before = _read(watched)
    # A user's interaction may count its steps in a plain attribute.
    custom = step.model.body.modules() if step.recipe.interaction.startswith(CUSTOM) else ()
    attributes = [(module, vars(module).copy()) for module in custom]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield changed
    finally:
        for (tensor, rows), values in zip(watched, before, strict=True):
            tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)
        for module, saved in attributes:
            module.__dict__ = saved


def _read(tensors: _Watched) -> list[Tensor]:
    return [tensor.clone() if rows is None else tensor[rows] for tensor, rows in tensors]
