"""Batch norm and dropout on one rank's part of a batch, with the results that they have on the whole of it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import LocalRows
from dlrm_pipeline.training.validation import local_rows


class AcrossWholeBatch(TorchFunctionMode):
    """Within the block, this replaces torch's two functions, so it covers every model and a user's own modules.

    A tensor's first dimension must be the batch's rows, or several entries for each row. Any other is left to torch.
    """

    def __init__(self, world: Ranks, local: LocalRows) -> None:
        super().__init__()
        self.world, self.local, self.rows = world, local, local_rows(local.batch_rows, world.size)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        is_replaced = function in (functional.batch_norm, functional.dropout) and keywords["training"]
        if not is_replaced or len(arguments[0]) % self.rows:
            return function(*arguments, **keywords)
        return (self._batch_norm if function is functional.batch_norm else self._dropout)(*arguments, **keywords)

    def _batch_norm(
        self,
        values: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """torch's SyncBatchNorm works on GPUs alone, and would count the padding."""
        channels_last, channels = values.float().movedim(1, -1), values.shape[1]
        by_row = channels_last.reshape(self.rows, -1, channels)
        own, count = by_row[: len(self.local.positions)], self.local.batch_rows * by_row.shape[1]
        mean = _SumOverRanks.apply(own.sum((0, 1)), self.world) / count
        variance = _SumOverRanks.apply((own - mean).square().sum((0, 1)), self.world) / count
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        return ((channels_last - mean) * scale + (0 if bias is None else bias)).movedim(-1, 1).to(values.dtype)

    def _dropout(self, values: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        """Every rank draws the whole batch's mask. Their generators thus stay alike, and a checkpoint needs one."""
        if not p:
            return values
        ones = values.new_ones(self.local.batch_rows, values.numel() // self.rows)
        positions = functional.pad(torch.from_numpy(self.local.positions), (0, self.rows - len(self.local.positions)))
        mask = functional.dropout(ones, p)[positions.to(values.device, non_blocking=True)].view(values.shape)
        return values.mul_(mask) if inplace else values * mask


class _SumOverRanks(torch.autograd.Function):
    """The loss is the sum of the ranks' losses, so the gradient is summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor, world: Ranks) -> Tensor:
        context.world = world
        return world.all_reduce(values.clone())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.world.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None
