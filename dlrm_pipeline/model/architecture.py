"""The shape of a model: its recipe applied to a dataset's columns."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.model.bodies.base import body_class
from dlrm_pipeline.model.custom import CustomInteraction, recorded_name
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.base import flag, options_of
from dlrm_pipeline.options.recipe import BODY, CUSTOM, Recipe
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import Data


@dataclass(frozen=True)
class Table:
    """An embedding table, and which columns of the model's matrix of table indices it serves."""

    name: str
    """For people, and for the tensors in the table's own file. Two tables may have the same."""
    rows: int
    slots: range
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
        if factored is None:
            sizes, limit = zip(encoder.schema.features, encoder.table_sizes, strict=True), recipe.qr_above
            factored = tuple(own.name for own, size in sizes if limit and min(size, recipe.max_ids or size) > limit)
        return cls(recipe, encoder, tuple(encoder.table_sizes), factored)

    @property
    def schema(self) -> Schema:
        return self.encoder.schema

    @property
    def kept_ids(self) -> list[int]:
        return [min(count, self.recipe.max_ids or count) for count in self.id_counts]

    @property
    def bucketed(self) -> int:
        """The count of numeric columns that are also embedded."""
        return len(self.schema.dense) if self.recipe.numeric_buckets else 0

    @property
    def vectors(self) -> int:
        """F: the bottom MLP's output, then a vector for each feature, then one for each bucketed number."""
        return bool(self.schema.dense) + len(self.schema.features) + self.bucketed

    @cached_property
    def tables(self) -> list[Table]:
        """Slots run through the sparse columns, then the buckets, then the remainders."""
        tables, remainders, collisions = [], [], self.recipe.qr_collisions
        end = self.schema.slot_count + self.bucketed
        for feature, ids in zip(self.schema.features, self.kept_ids, strict=True):
            slots = range(feature.start, feature.start + feature.length)
            if feature.name in self.factored:
                tables.append(Table(f"{feature.name} (quotient)", -(-ids // collisions), slots, "quotient"))
                remainders.append(
                    Table(f"{feature.name} (remainder)", collisions, range(end, end + len(slots)), "remainder")
                )
                end += len(slots)
            else:
                tables.append(Table(feature.name, ids, slots))
        if self.bucketed:
            slots = range(self.schema.slot_count, self.schema.slot_count + self.bucketed)
            rows = self.bucketed * (self.recipe.numeric_buckets + 1)
            tables.append(Table("(numeric buckets)", rows, slots, "buckets"))
        return tables + remainders


def choose_recipe(
    data: Data, choices: Mapping[str, Any], custom: CustomInteraction | None, inherited: Mapping[str, Any] | None = None
) -> Recipe:
    """The recipe for a dataset, from the user's choices, those inherited from an earlier run, and the preset."""
    given = {**choices, "interaction": CUSTOM} if custom is not None else choices
    max_vectors = 1 + len(data.schema.features) + len(data.schema.dense)
    recipe = presets.resolve(given, data.rows["train"], max_vectors, inherited)
    read = body_class(recipe.model).options
    if unread := [flag(name) for name in options_of(Recipe, BODY) if name in given and name not in read]:
        raise PipelineError(f"--model {recipe.model} has no use for {listing(unread)}. Leave that out.")
    if custom is not None:
        name = recorded_name(custom, Architecture.of(recipe, data.encoder).vectors, recipe.embedding_dim)
        return dataclasses.replace(recipe, interaction=name)
    return recipe
