"""loss=: a user's function from logits and labels to a loss for each row."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors, outcome_columns
from dlrm_pipeline.model.devices import is_out_of_memory
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.outputs import as_columns
from dlrm_pipeline.options.user_code import missing_code
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import Plan, TrainingFeature
from dlrm_pipeline.training.loss import Loss
from dlrm_pipeline.training.step import Step


class UserLoss(Loss):
    """The function gets [B] for one outcome, and [B, K] for several, where it may also give a loss for each cell.

    Row weights, down-sampling, --task-weights and empty cells count as they do for the built-in loss.
    """

    def __init__(self, model: Network, data: Data, function: Any) -> None:
        super().__init__(model, data)
        self.function = copy.deepcopy(function).to(model.device) if isinstance(function, nn.Module) else function
        self._shifts = torch.tensor([self.logit_shift] + [0.0] * (len(self.task_weights) - 1), device=model.device)

    def __call__(self, logits: Tensor, batch: Tensors, shares: Tensor | None = None) -> Tensor:
        values, logits = outcome_columns(batch), as_columns(logits) + self._shifts
        weights = self.cell_weights(values)
        # A row's loss cannot be taken apart by outcome. So the logits keep their values, and each cell's weight scales
        # the gradient that comes back through it.
        scaled = logits.detach() + weights * (logits - logits.detach())
        losses = self._checked_losses(scaled.squeeze(1), values.nan_to_num().squeeze(1))
        by_row = (losses * (weights > 0) if losses.shape == weights.shape else losses).sum(1)
        return by_row.mean() if shares is None else (by_row * shares).sum()

    def _checked_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[B, 1] or [B, K]"""
        rows, shape = len(logits), list(logits.shape)
        wanted = f"loss= must map logits {shape} and labels {shape} to a loss for each row, [{rows}]"
        try:
            losses = self.function(logits, labels)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise PipelineError(f"{wanted}, and this one failed: {error!r}") from error
        if not isinstance(losses, Tensor):
            raise PipelineError(f"{wanted}, and this one gave a {type(losses).__name__}. Return a tensor.")
        if list(losses.shape) not in ([rows], [rows, 1], shape):
            remedy = "" if losses.dim() else " Take no mean or sum: give torch's losses reduction='none'."
            raise PipelineError(f"{wanted}, and this one gave {list(losses.shape)}.{remedy}")
        if not losses.requires_grad:
            raise PipelineError(f"{wanted}, and this one's result has no gradient. Use torch's operations throughout.")
        return as_columns(losses)


class UserLossTraining(TrainingFeature):
    def prepare(self, plan: Plan, step: Step, data: Data) -> None:
        if "loss" not in plan.code:
            raise missing_code("loss", str(step.recipe.loss))
        step.loss = UserLoss(step.model, data, plan.code["loss"])
        # A trial on a batch of zeros finds a mistake before anything is written.
        shape, device = (step.full_batch, len(data.schema.outcomes)), step.world.device
        zeros = torch.zeros(shape, device=device)
        batch = {"labels": zeros[:, 0]} | ({"outcomes": zeros[:, 1:]} if shape[1] > 1 else {})
        step.loss(torch.zeros(shape, device=device, requires_grad=True), batch)
