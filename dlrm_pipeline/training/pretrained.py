"""--pretrained: starting tables from the vectors in files."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Vocabulary
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.column_tables import has_own_row, tables_of, vocabulary_of
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.paths import is_remote
from dlrm_pipeline.reading.vector_files import read_vectors
from dlrm_pipeline.schema import FIRST_ID, Schema

_USUAL_WIDTHS = range(16, 65)
_NUMBERS_AT_ONCE = 1 << 21
_LOW_COVERAGE = 0.5


@dataclass(frozen=True)
class KnownVectors:
    """Those of a file's vectors whose values have ids."""

    path: str
    ids: np.ndarray
    vectors: np.ndarray
    """float32 [ids, width], mapped from a temporary file."""
    gram: np.ndarray
    """XᵀX of all the file's vectors, so that one file gives one projection whatever the day's vocabulary."""

    @property
    def width(self) -> int:
        return len(self.gram)

    def projection(self, width: int) -> np.ndarray:
        """[own width, width]: zeros after the vector, or else the directions that best keep its dot products."""
        if width >= self.width:
            return np.eye(self.width, width, dtype=np.float32)
        directions = np.linalg.eigh(self.gram)[1][:, ::-1][:, :width]
        return (directions * np.sign(directions[np.abs(directions).argmax(0), np.arange(width)])).astype(np.float32)

    def describe_width(self, width: int) -> str:
        if width >= self.width:
            return "" if width == self.width else f" Their {self.width} numbers are padded with zeros to {width}."
        kept = np.linalg.eigvalsh(self.gram)[-width:].sum() / (self.gram.trace() or 1)
        return f" Their {self.width} numbers are projected to {width}, which keeps {kept:.0%} of their sum of squares."


class PretrainedVectors:
    """Each file is read once for all the models of a run, and not at all if every model resumes."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._read: dict[str, KnownVectors] = {}

    def of(self, recipe: Recipe) -> dict[str, KnownVectors]:
        """By vocabulary."""
        for name, path in (_split_entry(entry, self.encoder.schema) for entry in recipe.pretrained):
            if name not in self._read:
                self._read[name] = _read_known(self.encoder, name, path)
        return self._read if recipe.pretrained else {}

    def suited_width(self, recipe: Recipe) -> int:
        """The vectors' own width if a model might have that anyway, or else the recipe's."""
        widths = (known.width for known in self.of(recipe).values() if known.width in _USUAL_WIDTHS)
        return max(widths, default=recipe.embedding_dim)

    @torch.no_grad()
    def fill(self, model: Network) -> None:
        """Each rank writes the rows that it holds. Values with no vector keep the rows that they have."""
        groups = dict(model.embeddings.local_tables())
        for name, known in self.of(model.architecture.recipe).items():
            (table,), has_row = tables_of(model.architecture, name), has_own_row(model.architecture, name)
            if table not in groups:
                continue
            group, projection, size = groups[table], known.projection(table.width), _NUMBERS_AT_ONCE // known.width
            for start in range(0, len(known.ids), size):
                chosen = start + np.flatnonzero(has_row[known.ids[start : start + size]])
                is_held, places = group.local_rows(table, known.ids[chosen])
                group.weight[places] = torch.from_numpy((known.vectors[chosen] @ projection)[is_held]).to(group.weight)

    def report(self, architecture: Architecture) -> list[str]:
        """A line on the coverage of each file that was read. It also warns where that is low."""
        lines = []
        for name, known in self._read.items():
            has_row, counts = has_own_row(architecture, name), self.encoder.counts(name)
            covered = known.ids[has_row[known.ids]]
            share = counts[covered].sum() / max(counts[1:].sum(), 1)
            frozen = " They are frozen." if name in architecture.recipe.freeze else ""
            lines.append(
                f"{known.path} has vectors for {len(covered):,} of the {has_row.sum():,} values of {name} that have "
                f"a row, which cover {share:.1%} of the column in training."
                f"{known.describe_width(tables_of(architecture, name)[0].width)}{frozen}"
            )
            if share < _LOW_COVERAGE:
                warn(
                    f"The vectors in {known.path} cover only {share:.1%} of column {name} in the training rows. Check "
                    "that its keys are written as the column's values are."
                )
        return lines


def with_resolved_names(choices: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """Paths become absolute, so that a run resumes from any folder, and a history stands for its item column."""
    resolved = dict(choices)
    if "pretrained" in choices:
        pairs = [_split_entry(entry, schema) for entry in choices["pretrained"]]
        if len(dict(pairs)) < len(pairs):
            raise PipelineError("--pretrained gives one table two files. Keep one for each column.")
        paths = {name: path if is_remote(path) else os.path.abspath(os.path.expanduser(path)) for name, path in pairs}
        resolved["pretrained"] = tuple(f"{name}={path}" for name, path in paths.items())
    if "freeze" in choices:
        resolved["freeze"] = tuple(dict.fromkeys(vocabulary_of(schema, one, "--freeze") for one in choices["freeze"]))
    return resolved


def check_pretrained(architecture: Architecture, earlier: Encoder | None) -> None:
    """`earlier` is the encoder of the run that --init-from names."""
    names = [_split_entry(entry, architecture.schema)[0] for entry in architecture.recipe.pretrained]
    for name in names:
        if name in architecture.factored:
            raise PipelineError(
                f"The ids of {name} share quotient rows, which cannot hold given vectors. Raise --qr-above to "
                f"{architecture.table_ids[name]}, or leave out --pretrained."
            )
    for name in architecture.recipe.freeze:
        if name not in names and not (earlier and name in earlier.vocabularies):
            raise PipelineError(
                f"--freeze would keep the table of {name} at its random start. Give it vectors with --pretrained or "
                "--init-from."
            )
        if name not in names and earlier and (count := _count_new_values(architecture.encoder, earlier, name)):
            warn(
                f"The table of {name} is frozen, so its {count:,} new values keep the vector of rare ones. Pass "
                f"--pretrained {name}=FILE again, or --freeze ''."
            )


def _count_new_values(encoder: Encoder, earlier: Encoder, name: str) -> int:
    if encoder.hash_size:
        return 0
    new = encoder.keys(name)
    old = earlier.keys(name)[: len(new)]
    return int(np.count_nonzero((new != 0) & (new != np.pad(old, (0, len(new) - len(old))))))


def _split_entry(entry: str, schema: Schema) -> tuple[str, str]:
    """The vocabulary and the path. Both a name and a path may hold an equals sign."""
    names = [feature.name for feature in schema.features if entry.startswith(f"{feature.name}=")]
    name = max(names, key=len, default=entry.partition("=")[0])
    if not (path := entry[len(name) + 1 :]):
        raise PipelineError(f"--pretrained takes a column and a file, as in item_id=items.parquet, not {entry!r}.")
    return vocabulary_of(schema, name, "--pretrained"), path


def _read_known(encoder: Encoder, name: str, path: str) -> KnownVectors:
    if encoder.hash_size:
        raise PipelineError(
            "Hashed values share rows, which cannot hold given vectors. Preprocess without --hash-size."
        )
    lookup, is_taken = Vocabulary(encoder.keys(name)), np.zeros(len(encoder.counts(name)), bool)
    hex_column = next((one for one in encoder.schema.inputs if (one.name, one.form) == (name, "hex")), None)
    ids, gram, rows, matches = [], None, 0, 0
    with tempfile.TemporaryFile() as spill:
        for keys, vectors in read_vectors(path, name, encoder.record.composed_accents):
            if gram is not None and len(gram) != vectors.shape[1]:
                raise PipelineError(f"The parts of {path} have vectors of different widths. Give one width.")
            gram = vectors.T.astype(np.float64) @ vectors + (0 if gram is None else gram)
            found = lookup(peers.hex_keys(keys, hex_column.modulo) if hex_column else keys)
            rows, matches = rows + len(keys), matches + int(np.count_nonzero(found >= FIRST_ID))
            distinct, first = np.unique(found, return_index=True)
            is_new = (distinct >= FIRST_ID) & ~is_taken[distinct]
            is_taken[distinct] = True
            ids.append(distinct[is_new])
            spill.write(vectors[first[is_new]].tobytes())
        if gram is None or not matches:
            raise PipelineError(
                f"None of the {rows:,} keys in {path} is a value of {name}. Put the values in a column named {name}, "
                "written as they are in the logs."
            )
        spill.flush()
        known = np.concatenate(ids).astype(np.int64)
        if matches > len(known):
            warn(f"{matches - len(known):,} keys in {path} repeat an earlier one, whose vector is used.")
        return KnownVectors(path, known, np.memmap(spill, np.float32, "r", shape=(len(known), len(gram))), gram)
