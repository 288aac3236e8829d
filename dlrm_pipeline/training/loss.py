"""The training loss: the log loss of each label and the deviance of each target, added up by `--task-weights`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.loading.collate import Tensors, outcome_columns
from dlrm_pipeline.metrics.unknown_cells import known_shares, row_factors
from dlrm_pipeline.model.constants import MIN_PREDICTED_TARGET
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.outputs import Outputs, TargetLink, as_columns, sample_outcomes
from dlrm_pipeline.storage.dataset import Data


def down_sampling_shift(data: Data) -> float:
    """Down-sampling negatives multiplies the odds of a click.

    The loss adds this to a logit, so the model's own logits stay those of the full data.
    """
    return -math.log(data.options.keep_negatives)


class Loss:
    """A weighted mean over rows. An empty cell adds nothing to it, so all outcomes have the same normaliser."""

    def __init__(self, model: Network, data: Data) -> None:
        self.outputs, kept = model.outputs, data.options.keep_negatives
        self.task_weights = _checked_task_weights(model.architecture.recipe.task_weights, model.outputs)
        self.logit_shift = down_sampling_shift(data)
        # No shift would be right for the further outcomes. For them, a kept negative counts for the dropped ones too.
        self._clicked_weight = data.rows["train"] / (data.rows["train"] + data.record.downsampled_rows)
        self._unclicked_weight = self._clicked_weight / kept
        parents = model.outputs.parents
        self._known_shares = known_shares(*sample_outcomes(data), parents) if parents else {}

    def __call__(self, logits: Tensor, batch: Tensors, shares: Tensor | None = None) -> Tensor:
        """`shares` [B] is each row's share of the whole batch's weight, over all ranks. None means equal shares."""
        if len(self.task_weights) == 1 and not self.outputs.amounts:
            logits = logits + self.logit_shift if self.logit_shift else logits
            return binary_cross_entropy_with_logits(
                logits, batch["labels"], shares, reduction="mean" if shares is None else "sum"
            )
        values = outcome_columns(batch)
        cells = zip(as_columns(logits).unbind(1), values.nan_to_num().unbind(1), strict=True)
        losses = torch.stack([self._of_outcome(number, *pair) for number, pair in enumerate(cells)], 1)
        by_row = (losses * self.cell_weights(values)).sum(1)
        return by_row.mean() if shares is None else (by_row * shares).sum()

    def cell_weights(self, values: Tensor) -> Tensor:
        """How much each of the outcomes' values [B, K] counts, within its row's weight."""
        filled = (~values.isnan()).to(values.dtype).unbind(1)
        further = torch.where(values[:, 0] > 0, self._clicked_weight, self._unclicked_weight) if self.logit_shift else 1
        columns, parents = values.unbind(1), self.outputs.parents
        factors = [1] + [
            further * row_factors(number, columns, parents, self._known_shares, torch)
            for number in range(1, len(filled))
        ]
        parts = zip(self.task_weights, factors, filled, strict=True)
        return torch.stack([weight * factor * is_filled for weight, factor, is_filled in parts], 1)

    def _of_outcome(self, number: int, logits: Tensor, values: Tensor) -> Tensor:
        if self.outputs.outcomes[number].is_regression:
            return _half_deviance(self.outputs.link(number), logits, values)
        return binary_cross_entropy_with_logits(logits + (0 if number else self.logit_shift), values, reduction="none")


def _half_deviance(link: TargetLink, predicted: Tensor, values: Tensor) -> Tensor:
    """Poisson's for a skewed target, and else the squared error. The mean minimises both, so neither adds a bias."""
    squared = ((predicted - values) / link.spread).square() / 2
    positive, counted = predicted.clamp(min=MIN_PREDICTED_TARGET), values.clamp(min=0)
    poisson = torch.xlogy(counted, counted) - counted * positive.log() + positive - counted
    return torch.where(link.is_skewed, poisson / link.spread * (link.center / link.spread), squared)


def _checked_task_weights(weights: tuple[float, ...], outputs: Outputs) -> tuple[float, ...]:
    names = [outcome.name for outcome in outputs.outcomes]
    if weights and len(names) == 1:
        raise PipelineError(f"--task-weights needs several outcomes, and the only one is {names[0]}. Leave it out.")
    if weights and (len(weights) != len(names) or not any(weights)):
        raise PipelineError(
            f"--task-weights takes a number for each of {listing(names)}, in that order, and not all 0."
        )
    return weights or (1.0,) * len(names)
