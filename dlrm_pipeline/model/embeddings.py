"""Ids to vectors: each slot's row in its table, and from the rows one vector for each feature."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.tables import Placement, TableGroup, group_tables
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID, RARE_ID, Feature

_SMALL_BOUND = 0.017
# Random vectors of about this length match themselves and little else. In a history's tables they tell from the first
# step whether the candidate, or one of its attributes, is among the items.
_SHARED_LENGTH = 0.9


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
        groups = group_tables(tables, placement)
        self.groups: Sequence[TableGroup] = nn.ModuleList(groups)  # type: ignore[assignment]
        self.capped = architecture.kept_ids != list(architecture.id_counts)
        self.has_lists = any(feature.length > 1 or feature.history for feature in architecture.schema.features)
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
        recipe, features = self.architecture.recipe, self.architecture.schema.features
        history_starts = {feature.start for feature in features if feature.history}
        for table, group in self.local_tables():
            if recipe.init == "reference":
                bound = table.rows**-0.5
            elif history_starts.intersection(table.slots):
                bound = _SHARED_LENGTH * (3 / table.width) ** 0.5
            else:
                bound = _SMALL_BOUND
            # A remainder multiplies its quotient, so it starts near 1, and far enough from it to tell ids apart.
            low, high = (0.5, 1.5) if table.kind == "remainder" else (-bound, bound)
            seed = f"{recipe.stream_seed}/table/{self.architecture.tables.index(table)}"
            group.fill_uniform(table, low, high, seed)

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
        """Each group's rows [B, own slots, D] to a vector for each feature, bucketed number and item of a history."""
        vectors = embeddings[0] if len(embeddings) == 1 else torch.cat(embeddings, 1).index_select(1, self.order)
        if self.architecture.factored:
            vectors, remainders = vectors[:, : len(self.partners)], vectors[:, len(self.partners) :]
            vectors = vectors * nn.functional.pad(remainders, (0, 0, 1, 0), value=1.0).index_select(1, self.partners)
        return self._pool(vectors, sparse) if self.has_lists else vectors

    def _pool(self, vectors: Tensor, sparse: Tensor) -> Tensor:
        """A list gives the mean of its values, and an item of a history its own vector plus its attributes'."""
        schema = self.architecture.schema
        *split, buckets = vectors.split(
            [*(feature.length for feature in schema.features), self.architecture.bucketed], 1
        )
        parts = dict(zip(schema.features, split, strict=True))
        pooled = [_means(parts[feature], sparse, feature, 1) for feature in self.architecture.pooled_features]
        items = [
            sum(
                (_means(parts[feature], sparse, feature, history.items.length) for feature, _ in history.attributes),
                start=parts[history.items],
            )
            for history in schema.histories
        ]
        return torch.cat([*pooled, buckets, *items], 1)


def _means(vectors: Tensor, sparse: Tensor, feature: Feature, lists: int) -> Tensor:
    """[B, lists, D], for a feature whose slots hold so many lists. An empty list has the vector of the missing id."""
    if feature.length == lists:
        return vectors
    ids, values = sparse[:, feature.slots].unflatten(1, (lists, -1)), vectors.unflatten(1, (lists, -1))
    counted = nn.functional.pad((ids[:, :, 1:] != MISSING_ID).to(vectors.dtype), (1, 0), value=1.0).unsqueeze(3)
    return (values * counted).sum(2) / counted.sum(2)
