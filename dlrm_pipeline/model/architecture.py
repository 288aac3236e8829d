"""The shape of a model: its recipe applied to a dataset's columns."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.schema import FIRST_ID, Feature, Schema


@dataclass(frozen=True)
class Table:
    """An embedding table, and which columns of the model's matrix of table indices it serves."""

    name: str
    """For people, and for the tensors in the table's own file. Two tables may have the same."""
    rows: int
    width: int
    slots: tuple[int, ...]
    """In rising order. They are not adjacent where a history shares the table."""
    kind: str = "ids"
    """`ids`, `quotient`, `remainder` or `buckets`."""


@dataclass(frozen=True)
class Architecture:
    recipe: Recipe
    encoder: Encoder
    id_counts: tuple[int, ...]
    """For each feature, the ids that the data holds."""
    factored: tuple[str, ...]
    """The features that have quotient and remainder tables."""

    @classmethod
    def of(cls, recipe: Recipe, encoder: Encoder, factored: tuple[str, ...] | None = None) -> "Architecture":
        """`factored` is given for saved weights: a table that has grown past `qr_above` keeps its form."""
        architecture = cls(recipe, encoder, tuple(encoder.table_sizes), factored or ())
        if factored is not None or not recipe.qr_above:
            return architecture
        sizes = architecture.table_ids.items()
        return dataclasses.replace(architecture, factored=tuple(name for name, ids in sizes if ids > recipe.qr_above))

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @cached_property
    def frequent_ids(self) -> list[np.ndarray] | None:
        """For each feature, whether each id reaches `min_count`, up to the last that does. None if all must."""
        if self.recipe.min_count == 1:
            return None
        masks = [self.encoder.counts(feature.name) >= self.recipe.min_count for feature in self.schema.features]
        for mask in masks:
            mask[:FIRST_ID] = True
        return [mask[: min(np.flatnonzero(mask)[-1] + 1, cap)] for mask, cap in zip(masks, self._caps, strict=True)]

    @property
    def _caps(self) -> list[int]:
        """For each feature, the most ids that may have a row. Hashed ids have no rare one, so they share another."""
        reserved = FIRST_ID + bool(self.encoder.hash_size)
        return [
            reserved if feature.vocabulary in self.recipe.leave_out else min(count, self.recipe.max_ids or count)
            for feature, count in zip(self.schema.features, self.id_counts, strict=True)
        ]

    @property
    def kept_ids(self) -> list[int]:
        """For each feature, how many of its ids have a row."""
        return self._caps if self.frequent_ids is None else [len(mask) for mask in self.frequent_ids]

    @property
    def table_ids(self) -> dict[str, int]:
        """`kept_ids` of the features that have a table of their own."""
        sizes = zip(self.schema.features, self.kept_ids, strict=True)
        return {feature.name: ids for feature, ids in sizes if feature.vocabulary == feature.name}

    @cached_property
    def pooled_features(self) -> list[Feature]:
        """Those that give the body one vector each: all but those of a history."""
        return [feature for feature in self.schema.features if not feature.history]

    @property
    def bottom_inputs(self) -> int:
        return len(self.schema.scalars) + 2 * self.recipe.click_statistics

    @property
    def bucketed(self) -> int:
        """The count of numeric columns that are also embedded."""
        return len(self.schema.scalars) if self.recipe.numeric_buckets else 0

    @property
    def computed_vectors(self) -> int:
        """The bottom MLP's output, then one for each vector column."""
        return bool(self.bottom_inputs) + len(self.schema.vectors)

    @property
    def vectors(self) -> int:
        """F: the computed ones, one for each pooled feature and each bucketed number, then two for each history."""
        return self.computed_vectors + len(self.pooled_features) + self.bucketed + 2 * len(self.schema.histories)

    @cached_property
    def tables(self) -> list[Table]:
        """Slots run through the sparse columns, then the buckets, then the remainders."""
        tables, remainders = [], []
        width, collisions, divisors = self.recipe.embedding_dim, self.recipe.qr_collisions, self.recipe.width_divisors
        end = self.schema.slot_count + self.bucketed
        slots_of = defaultdict[str, list[int]](list)
        for feature in self.schema.features:
            slots_of[feature.vocabulary] += range(feature.start, feature.start + feature.length)
        for name, ids in self.table_ids.items():
            slots = tuple(slots_of[name])
            if name in self.factored:
                tables.append(Table(f"{name} (quotient)", -(-ids // collisions), width, slots, "quotient"))
                partners = tuple(range(end, end + len(slots)))
                remainders.append(Table(f"{name} (remainder)", collisions, width, partners, "remainder"))
                end += len(slots)
            else:
                tables.append(Table(name, ids, max(width // divisors.get(name, 1), 1), slots))
        if self.bucketed:
            slots = tuple(range(self.schema.slot_count, self.schema.slot_count + self.bucketed))
            rows = self.bucketed * (self.recipe.numeric_buckets + 1) + self.recipe.numeric_values
            tables.append(Table("(numeric buckets)", rows, width, slots, "buckets"))
        return tables + remainders
