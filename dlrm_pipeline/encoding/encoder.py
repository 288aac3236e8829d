"""The encoder: a schema, and for each feature the way from keys to ids."""

import hashlib
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import map_array, save_array
from dlrm_pipeline.base.files import read_json, write_json
from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID, Schema

FOLDER = "encoder"


class Vocabulary:
    """Keys to ids: `keys[i]` has the id i + 2."""

    def __init__(self, keys: np.ndarray) -> None:
        from dlrm_pipeline.encoding.dictionary import Dictionary

        self._dictionary = Dictionary()
        self._dictionary.add(np.array(keys))

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        codes = self._dictionary.find(keys)
        # The dictionary gives -1 to unknown keys, 0 to the missing one, and counts the rest from 1.
        return np.abs(codes) + (codes > 0)


class Hashing:
    """Keys to ids with no vocabulary."""

    def __init__(self, size: int) -> None:
        self.size = np.uint64(size)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        from dlrm_pipeline.base.compiled import mixed

        return np.where(keys == 0, MISSING_ID, mixed(keys) % self.size + FIRST_ID).astype(np.int32)


def save_vocabulary(folder: Path, feature: int, keys: np.ndarray, counts: np.ndarray) -> None:
    """`counts` has an entry for every id, the missing and the rare one too."""
    save_array(folder / f"keys-{feature}.npy", keys)
    save_array(folder / f"counts-{feature}.npy", counts)


class Encoder:
    """Turns raw rows into the arrays of a dataset. Vocabularies load on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = read_json(folder / "encoder.json")
        self.schema = Schema.from_json(content["columns"])
        self.hash_size: int | None = content["hash_size"]
        self.min_count: int | None = content["min_count"]
        self.decimal_comma: bool = content["decimal_comma"]
        self.table_sizes: list[int] = content["table_sizes"]
        """The count of ids of each feature, the missing and the rare one included."""

    @classmethod
    def create(
        cls,
        folder: Path,
        schema: Schema,
        table_sizes: Sequence[int],
        hash_size: int | None = None,
        min_count: int | None = None,
        decimal_comma: bool = False,
    ) -> "Encoder":
        """Complete a folder whose vocabularies are saved."""
        content = {
            "columns": schema.to_json(),
            "hash_size": hash_size,
            "min_count": min_count,
            "decimal_comma": decimal_comma,
            "table_sizes": list(table_sizes),
        }
        write_json(folder / "encoder.json", content)
        return cls(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.folder,)

    def __repr__(self) -> str:
        return (
            f"Encoder({len(self.schema.dense)} numeric columns, {len(self.table_sizes)} categorical features, "
            f"{sum(self.table_sizes):,} ids)"
        )

    def copy_to(self, parent: Path) -> None:
        shutil.copytree(self.folder, parent / FOLDER, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def keys(self, name: str) -> np.ndarray:
        """The key of each id from 2 on."""
        return self._vocabulary_array("keys", name)

    def counts(self, name: str) -> np.ndarray:
        """How often each id came in the training rows."""
        return self._vocabulary_array("counts", name)

    def _vocabulary_array(self, kind: str, name: str) -> np.ndarray:
        names = [feature.name for feature in self.schema.features]
        if name not in names:
            raise PipelineError(f"There is no categorical feature {name!r}. {suggestion(name, names)}")
        if self.hash_size:
            raise PipelineError("Hashed columns have no vocabulary. Preprocess without --hash-size to get one.")
        return map_array(self.folder / f"{kind}-{names.index(name)}.npy")

    @cached_property
    def _lookups(self) -> list[Vocabulary | Hashing]:
        return [
            Hashing(self.hash_size) if self.hash_size else Vocabulary(self.keys(feature.name))
            for feature in self.schema.features
        ]

    def ids(self, keys: np.ndarray) -> np.ndarray:
        """uint64 keys [S, rows] to int32 ids [rows, S]."""
        ids = np.empty(keys.shape, np.int32)
        for feature, lookup in zip(self.schema.features, self._lookups, strict=True):
            ids[feature.slots] = lookup(keys[feature.slots].ravel()).reshape(feature.length, -1)
        return np.ascontiguousarray(ids.T)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(([_meaning(self.schema)], self.hash_size)).encode())
        for feature in () if self.hash_size else self.schema.features:
            digest.update(self.keys(feature.name).data)
        return digest.hexdigest()

    def difference_from(self, earlier: "Encoder") -> str | None:
        """Why the ids of `earlier` do not mean the same here, or None if they all do."""
        if _meaning(self.schema) != _meaning(earlier.schema):
            return "their columns differ"
        if self.hash_size != earlier.hash_size:
            return "their --hash-size differs"
        for feature in () if self.hash_size else self.schema.features:
            old = earlier.keys(feature.name)
            if not np.array_equal(self.keys(feature.name)[: len(old)], old):
                return f"the vocabulary of column {feature.name} gives ids to other values"
        return None


def _meaning(schema: Schema) -> list[Any]:
    return [(column.name, column.role, column.form, column.max_length, column.modulo) for column in schema.inputs]
