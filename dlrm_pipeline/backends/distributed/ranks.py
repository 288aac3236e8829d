"""The step of one rank among several, and its back end. Batch norm and dropout act as they do on the whole batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import LocalRows, RankFeeds
from dlrm_pipeline.backends.distributed.saving import save_interleaved
from dlrm_pipeline.backends.distributed.sharded_lookup import ShardedLookup
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.model.weights import table_file, table_tensors
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.backend import Backend
from dlrm_pipeline.training.sparse_lookup import SparseLookup
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.validation import HeldOutRows, local_rows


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


class RankStep(Step):
    """The step of one rank. It learns from a `LocalBatch`, and returns this rank's part of the mean loss."""

    world: Ranks

    def make_lookup(self, dtype: torch.dtype) -> SparseLookup:
        return ShardedLookup(self.model.embeddings.groups, self.world, dtype)

    def _rows_of(self, batch: Any) -> int:
        return int(batch.local.batch_rows)

    def _forward_context(self, batch: Any) -> AbstractContextManager[object]:
        """Make batch norm and dropout see the whole batch. That slows each operation, so other models go without."""
        is_needed = self._batch_norms or self.recipe.dropout or self.recipe.user_module
        return AcrossWholeBatch(self.world, batch.local) if is_needed else nullcontext()

    def _weight_shares(self, batch: Any) -> Tensor:
        """The rows that pad the batch have no weight."""
        weights = batch["weights"] if "weights" in batch else torch.ones_like(batch["labels"])
        own = weights[: len(batch.local.positions)].double()  # So that the sum cannot overflow.
        total = self.world.all_reduce(own.sum()).clamp(min=1e-300) if "weights" in batch else batch.local.batch_rows
        return nn.functional.pad((own / total).float(), (0, len(weights) - len(own)))

    def save_spread_tables(self, folder: Path) -> list[str]:
        """All ranks take part in each table."""
        names = []
        for table, group in self.model.embeddings.local_tables():
            if group.place.is_split:
                names.append(table_file(self.model.architecture, table))
                local = table_tensors(table, group, self.tables[group].state)
                save_interleaved(folder / names[-1], local, table.rows, self.world)
        return names[self.world.rank :: self.world.size]


class RanksBackend(Backend):
    """Leaves the speed of each rank to the back end of its device."""

    world: Ranks
    step_class = RankStep

    def __init__(self, world: Ranks, own: Backend) -> None:
        self.world, self._own = world, own

    def accelerate(self, step: Step, batch: Tensors, console: Console) -> StepFunction:
        return self._own.accelerate(step, batch, console)

    def feeds(self, dataset: ClickDataset, recipe: Recipe, first_step: int) -> Feeds:
        return RankFeeds(dataset, recipe.batch_size, recipe.stream_seed, first_step, self.world.rank, self.world.size)

    def held_out_rows(self, data: Data) -> HeldOutRows:
        return self._own.held_out_rows(data)

    def scoring_lookups(self, model: ClickModel) -> Sequence[Lookup]:
        return [ShardedLookup(network.embeddings.groups, self.world, torch.float32) for network in model.networks]
