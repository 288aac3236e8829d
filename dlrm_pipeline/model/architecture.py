"""The shape of a model: its recipe applied to a dataset's columns."""

from dataclasses import dataclass
from functools import cached_property

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.options.presets import Recipe
from dlrm_pipeline.schema import Schema

# The options that weights depend on, so that a run cannot start from another's with other values.
SHAPE_OPTIONS = (
    "embedding_dim",
    "bottom_mlp",
    "top_mlp",
    "interaction",
    "cross_layers",
    "cross_rank",
    "numeric",
    "numeric_buckets",
    "qr_above",
    "qr_collisions",
)
BUCKETS_TABLE = "(numeric buckets)"


@dataclass(frozen=True)
class Table:
    """An embedding table, and which columns of the model's matrix of row numbers it serves."""

    name: str
    rows: int
    slots: range
    kind: str = "ids"
    """`ids`, `quotient`, `remainder` or `buckets`."""


@dataclass(frozen=True)
class Architecture:
    recipe: Recipe
    schema: Schema
    id_counts: tuple[int, ...]
    """For each feature, the ids that the data holds."""
    hashed: bool
    factored: tuple[str, ...]
    """The features that have quotient and remainder tables."""

    @classmethod
    def of(cls, recipe: Recipe, encoder: Encoder, factored: list[str] | None = None) -> "Architecture":
        """`factored` is given for saved weights: a table that has grown past `qr_above` keeps its form."""
        if factored is None:
            sizes = zip(encoder.schema.features, encoder.table_sizes, strict=True)
            limit = recipe.qr_above
            factored = [feature.name for feature, size in sizes if limit and min(size, recipe.max_ids or size) > limit]
        return cls(recipe, encoder.schema, tuple(encoder.table_sizes), bool(encoder.hash_size), tuple(factored))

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
            tables.append(Table(BUCKETS_TABLE, self.bucketed * (self.recipe.numeric_buckets + 1), slots, "buckets"))
        return tables + remainders


def most_vectors(schema: Schema) -> int:
    return 1 + len(schema.features) + len(schema.dense)
