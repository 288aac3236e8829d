"""Where embedding tables live. Tables that are placed alike share one weight, so that one lookup serves them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import aligned_zeros
from dlrm_pipeline.model.architecture import Table
from dlrm_pipeline.model.uniform import fill_uniform


class Place(NamedTuple):
    on_host: bool = False
    owner: int | None = None
    """The one rank that holds the table, or None where every rank does."""


@dataclass(frozen=True)
class Placement:
    """Where each table lives, as one rank sees it."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    places: Mapping[Table, Place] = field(default_factory=dict)
    rank: int = 0

    def of(self, table: Table) -> Place:
        return self.places.get(table, Place())


class TableGroup(nn.Module):
    """The tables of one place, end to end in `weight`. On a rank that is not their owner, `weight` is empty."""

    slots: Tensor
    offsets: Tensor

    def __init__(self, tables: list[Table], width: int, place: Place, placement: Placement) -> None:
        super().__init__()
        self.tables, self.place, self.is_local = tables, place, place.owner in (None, placement.rank)
        starts = [0, *torch.tensor([table.rows for table in tables]).cumsum(0).tolist()]
        self.spans = {table: slice(start, start + table.rows) for table, start in zip(tables, starts, strict=False)}
        device = torch.device("cpu") if place.on_host else placement.device
        self.weight = nn.Parameter(_allocate(starts[-1] if self.is_local else 0, width, device))
        offset_of = {slot: self.spans[table].start for table in tables for slot in table.slots}
        self.slot_list = sorted(offset_of)  # The slots of a table that a history shares lie among other tables'.
        offsets = [offset_of[slot] for slot in self.slot_list]
        for name, values in (("slots", self.slot_list), ("offsets", offsets)):
            self.register_buffer(name, torch.tensor(values, device=placement.device), persistent=False)

    def rows(self, indices: Tensor) -> Tensor:
        """The model's table indices [B, slots] to rows of `weight` [B, own slots], on its device."""
        in_group = indices if len(self.slot_list) == indices.shape[1] else indices.index_select(1, self.slots)
        return (in_group + self.offsets).to(self.weight.device)

    def forward(self, indices: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows(indices), self.weight).to(indices.device)

    def fill_uniform(self, table: Table, low: float, high: float, seed: str) -> None:
        """Give a table's rows random values that do not depend on where they live."""
        fill_uniform(self.weight[self.spans[table]], low, high, seed)


def group_tables(tables: Sequence[Table], width: int, placement: Placement) -> list[TableGroup]:
    """One group for each place, in the same order on every rank."""
    places = sorted(
        {placement.of(table) for table in tables},
        key=lambda place: (place.on_host, place.owner is not None, place.owner),
    )
    return [
        TableGroup([table for table in tables if placement.of(table) == place], width, place, placement)
        for place in places
    ]


def _allocate(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(rows, width, device=device)
    return torch.from_numpy(aligned_zeros(rows, width))


class Lookup:
    """How a model gets its embeddings. This is the plain way: one process, and tables that autograd updates."""

    trusts_ids = False
    """Whether every id is known to be within its table, as those of the model's own dataset are."""
    pools = False
    """Whether it gives one tensor in which lists are pooled already, as `Embeddings.combine` would pool them."""

    def __init__(self, groups: Sequence[TableGroup]) -> None:
        self.groups = groups

    def __call__(self, indices: Tensor) -> list[Tensor]:
        """For a batch's table indices, each group's embeddings [local rows, own slots, D]."""
        return [group(indices) for group in self.groups]

    def local_slice(self, tensor: Tensor) -> Tensor:
        """The rows of a batch that this process computes."""
        return tensor

    def all_gather_rows(self, tensor: Tensor) -> Tensor:
        """The local slices of all processes, joined. There may be padding at the end."""
        return tensor
