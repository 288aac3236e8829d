"""From the last layer's heads to a tile's loss, and back: the compiled forms of `Outputs` and `Loss`."""

import math
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import inline
from dlrm_pipeline.base.simd import Pointer
from dlrm_pipeline.model.outputs import MAX_EXPONENT
from dlrm_pipeline.training.loss import MIN_AMOUNT, Loss

LABEL, AMOUNT, SKEWED_AMOUNT = range(3)
NO_PARENT = -1


class _Head(NamedTuple):
    kind: int
    parent: int
    logit_shift: float = 0.0
    center: float = 0.0
    spread: float = 1.0


def describe_heads(loss: Loss) -> np.ndarray:
    """A record with the fields of `_Head` for each outcome."""
    heads = []
    for number, outcome in enumerate(loss.outputs.outcomes):
        parent = loss.outputs.parents.get(number, NO_PARENT)
        if outcome.is_amount:
            amount = loss.outputs.amount(number)
            scales = float(amount.center), float(amount.spread)
            heads.append(_Head(SKEWED_AMOUNT if amount.is_skewed else AMOUNT, parent, 0.0, *scales))
        else:
            heads.append(_Head(LABEL, parent, 0.0 if number else loss.logit_shift))
    return np.array(heads, list(_Head.__annotations__.items()))


@inline
def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit >= 0 else small) / (1 + small)


@inline
def _logit(head: Any, value: float, parent: float) -> tuple[float, float, float]:
    """From a head's value and its parent's logit: the outcome's logit, and its derivatives by those two."""
    if head.kind == LABEL:
        if head.parent == NO_PARENT:
            return value, 1.0, 0.0
        largest = max(-parent, -value, -parent - value)
        of_parent, of_own = math.exp(-parent - largest), math.exp(-value - largest)
        total = of_parent + of_own + math.exp(-parent - value - largest)
        return -largest - math.log(total), 1 - of_parent / total, 1 - of_own / total
    if head.kind == SKEWED_AMOUNT:
        amount = head.center * math.exp(min(max(value, -MAX_EXPONENT), MAX_EXPONENT))
        slope = amount * (abs(value) <= MAX_EXPONENT)
    else:
        amount, slope = head.center + head.spread * value / 2, head.spread / 2
    chance = 1.0 if head.parent == NO_PARENT else _sigmoid(parent)
    return chance * amount, chance * slope, chance * amount * (1 - chance)


@inline
def _loss(head: Any, logit: float, observed: float) -> tuple[float, float]:
    """The loss of one cell, and its derivative by the logit."""
    if head.kind == LABEL:
        logit += head.logit_shift
        loss = (logit + abs(logit)) / 2 - logit * observed + math.log(1 + math.exp(-abs(logit)))
        return loss, _sigmoid(logit) - observed
    variance = head.spread**2
    if head.kind == AMOUNT:
        return (logit - observed) ** 2 / variance / 2, (logit - observed) / variance
    predicted, observed = max(logit, MIN_AMOUNT), max(observed, 0.0)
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
