"""From the last layer's heads to predictions, or to a loss and back. These restate `Outputs` and `Loss`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.weights_file import Weights
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.simd import Pointer
from dlrm_pipeline.model.constants import MAX_EXPONENT, MIN_PREDICTED_TARGET

LABEL, TARGET, SKEWED_TARGET = range(3)
NO_PARENT = -1


class _Head(NamedTuple):
    kind: int
    parent: int
    logit_shift: float = 0.0
    center: float = 0.0
    spread: float = 1.0


def describe_heads(outcomes: Sequence[Outcome], targets: Weights, logit_shift: float = 0.0) -> np.ndarray:
    """A record with the fields of `_Head` for each outcome. `targets` has the link of each regression target."""
    heads, names = [], [outcome.name for outcome in outcomes]
    for number, outcome in enumerate(outcomes):
        parent = NO_PARENT if outcome.given is None else names.index(outcome.given)
        if link := targets.get(str(number)):
            heads.append(
                _Head(SKEWED_TARGET if link["is_skewed"] else TARGET, parent, 0.0, link["center"], 2 * link["slope"])
            )
        else:
            heads.append(_Head(LABEL, parent, 0.0 if number else logit_shift))
    return np.array(heads, list(_Head.__annotations__.items()))


@inline
def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit >= 0 else small) / (1 + small)


@inline
def _logit(head: Any, value: float, parent: float) -> tuple[float, float, float]:
    """An outcome's logit, and its derivatives by the head's value and by its parent's logit."""
    if head.kind == LABEL:
        if head.parent == NO_PARENT:
            return value, 1.0, 0.0
        largest = max(-parent, -value, -parent - value)
        of_parent, of_own = math.exp(-parent - largest), math.exp(-value - largest)
        total = of_parent + of_own + math.exp(-parent - value - largest)
        return -largest - math.log(total), 1 - of_parent / total, 1 - of_own / total
    if head.kind == SKEWED_TARGET:
        amount = head.center * math.exp(min(max(value, -MAX_EXPONENT), MAX_EXPONENT))
        slope = amount * (abs(value) <= MAX_EXPONENT)
    else:
        amount, slope = head.center + head.spread * value / 2, head.spread / 2
    chance = 1.0 if head.parent == NO_PARENT else _sigmoid(parent)
    return chance * amount, chance * slope, chance * amount * (1 - chance)


@kernel
def add_predictions(heads: np.ndarray, values: np.ndarray, logits: np.ndarray, out: np.ndarray) -> None:
    """Add the predictions for the heads' values [rows, K] to `out`. `logits` is scratch space."""
    for row in range(len(values)):
        for number in range(len(heads)):
            head = heads[number]
            parent = 0.0 if head.parent == NO_PARENT else logits[head.parent]
            logits[number] = _logit(head, np.float64(values[row, number]), parent)[0]
            out[row, number] += _sigmoid(logits[number]) if head.kind == LABEL else logits[number]


@inline
def _loss(head: Any, logit: float, observed: float) -> tuple[float, float]:
    """The loss of one cell, and its derivative by the logit."""
    if head.kind == LABEL:
        logit += head.logit_shift
        loss = (logit + abs(logit)) / 2 - logit * observed + math.log(1 + math.exp(-abs(logit)))
        return loss, _sigmoid(logit) - observed
    variance = head.spread**2
    if head.kind == TARGET:
        return (logit - observed) ** 2 / variance / 2, (logit - observed) / variance
    predicted, observed = max(logit, MIN_PREDICTED_TARGET), max(observed, 0.0)
    deviance = (observed * math.log(observed / predicted) if observed else 0.0) + predicted - observed
    return deviance * head.center / variance, (1 - observed / predicted) * head.center / variance


@inline
def row_loss(
    heads: np.ndarray, values: Pointer, observed: Pointer, weights: Pointer, deltas: Pointer, scratch: np.ndarray
) -> float:
    """One row's share of the loss. Sets the deltas of its heads. `scratch` is float64 [K, 4]."""
    total = 0.0
    for number in range(len(heads)):
        head = heads[number]
        parent = 0.0 if head.parent == NO_PARENT else scratch[head.parent, 0]
        logit, scratch[number, 1], scratch[number, 2] = _logit(head, np.float64(values[number]), parent)
        loss, derivative = _loss(head, logit, np.float64(observed[number]))
        scratch[number, 0], scratch[number, 3] = logit, weights[number] * derivative
        total += weights[number] * loss
    for number in range(len(heads) - 1, -1, -1):  # A parent comes earlier, so its children have added to it by then.
        deltas[number] = scratch[number, 3] * scratch[number, 1]
        if heads[number].parent != NO_PARENT:
            scratch[heads[number].parent, 3] += scratch[number, 3] * scratch[number, 2]
    return total
