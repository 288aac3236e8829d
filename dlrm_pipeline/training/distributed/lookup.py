"""Table rows out to the ranks that need them, and their gradients back.

Every rank reads the whole batch, so ids need not travel. The owner of a sharded table looks it up for all
rows and sends each rank its share. Replicated tables are small, and their gradients are added densely.
"""

import torch
from torch import Tensor

from dlrm_pipeline.model.embeddings import TableGroup
from dlrm_pipeline.training.distributed.world import World


class Lookup:
    def __init__(self, groups: list[TableGroup], world: World) -> None:
        self.groups, self.world = groups, world
        self.sharded = [group for group in groups if group.place.owner is not None]
        self.sharded.sort(key=lambda group: group.place.owner or 0)
        self.own = [group for group in self.sharded if group.is_here]

    def _gather(self, group: TableGroup, rows: Tensor, dtype: torch.dtype) -> Tensor:
        found = group.weight.detach().index_select(0, rows.flatten())
        return found.view(*rows.shape, -1).to(self.world.device, dtype)

    def fetch(self, numbers: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], dict[TableGroup, Tensor]]:
        """For the whole batch's row numbers: each group's vectors for this rank's share, and the rows read here."""
        share, whole = self.world.share(numbers), self.world.padded(numbers)
        rows = {group: group.rows(whole if group in self.own else share) for group in self.groups if group.is_here}
        found = {group: self._gather(group, own, dtype) for group, own in rows.items()}
        if self.sharded:
            # Flattened by rank, each rank's rows lie together: first those of one own group, then of the other.
            parts = [found[group].view(self.world.size, -1) for group in self.own]
            sent = torch.cat(parts, 1).flatten() if parts else share.new_empty(0, dtype=dtype)
            received = self.world.all_to_all(sent, *self._sizes(len(share)))
            pieces = received.split([self._size(group, len(share)) for group in self.sharded])
            found |= {
                group: piece.view(len(share), len(group.slot_list), -1)
                for group, piece in zip(self.sharded, pieces, strict=True)
            }
        return [found[group] for group in self.groups], rows

    def _size(self, group: TableGroup, rows: int) -> int:
        return rows * len(group.slot_list) * group.weight.shape[1]

    def _sizes(self, rows: int) -> tuple[list[int], list[int]]:
        """The numbers that this rank's tables give each rank, and that each rank's tables give this one."""
        by_owner = [
            sum(self._size(group, rows) for group in self.sharded if group.place.owner == rank)
            for rank in range(self.world.size)
        ]
        return [by_owner[self.world.rank]] * self.world.size, by_owner

    def deliver(
        self, gradients: list[Tensor], rows: dict[TableGroup, Tensor]
    ) -> dict[TableGroup, tuple[Tensor, Tensor]]:
        """For each group here: rows [M], and their gradients [M, D] over the whole batch."""
        by_group = dict(zip(self.groups, gradients, strict=True))
        if self.sharded:
            share = len(gradients[0])
            sent = torch.cat([by_group[group].flatten() for group in self.sharded])
            received = self.world.all_to_all(sent, *reversed(self._sizes(share)))
            sizes = [self._size(group, share) for group in self.own]
            by_group |= zip(
                self.own, received.view(self.world.size, sum(sizes)).split(sizes, 1) if sizes else (), strict=True
            )
        delivered = {}
        for group, own in rows.items():
            gradient = by_group[group].reshape(own.numel(), -1).to(group.weight.device)
            delivered[group] = own.flatten(), gradient
            if self.world.size > 1 and group.place.owner is None:
                dense = torch.zeros_like(group.weight).index_add_(0, own.flatten(), gradient.float())
                summed = self.world.add_up(dense.to(self.world.device)).to(dense.device)
                delivered[group] = torch.arange(len(dense), device=dense.device), summed
        return delivered
