"""Ids to vectors. Tables that are placed alike share one weight, so that one lookup serves them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import aligned_zeros
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.uniform import fill_uniform
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID, RARE_ID

_SMALL_BOUND = 0.017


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
        self.slot_list = [slot for table in tables for slot in table.slots]
        offsets = [self.spans[table].start for table in tables for _ in table.slots]
        for name, values in (("slots", self.slot_list), ("offsets", offsets)):
            self.register_buffer(name, torch.tensor(values, device=placement.device), persistent=False)

    def rows(self, indices: Tensor) -> Tensor:
        """The model's table indices [B, slots] to rows of `weight` [B, own slots], on its device."""
        in_group = indices if len(self.slot_list) == indices.shape[1] else indices.index_select(1, self.slots)
        return (in_group + self.offsets).to(self.weight.device)

    def forward(self, indices: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows(indices), self.weight).to(indices.device)


def _allocate(rows: int, width: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(rows, width, device=device)
    return torch.from_numpy(aligned_zeros(rows, width))


class Lookup:
    """How a model gets its embeddings. This is the plain way: one process, and tables that autograd updates."""

    trusts_ids = False
    """Whether every id is known to be within its table, as those of the model's own dataset are."""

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


class Embeddings(nn.Module):
    id_counts: Tensor
    caps: Tensor
    first_ids: Tensor
    has_row: Tensor | None
    divisors: Tensor
    factored_slots: Tensor
    partners: Tensor
    order: Tensor

    def __init__(self, architecture: Architecture, placement: Placement) -> None:
        super().__init__()
        self.architecture, self.placement, tables = architecture, placement, architecture.tables
        places = sorted(
            {placement.of(table) for table in tables},
            key=lambda place: (place.on_host, place.owner is not None, place.owner),
        )
        width = architecture.recipe.embedding_dim
        self.groups: Sequence[TableGroup] = nn.ModuleList(  # type: ignore[assignment]
            TableGroup([table for table in tables if placement.of(table) == place], width, place, placement)
            for place in places
        )
        self.capped = architecture.kept_ids != list(architecture.id_counts)
        self.has_lists = any(feature.length > 1 for feature in architecture.schema.features)
        for name, values in self._index_buffers().items():
            self.register_buffer(
                name, torch.tensor(values, dtype=torch.int64, device=placement.device), persistent=False
            )
        # Only a vocabulary that was extended has rare ids among its frequent ones.
        masks = architecture.frequent_ids or []
        has_row = None if all(mask.all() for mask in masks) else torch.from_numpy(np.concatenate(masks))
        self.register_buffer("has_row", None if has_row is None else has_row.to(placement.device), persistent=False)

    def _index_buffers(self) -> dict[str, list[int]]:
        architecture = self.architecture
        factored = [slot for table in architecture.tables if table.kind == "quotient" for slot in table.slots]
        stored = [slot for group in self.groups for slot in group.slot_list]
        partner_of = {slot: number for number, slot in enumerate(factored, 1)}
        return {
            "id_counts": architecture.schema.per_slot(architecture.id_counts),
            "caps": architecture.schema.per_slot(architecture.kept_ids),
            "first_ids": architecture.schema.per_slot([0, *accumulate(architecture.kept_ids)][:-1]),
            "divisors": [
                architecture.recipe.qr_collisions if slot in partner_of else 1
                for slot in range(architecture.schema.slot_count)
            ],
            "factored_slots": factored,
            "partners": [partner_of.get(slot, 0) for slot in range(len(stored) - len(factored))],
            "order": sorted(range(len(stored)), key=stored.__getitem__),
        }

    def local_tables(self) -> Iterator[tuple[Table, TableGroup]]:
        return ((table, group) for group in self.groups if group.is_local for table in group.tables)

    @torch.no_grad()
    def initialize(self) -> None:
        """Each table is filled where it lives, with values that do not depend on its place."""
        recipe = self.architecture.recipe
        for table, group in self.local_tables():
            bound = table.rows**-0.5 if recipe.init == "reference" else _SMALL_BOUND
            # A remainder multiplies its quotient, so it starts near 1, and far enough from it to tell ids apart.
            low, high = (0.5, 1.5) if table.kind == "remainder" else (-bound, bound)
            seed = f"{recipe.stream_seed}/table/{self.architecture.tables.index(table)}"
            fill_uniform(group.weight[group.spans[table]], low, high, seed)

    def unknown_as_rare(self, sparse: Tensor) -> Tensor:
        """An id outside its column's range, as an extended dataset has, would read another column's rows."""
        return torch.where((sparse >= 0) & (sparse < self.id_counts), sparse, RARE_ID)

    def table_indices(self, sparse: Tensor, buckets: Tensor | None) -> Tensor:
        """Ids [B, S] and buckets [B, N] to each slot's row in its own table."""
        if self.capped:
            # A vocabulary numbers values by falling count, so the cap cuts off the rarest. Hashed ids wrap around.
            hashed = self.architecture.encoder.hash_size
            beyond = FIRST_ID + (sparse - FIRST_ID) % (self.caps - FIRST_ID) if hashed else RARE_ID
            sparse = torch.where(sparse < self.caps, sparse, beyond)
        if self.has_row is not None:
            sparse = torch.where(self.has_row[sparse + self.first_ids], sparse, RARE_ID)
        parts = [sparse] if buckets is None else [sparse, buckets]
        if self.architecture.factored:
            parts[0] = sparse // self.divisors
            parts.append(sparse.index_select(1, self.factored_slots) % self.architecture.recipe.qr_collisions)
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def combine(self, embeddings: list[Tensor], sparse: Tensor) -> Tensor:
        """Each group's rows [B, own slots, D] to one vector for each feature and bucketed number."""
        vectors = embeddings[0] if len(embeddings) == 1 else torch.cat(embeddings, 1).index_select(1, self.order)
        if self.architecture.factored:
            vectors, remainders = vectors[:, : len(self.partners)], vectors[:, len(self.partners) :]
            vectors = vectors * nn.functional.pad(remainders, (0, 0, 1, 0), value=1.0).index_select(1, self.partners)
        return self._pool(vectors, sparse) if self.has_lists else vectors

    def _pool(self, vectors: Tensor, sparse: Tensor) -> Tensor:
        """The mean of each list's items. An empty list has the vector of the missing id."""
        features = self.architecture.schema.features
        *parts, buckets = vectors.split([*(feature.length for feature in features), self.architecture.bucketed], 1)
        for index, feature in enumerate(features):
            if feature.length > 1:
                later = (sparse[:, feature.start + 1 : feature.start + feature.length] != MISSING_ID).to(vectors.dtype)
                counted = nn.functional.pad(later, (1, 0), value=1.0).unsqueeze(2)
                parts[index] = (parts[index] * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
        return torch.cat([*parts, buckets], 1)
