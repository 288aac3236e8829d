"""Embedding lookups across ranks, and the way back for their gradients.

Each rank comes with its own rows of a batch, and all come with equally many. Ids travel all-to-all to the ranks that
hold their rows, vectors travel back, and gradients follow the ids. Replicated tables are small, and their gradients are
summed as dense tensors.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.training.sparse_lookup import RowGradients, SparseLookup

ByGroup = dict[TableGroup, Tensor]


class ShardedLookup(SparseLookup):
    def __init__(self, groups: Sequence[TableGroup], world: Ranks, dtype: torch.dtype) -> None:
        super().__init__(groups, world.device, dtype)
        self.world = world
        owned = [group for group in groups if group.place.owner is not None]
        lookup: Any = weakref.proxy(self)  # A circle would keep the tables in memory while the next model trains.
        self._exchanges: list[_Exchange] = [
            *(_Split(lookup, group) for group in groups if group.place.is_split),
            *([_Owned(lookup, owned)] if owned else []),
            *(_Replicated(lookup, group) for group in groups if group.place.is_replicated),
        ]

    def fetch(self, indices: Tensor) -> list[Tensor]:
        embeddings = {group: found for one in self._exchanges for group, found in one.fetch(indices).items()}
        return [embeddings[group] for group in self.groups]

    def route_gradients(self, gradients: Sequence[Tensor]) -> RowGradients:
        by_group = dict(zip(self.groups, gradients, strict=True))
        return {group: routed for one in self._exchanges for group, routed in one.route_gradients(by_group).items()}

    def updated_rows(self, indices: Tensor) -> ByGroup:
        self.fetch(indices)
        return {group: _all_rows(group) if group.place.is_replicated else rows for group, rows in self.rows.items()}


class _Exchange(Protocol):
    """How the ranks share the tables of one kind of place. It leaves the local rows that it read in `lookup.rows`."""

    def fetch(self, indices: Tensor) -> ByGroup: ...
    def route_gradients(self, gradients: ByGroup) -> RowGradients: ...


class _Replicated:
    def __init__(self, lookup: ShardedLookup, group: TableGroup) -> None:
        self.lookup, self.group = lookup, group

    def fetch(self, indices: Tensor) -> ByGroup:
        self.lookup.rows[self.group] = self.group.rows(indices)
        return {self.group: self.lookup.gather(self.group)}

    def route_gradients(self, gradients: ByGroup) -> RowGradients:
        rows, gradient = self.lookup.with_rows(self.group, gradients[self.group])
        dense = torch.zeros_like(self.group.weight).index_add_(0, rows.flatten(), gradient.float().flatten(0, 1))
        summed = self.lookup.world.all_reduce(dense.to(self.lookup.device)).to(dense.device)
        return {self.group: (_all_rows(self.group), summed.unsqueeze(1))}


class _Owned:
    """All tables that lie whole on one rank. Every id is sent, so shapes are fixed and the host waits for nothing."""

    def __init__(self, lookup: ShardedLookup, groups: list[TableGroup]) -> None:
        self.lookup, self.world = lookup, lookup.world
        self.groups = sorted(groups, key=lambda group: group.place.owner or 0)
        self.local = [group for group in self.groups if group.is_local]

    def fetch(self, indices: Tensor) -> ByGroup:
        ids = self._to_owners({group: group.own_slots(indices).int() for group in self.groups})
        self.lookup.rows |= {group: group.rows_of_own_slots(ids[group]) for group in self.local}
        shapes = {group: (len(indices), len(group.slot_list), group.width) for group in self.groups}
        return self._from_owners([self.lookup.gather(group) for group in self.local], shapes)

    def route_gradients(self, gradients: ByGroup) -> RowGradients:
        received = self._to_owners({group: gradients[group] for group in self.groups})
        return {group: self.lookup.with_rows(group, gradient) for group, gradient in received.items()}

    def _to_owners(self, tensors: ByGroup) -> ByGroup:
        """Send each group's tensor for this rank's rows to its owner.

        Returns those of all ranks for each local group.
        """
        by_owner = self._by_owner({group: tensor.numel() for group, tensor in tensors.items()})
        sent = torch.cat([tensor.flatten() for tensor in tensors.values()])
        received = self.world.all_to_all(sent, by_owner, [by_owner[self.world.rank]] * self.world.size)
        if not self.local:
            return {}
        parts = received.view(self.world.size, -1).split([tensors[group].numel() for group in self.local], 1)
        return {
            group: part.reshape(-1, *tensors[group].shape[1:]) for group, part in zip(self.local, parts, strict=True)
        }

    def _from_owners(self, local: list[Tensor], shapes: dict[TableGroup, tuple[int, int, int]]) -> ByGroup:
        """The way back."""
        sizes = {group: rows * slots * width for group, (rows, slots, width) in shapes.items()}
        by_owner = self._by_owner(sizes)
        # Each rank's part is contiguous: first its rows of one local group, then those of the next.
        parts = [tensor.view(self.world.size, -1) for tensor in local]
        nothing = torch.empty(0, dtype=self.lookup.dtype, device=self.lookup.device)
        sent = torch.cat(parts, 1).flatten() if parts else nothing
        received = self.world.all_to_all(sent, [by_owner[self.world.rank]] * self.world.size, by_owner)
        pieces = received.split(list(sizes.values()))
        return {group: piece.view(shapes[group]) for group, piece in zip(self.groups, pieces, strict=True)}

    def _by_owner(self, sizes: dict[TableGroup, int]) -> list[int]:
        return [
            sum(size for group, size in sizes.items() if group.place.owner == rank) for rank in range(self.world.size)
        ]


class _Split:
    """Tables whose rows are interleaved over all ranks. A rank sends each of its distinct ids once.

    How many go to each rank depends on the batch. Fixed shapes would need room for every id to go to any one rank,
    which is more than sending them all. So the host reads the counts, and no CUDA graph can hold this step.
    """

    _positions: Tensor
    """For each slot of each row, which of the distinct ids it holds."""
    _asked: list[int]
    _served: list[int]
    """How many ids this rank asked of each rank, and each rank asked of this one."""

    def __init__(self, lookup: ShardedLookup, group: TableGroup) -> None:
        self.lookup, self.world, self.group = lookup, lookup.world, group

    def fetch(self, indices: Tensor) -> ByGroup:
        group, world, held = self.group, self.world, len(self.group.weight)
        ids = group.own_slots(indices).long()
        # Sorted, these keys come rank by rank.
        keys = ids % world.size * held + ids // world.size + group.offsets
        distinct, self._positions = keys.unique(return_inverse=True)
        counts = torch.searchsorted(distinct, torch.arange(world.size + 1, device=keys.device) * held).diff()
        one_each = [1] * world.size
        self._asked, self._served = torch.stack([counts, world.all_to_all(counts, one_each, one_each)]).tolist()
        wanted = (distinct % held).to(torch.int32 if held < 2**31 else torch.int64)
        rows = world.all_to_all(wanted, self._asked, self._served).long()
        # A rank that is asked for nothing still takes its optimizer's step, on a row whose gradient is zero.
        self.lookup.rows[group] = (rows if len(rows) else rows.new_zeros(1)).to(group.weight.device).unsqueeze(1)
        vectors = world.all_to_all(self.lookup.gather(group)[: len(rows), 0], self._served, self._asked)
        return {group: torch.nn.functional.embedding(self._positions, vectors)}

    def route_gradients(self, gradients: ByGroup) -> RowGradients:
        gradient = gradients[self.group].flatten(0, 1)
        summed = gradient.new_zeros((sum(self._asked), self.group.width), dtype=torch.float32)
        summed.index_add_(0, self._positions.flatten(), gradient.float())
        received = self.world.all_to_all(summed.to(gradient.dtype), self._asked, self._served)
        padded = received if len(received) else received.new_zeros(1, self.group.width)
        return {self.group: self.lookup.with_rows(self.group, padded)}


def _all_rows(group: TableGroup) -> Tensor:
    return torch.arange(len(group.weight), device=group.weight.device).unsqueeze(1)
