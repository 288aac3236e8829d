"""The training loss: the log loss of each label and the deviance of each amount, added up by `--task-weights`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from dlrm_pipeline.loading.collate import Tensors, outcome_columns
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.outputs import Amount, as_columns
from dlrm_pipeline.storage.dataset import Data


class Loss:
    """A weighted mean over rows. An empty cell adds nothing to it, so all outcomes have the same normaliser."""

    def __init__(self, model: Network, data: Data) -> None:
        self.outputs, kept = model.outputs, data.options.keep_negatives
        self.task_weights = model.architecture.recipe.task_weights or (1.0,) * len(self.outputs.outcomes)
        # Down-sampling negatives multiplies the odds of a click. The loss allows for that, so the model's own logits
        # stay those of the full data.
        self.logit_shift = -math.log(kept)
        # No shift would be right for the further outcomes. For them, a kept negative counts for the dropped ones too.
        self.clicked_weight = data.rows["train"] / (data.rows["train"] + data.record.downsampled_rows)
        self.unclicked_weight = self.clicked_weight / kept

    def __call__(self, logits: Tensor, batch: Tensors, shares: Tensor | None = None) -> Tensor:
        """`shares` [B] is each row's share of the whole batch's weight, over all ranks. None means equal shares."""
        if len(self.task_weights) == 1 and not self.outputs.amounts:
            logits = logits + self.logit_shift if self.logit_shift else logits
            return binary_cross_entropy_with_logits(
                logits, batch["labels"], shares, reduction="mean" if shares is None else "sum"
            )
        losses = self._row_losses(logits, batch)
        return losses.mean() if shares is None else (losses * shares).sum()

    def _row_losses(self, logits: Tensor, batch: Tensors) -> Tensor:
        values = outcome_columns(batch)
        cells = zip(as_columns(logits).unbind(1), values.nan_to_num().unbind(1), strict=True)
        losses = [self.task_weights[number] * self._of_outcome(number, *pair) for number, pair in enumerate(cells)]
        if len(losses) == 1:
            return losses[0]
        further = torch.stack(losses[1:], 1).masked_fill(batch["outcomes"].isnan(), 0).sum(1)
        if self.logit_shift:
            further = further * torch.where(batch["labels"] > 0, self.clicked_weight, self.unclicked_weight)
        return losses[0] + further

    def _of_outcome(self, number: int, logits: Tensor, values: Tensor) -> Tensor:
        if self.outputs.outcomes[number].is_amount:
            return _half_deviance(self.outputs.amount(number), logits, values)
        return binary_cross_entropy_with_logits(logits + (0 if number else self.logit_shift), values, reduction="none")


def _half_deviance(amount: Amount, predicted: Tensor, values: Tensor) -> Tensor:
    """Poisson's for a skewed amount, and else the squared error. The mean minimises both, so neither adds a bias."""
    squared = ((predicted - values) / amount.deviation).square() / 2
    positive, counted = predicted.clamp(min=1e-20), values.clamp(min=0)
    poisson = torch.xlogy(counted, counted) - counted * positive.log() + positive - counted
    return torch.where(amount.is_skewed, poisson / amount.deviation * (amount.center / amount.deviation), squared)
