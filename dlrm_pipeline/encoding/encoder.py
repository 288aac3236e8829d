"""The encoder: a schema, and for each categorical feature the mapping from keys to ids."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.schema import FIRST_ID, Schema

ArrayLoader = Callable[[str, Any, tuple[int, ...]], np.ndarray]
"""Gives the array in a file of the encoder, from the file's name and the array's dtype and shape."""


@dataclass(frozen=True)
class EncoderRecord:
    schema: Schema = field(metadata={"key": "columns"})
    hash_size: int | None
    min_count: int | None
    decimal_comma: bool
    table_sizes: list[int]
    """The count of ids of each feature, the missing and the rare one included."""
    composed_accents: bool = False
    """Whether text is put in Unicode's form NFC before its key is made. The first release did not."""
    filled_shares: dict[str, float] = field(default_factory=dict)
    """For each input of the model, the share of training rows that have a value."""
    unseen_shares: dict[str, float] = field(default_factory=dict)
    """For each feature with a vocabulary, the share of values that will have no id in more rows of the same kind."""

    def __post_init__(self) -> None:
        if len(self.table_sizes) != len(self.schema.features):
            raise ValueError("it does not have a table size for each feature")


class Encoder:
    """Turns the keys of raw values into ids. Vocabularies load on first use, and threads can share them."""

    def __init__(self, record: EncoderRecord, load_array: ArrayLoader) -> None:
        self.record, self._load_array = record, load_array
        self.schema, self.table_sizes = record.schema, record.table_sizes
        self.hash_size, self.min_count = record.hash_size, record.min_count

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.record, self._load_array)

    def __repr__(self) -> str:
        return (
            f"Encoder({len(self.schema.dense)} numeric columns, {len(self.table_sizes)} categorical features, "
            f"{sum(self.table_sizes):,} ids)"
        )

    def keys(self, name: str) -> np.ndarray:
        """The key of each id from 2 on."""
        index = self._feature_index(name)
        return self._load_array(f"keys-{index}.npy", np.uint64, (self.table_sizes[index] - FIRST_ID,))

    def counts(self, name: str) -> np.ndarray:
        """How often each id occurs in the training rows."""
        index = self._feature_index(name)
        return self._load_array(f"counts-{index}.npy", np.int64, (self.table_sizes[index],))

    def _feature_index(self, name: str) -> int:
        names = [feature.name for feature in self.schema.features]
        if name not in names:
            raise PipelineError(f"There is no categorical feature {name!r}. {suggestion(name, names)}")
        if self.hash_size:
            raise PipelineError("Hashed columns have no vocabulary. Preprocess without --hash-size to get one.")
        return names.index(name)

    @cached_property
    def _lookups(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        from dlrm_pipeline.encoding.lookups import Hashing, Vocabulary  # Opening a dataset need not import numba.

        return [
            Hashing(self.hash_size) if self.hash_size else Vocabulary(self.keys(feature.name))
            for feature in self.schema.features
        ]

    def load(self) -> None:
        """Read the vocabularies now, so that the folder is no longer needed."""
        _ = self._lookups

    def ids(self, keys: np.ndarray) -> np.ndarray:
        """uint64 keys [S, rows] to int32 ids [rows, S]."""
        ids = np.empty(keys.shape, np.int32)
        for feature, lookup in zip(self.schema.features, self._lookups, strict=True):
            ids[feature.slots] = lookup(keys[feature.slots].ravel()).reshape(feature.length, -1)
        return np.ascontiguousarray(ids.T)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(([_input_columns(self.schema)], self.hash_size)).encode())
        for feature in () if self.hash_size else self.schema.features:
            digest.update(self.keys(feature.name).data)
        return digest.hexdigest()

    def difference_from(self, earlier: "Encoder") -> str | None:
        """Why the ids of `earlier` do not mean the same here, or None if they all do."""
        if _input_columns(self.schema) != _input_columns(earlier.schema):
            return "their columns differ"
        if self.hash_size != earlier.hash_size:
            return "their --hash-size differs"
        for feature in () if self.hash_size else self.schema.features:
            old = earlier.keys(feature.name)
            if not np.array_equal(self.keys(feature.name)[: len(old)], old):
                return f"the vocabulary of column {feature.name} gives ids to other values"
        return None


def _input_columns(schema: Schema) -> list[Any]:
    """The settings that later releases added count only where they are set, so earlier digests stay as they were."""
    first = ("form", "max_length", "modulo")
    return [
        (
            *(getattr(column, name) for name in ("name", "role", *first)),
            *(pair for pair in column.settings().items() if pair[0] not in first),
        )
        for column in schema.inputs
    ]
