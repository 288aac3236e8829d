"""Ids to vectors: each slot's row in its table, and from the rows one vector for each feature."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.model.tables import Placement, TableGroup, group_tables

_SMALL_BOUND = 0.017
# Random vectors of about this length match themselves and little else. In a table that several features share, they
# tell from the first step whether two of those features hold the same value.
_SHARED_LENGTH = 0.9


class Embeddings(nn.Module):
    id_counts: Tensor
    caps: Tensor
    first_ids: Tensor
    has_row: Tensor | None

    order: Tensor

    def __init__(self, architecture: Architecture, placement: Placement) -> None:
        super().__init__()
        self.architecture, self.placement, tables = architecture, placement, architecture.tables
        groups = group_tables(tables, placement)
        self.groups: Sequence[TableGroup] = nn.ModuleList(groups)  # type: ignore[assignment]
        self.capped = architecture.kept_ids != list(architecture.id_counts)
        self.has_lists = any(feature.length > 1 or feature.is_borrowing for feature in architecture.schema.features)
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
        stored = [slot for group in self.groups for slot in group.slot_list]
        return {
            "id_counts": architecture.schema.per_slot(architecture.id_counts),
            "caps": architecture.schema.per_slot(architecture.kept_ids),
            "first_ids": architecture.schema.per_slot([0, *accumulate(architecture.kept_ids)][:-1]),
            "order": sorted(range(len(stored)), key=stored.__getitem__),
        }

    def local_tables(self) -> Iterator[tuple[Table, TableGroup]]:
        return ((table, group) for group in self.groups if group.is_local for table in group.tables)

    @torch.no_grad()
    def initialize(self) -> None:
        """Each table is filled where it lives, with values that do not depend on its place."""
        recipe, features = self.architecture.recipe, self.architecture.schema.features
        borrowed = {feature.vocabulary for feature in features if feature.is_borrowing}
        for table, group in self.local_tables():
            if recipe.init == "reference":
                bound = table.rows**-0.5
            elif table.feature in borrowed:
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
        return sparse if buckets is None else torch.cat([sparse, buckets], 1)

    def combine(self, rows: list[Tensor], sparse: Tensor, parts: Sequence[NetworkPart]) -> Tensor:
        """Pool each group's rows [B, own slots, width] into one vector for each feature and each bucketed number."""
        for part in parts:
            rows = part.adapt_rows(self.groups, rows)
        vectors = rows[0] if len(rows) == 1 else torch.cat(rows, 1).index_select(1, self.order)
        for part in parts:
            vectors = part.adapt_slots(vectors)
        if not self.has_lists:
            return vectors
        features = self.architecture.schema.features
        *split, buckets = vectors.split([*(feature.length for feature in features), self.architecture.bucketed], 1)
        by_feature = dict(zip(features, split, strict=True))
        pooled = [list_means(by_feature[feature], sparse, feature, 1) for feature in self.architecture.pooled_features]
        return torch.cat(
            [*pooled, buckets, *(one for part in parts for one in part.pool_borrowed(by_feature, sparse))], 1
        )


def list_means(vectors: Tensor, sparse: Tensor, feature: Feature, lists: int) -> Tensor:
    """[B, lists, D], for a feature whose slots hold so many lists. An empty list has the vector of the missing id."""
    if feature.length == lists:
        return vectors
    ids, values = sparse[:, feature.slots].unflatten(1, (lists, -1)), vectors.unflatten(1, (lists, -1))
    counted = nn.functional.pad((ids[:, :, 1:] != MISSING_ID).to(vectors.dtype), (1, 0), value=1.0).unsqueeze(3)
    return (values * counted).sum(2) / counted.sum(2)
