"""The shape of a model: its recipe applied to a dataset's columns."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.columns.schema import FIRST_ID, Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.model.bodies.body import body_class
from dlrm_pipeline.options.recipe import Recipe


@dataclass(frozen=True)
class Table:
    """An embedding table, and which columns of the model's matrix of table indices it serves."""

    name: str
    """For people, and for the tensors in the table's own file. Two tables may have the same."""
    rows: int
    width: int
    slots: tuple[int, ...]
    """In rising order. They are not adjacent where another feature borrows the table."""
    feature: str = ""
    """The feature whose vocabulary it serves, if any."""
    kind: str = "ids"
    """`ids`, `buckets`, or a kind that a `NetworkPart` has made."""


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
        encoder = body_class(recipe.model).narrowed(encoder)
        architecture = cls(recipe, encoder, tuple(encoder.table_sizes), factored or ())
        if factored is not None or not recipe.qr_above:
            return architecture
        sizes = architecture.table_ids.items()
        return dataclasses.replace(architecture, factored=tuple(name for name, ids in sizes if ids > recipe.qr_above))

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @cached_property
    def hidden(self) -> frozenset[str]:
        """The columns and features that the embeddings, the bottom MLP and the click statistics read as missing."""
        return self.schema.with_dependents(self.recipe.hidden_columns)

    @cached_property
    def left_out(self) -> frozenset[str]:
        """Those whose values have no rows of their own in a table."""
        return self.hidden.union(self.recipe.leave_out)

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
            reserved if feature.vocabulary in self.left_out else min(count, self.recipe.max_ids or count)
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
        return {feature.name: ids for feature, ids in sizes if not feature.is_borrowing}

    @cached_property
    def pooled_features(self) -> list[Feature]:
        """The features that give the body one vector each: all that have a vocabulary of their own."""
        return [feature for feature in self.schema.features if not feature.is_borrowing]

    @cached_property
    def parts(self) -> list[Any]:
        """The subclasses of `NetworkPart` that the recipe and the columns call for."""
        present = {column.role for column in self.schema.columns} | ({"factored"} if self.factored else set())
        return registry.find_wanted(registry.NETWORK_PARTS, self.recipe, present)

    @property
    def bottom_inputs(self) -> int:
        return len(self.schema.bottom_numbers) + sum(int(part.number_count(self)) for part in self.parts)

    @property
    def bucketed(self) -> int:
        """The count of numeric columns that are also embedded."""
        return len(self.schema.scalars) if self.recipe.numeric_buckets else 0

    @property
    def computed_vectors(self) -> int:
        """The count of vectors that layers compute. They come before those from the tables."""
        return bool(self.bottom_inputs) + sum(len(part.leading_vectors(self)) for part in self.parts)

    @cached_property
    def vector_names(self) -> list[tuple[str, str]]:
        """The kind and the name of each vector that the body reads, in their order."""
        return [
            *([("bottom", "")] if self.bottom_inputs else []),
            *((part.name, name) for part in self.parts for name in part.leading_vectors(self)),
            *(("ids", feature.name) for feature in self.pooled_features),
            *(("buckets", name) for name in self.schema.scalars[: self.bucketed]),
            *((part.name, name) for part in self.parts for name in part.trailing_vectors(self)),
        ]

    @property
    def vectors(self) -> int:
        """F, the count of vectors that the body reads."""
        return len(self.vector_names)

    @cached_property
    def tables(self) -> list[Table]:
        """The embedding tables. Their slots run through the columns of sparse.npy, and then each number's buckets."""
        recipe, slots_of = self.recipe, defaultdict[str, list[int]](list)
        for slot, vocabulary in enumerate(self.schema.slot_vocabularies):
            slots_of[vocabulary].append(slot)
        tables = [
            Table(name, ids, recipe.embedding_dim, tuple(slots_of[name]), name) for name, ids in self.table_ids.items()
        ]
        if self.bucketed:
            slots = tuple(range(self.schema.slot_count, self.schema.slot_count + self.bucketed))
            rows = self.bucketed * (recipe.numeric_buckets + 1) + recipe.numeric_values
            tables.append(Table("(numeric buckets)", rows, recipe.embedding_dim, slots, kind="buckets"))
        for part in self.parts:
            tables = part.adapt_tables(tables, self)
        return tables

    def tables_of(self, vocabulary: str) -> list[Table]:
        """One, unless a `NetworkPart` has split it."""
        return [table for table in self.tables if table.feature == vocabulary]


def vocabulary_of(schema: Schema, column: str, flag: str) -> str:
    """The feature whose table a column uses. `flag` is the one that named the column."""
    vocabularies = {feature.name: feature.vocabulary for feature in schema.features}
    if column not in vocabularies:
        raise PipelineError(
            f"{flag} names {column!r}, which is no column of categories, lists or words. "
            + suggestion(column, vocabularies)
        )
    return vocabularies[column]


def has_own_row(architecture: Architecture, vocabulary: str) -> np.ndarray:
    """For each id, whether it belongs to a value, and neither --max-ids nor --min-count makes that value rare."""
    encoder = architecture.encoder
    mask = np.concatenate([np.zeros(FIRST_ID, bool), encoder.keys(vocabulary) != 0])
    mask[architecture.table_ids[vocabulary] :] = False
    if architecture.recipe.min_count > 1:
        mask &= encoder.counts(vocabulary) >= architecture.recipe.min_count
    return mask
