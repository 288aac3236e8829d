"""The step of one rank among several, and the back end that uses it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds
from dlrm_pipeline.backends.distributed.saving import save_interleaved
from dlrm_pipeline.backends.distributed.sharded_lookup import ShardedLookup
from dlrm_pipeline.backends.distributed.whole_batch import AcrossWholeBatch
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.model.weights import table_file, table_tensors
from dlrm_pipeline.options.recipe import CUSTOM, Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.backend import Backend
from dlrm_pipeline.training.sparse_lookup import SparseLookup
from dlrm_pipeline.training.step import Step, StepFunction
from dlrm_pipeline.training.validation import HeldOutRows


class RankStep(Step):
    """The step of one rank. It learns from a `LocalBatch`, and returns this rank's part of the mean loss."""

    world: Ranks

    def make_lookup(self, dtype: torch.dtype) -> SparseLookup:
        return ShardedLookup(self.model.embeddings.groups, self.world, dtype)

    def _rows_of(self, batch: Any) -> int:
        return int(batch.local.batch_rows)

    def _forward_context(self, batch: Any) -> AbstractContextManager[object]:
        """Make batch norm and dropout see the whole batch. That slows each operation, so other models go without."""
        is_needed = self._batch_norms or self.recipe.dropout or self.recipe.interaction.startswith(CUSTOM)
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

    step_class = RankStep

    def __init__(self, world: Ranks, own: Backend) -> None:
        self.world, self._ranks, self._own = world, world, own

    def accelerate(self, step: Step, batch: Tensors, console: Console) -> StepFunction:
        return self._own.accelerate(step, batch, console)

    def feeds(self, dataset: ClickDataset, recipe: Recipe, first_step: int) -> Feeds:
        return RankFeeds(dataset, recipe.batch_size, recipe.stream_seed, first_step, self.world.rank, self.world.size)

    def held_out_rows(self, data: Data) -> HeldOutRows:
        return self._own.held_out_rows(data)

    def scoring_lookups(self, model: ClickModel) -> Sequence[Lookup]:
        return [ShardedLookup(network.embeddings.groups, self._ranks, torch.float32) for network in model.networks]
