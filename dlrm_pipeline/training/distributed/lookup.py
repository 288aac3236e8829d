"""Embedding lookups across ranks, and the way back for their gradients.

Every rank reads the whole batch, so ids need not be sent. The owner of a sharded table looks it up for all rows and
sends each rank its slice. Replicated tables are small, and their gradients are summed as dense tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dlrm_pipeline.model.embeddings import TableGroup
from dlrm_pipeline.training.distributed.world import World
from dlrm_pipeline.training.lookup import RowGradients, SparseLookup


class ShardedLookup(SparseLookup):
    def __init__(self, groups: Sequence[TableGroup], world: World, dtype: torch.dtype) -> None:
        super().__init__(groups, world.device, dtype)
        self.world = world
        self.sharded = [group for group in groups if group.place.owner is not None]
        self.sharded.sort(key=lambda group: group.place.owner or 0)
        self.owned = [group for group in self.sharded if group.is_local]

    def local_slice(self, tensor: Tensor) -> Tensor:
        return self.world.local_slice(tensor)

    def all_gather_rows(self, tensor: Tensor) -> Tensor:
        return self.world.all_gather_rows(tensor)

    def fetch(self, indices: Tensor) -> list[Tensor]:
        local, whole = self.world.local_slice(indices), self.world.padded(indices)
        self.rows = {
            group: group.rows(whole if group in self.owned else local) for group in self.groups if group.is_local
        }
        embeddings = {group: self.gather(group) for group in self.rows}
        if self.sharded:
            # Each rank's part is contiguous: first its rows of one owned group, then those of the next.
            parts = [embeddings[group].view(self.world.size, -1) for group in self.owned]
            sent = torch.cat(parts, 1).flatten() if parts else local.new_empty(0, dtype=self.dtype)
            received = self.world.all_to_all(sent, *self._exchange_sizes(len(local)))
            pieces = received.split([self._size(group, len(local)) for group in self.sharded])
            for group, piece in zip(self.sharded, pieces, strict=True):
                embeddings[group] = piece.view(len(local), len(group.slot_list), -1)
        return [embeddings[group] for group in self.groups]

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        by_group = dict(zip(self.groups, gradients, strict=True))
        if self.sharded:
            rows = len(gradients[0])
            sent = torch.cat([by_group[group].flatten() for group in self.sharded])
            received = self.world.all_to_all(sent, *reversed(self._exchange_sizes(rows)))
            if sizes := [self._size(group, rows) for group in self.owned]:
                by_group |= zip(self.owned, received.view(self.world.size, -1).split(sizes, 1), strict=True)
        routed = self.by_row(by_group)
        for group, (used, gradient) in routed.items():
            if group.place.owner is None:
                dense = torch.zeros_like(group.weight).index_add_(0, used.flatten(), gradient.float().flatten(0, 1))
                summed = self.world.all_reduce(dense.to(self.device)).to(dense.device)
                routed[group] = torch.arange(len(dense), device=dense.device).unsqueeze(1), summed.unsqueeze(1)
        return routed

    def _size(self, group: TableGroup, rows: int) -> int:
        return rows * len(group.slot_list) * group.weight.shape[1]

    def _exchange_sizes(self, rows: int) -> tuple[list[int], list[int]]:
        """How many numbers this rank's tables send to each rank, and each rank's tables send to this one."""
        by_owner = [
            sum(self._size(group, rows) for group in self.sharded if group.place.owner == rank)
            for rank in range(self.world.size)
        ]
        return [by_owner[self.world.rank]] * self.world.size, by_owner
