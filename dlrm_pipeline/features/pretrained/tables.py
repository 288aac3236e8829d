"""--pretrained and --freeze: tables that start from the vectors in files, and tables that training leaves alone."""

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.columns.category import hex_keys
from dlrm_pipeline.columns.schema import FIRST_ID, Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Vocabulary
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.features.pretrained.vector_files import read_vectors
from dlrm_pipeline.model.architecture import Architecture, has_own_row, vocabulary_of
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.reading.paths import is_remote
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import Plan, TrainingFeature
from dlrm_pipeline.training.optimizers import DenseAdam, RowOptimizer
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.step import Step

_USUAL_WIDTHS = range(16, 65)
_NUMBERS_AT_ONCE = 1 << 21
_LOW_COVERAGE = 0.5


@dataclass(frozen=True)
class KnownVectors:
    """The vectors of a file whose values have ids."""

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


class Pretrained(TrainingFeature):
    """Each file is read once for all the models of a run, and not at all if every model resumes."""

    def __init__(self) -> None:
        self._read: dict[str, KnownVectors] = {}

    def _vectors(self, entries: Sequence[str], encoder: Encoder) -> dict[str, KnownVectors]:
        """By vocabulary."""
        for name, path in (split_entry(entry, encoder.schema) for entry in entries):
            if name not in self._read:
                self._read[name] = _read_known(encoder, name, path)
        return self._read

    def complete_choices(self, choices: dict[str, Any], schema: Schema, data: Data | None) -> dict[str, Any]:
        """Paths become absolute, so that a run resumes from any folder, and a history stands for its item column."""
        pairs = [split_entry(entry, schema) for entry in choices["pretrained"]]
        if len(dict(pairs)) < len(pairs):
            raise PipelineError("--pretrained gives one table two files. Keep one for each column.")
        paths = {name: path if is_remote(path) else os.path.abspath(os.path.expanduser(path)) for name, path in pairs}
        choices = choices | {"pretrained": tuple(f"{name}={path}" for name, path in paths.items())}
        if data and choices.get("preset", "auto") == "auto" and "embedding_dim" not in choices:
            # The vectors' own width is taken if a model might have it anyway. The search leaves a choice alone.
            usual = choose_recipe(data, choices).embedding_dim
            widths = (known.width for known in self._vectors(choices["pretrained"], data.encoder).values())
            choices["embedding_dim"] = max((width for width in widths if width in _USUAL_WIDTHS), default=usual)
        return choices

    def check(self, architecture: Architecture, earlier: Encoder | None) -> None:
        for name, _ in (split_entry(entry, architecture.schema) for entry in architecture.recipe.pretrained):
            if name in architecture.factored:
                raise PipelineError(
                    f"The ids of {name} share quotient rows, which cannot hold given vectors. Raise --qr-above to "
                    f"{architecture.table_ids[name]}, or leave out --pretrained."
                )

    @torch.no_grad()
    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        """Each rank writes the rows that it holds. Values with no vector keep the rows that they have."""
        groups = dict(model.embeddings.local_tables())
        for name, known in self._vectors(model.architecture.recipe.pretrained, data.encoder).items():
            (table,), has_row = model.architecture.tables_of(name), has_own_row(model.architecture, name)
            if table not in groups:
                continue
            group, projection, size = groups[table], known.projection(table.width), _NUMBERS_AT_ONCE // known.width
            for start in range(0, len(known.ids), size):
                chosen = start + np.flatnonzero(has_row[known.ids[start : start + size]])
                is_held, places = group.local_rows(table, known.ids[chosen])
                group.weight[places] = torch.from_numpy((known.vectors[chosen] @ projection)[is_held]).to(group.weight)

    def describe(self, model: Network, data: Data) -> list[str]:
        """A line on the coverage of each file that was read. It also warns where that is low."""
        architecture, lines = model.architecture, []
        for name, known in self._read.items():
            has_row, counts = has_own_row(architecture, name), data.encoder.counts(name)
            covered = known.ids[has_row[known.ids]]
            share = counts[covered].sum() / max(counts[1:].sum(), 1)
            frozen = " They are frozen." if name in architecture.recipe.freeze else ""
            lines.append(
                f"{known.path} has vectors for {len(covered):,} of the {has_row.sum():,} values of {name} that have "
                f"a row, which cover {share:.1%} of the column in training."
                f"{known.describe_width(architecture.tables_of(name)[0].width)}{frozen}"
            )
            if share < _LOW_COVERAGE:
                warn(
                    f"The vectors in {known.path} cover only {share:.1%} of column {name} in the training rows. Check "
                    "that its keys are written as the column's values are."
                )
        return lines


def split_entry(entry: str, schema: Schema) -> tuple[str, str]:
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
    hex_column = next(
        (one for one in encoder.schema.having("categorical") if (one.name, one.form) == (name, "hex")), None
    )
    ids, gram, rows, matches = [], None, 0, 0
    with tempfile.TemporaryFile() as spill:
        for keys, vectors in read_vectors(path, name, encoder.record.composed_accents):
            if gram is not None and len(gram) != vectors.shape[1]:
                raise PipelineError(f"The parts of {path} have vectors of different widths. Give one width.")
            gram = vectors.T.astype(np.float64) @ vectors + (0 if gram is None else gram)
            found = lookup(hex_keys(keys, hex_column.modulo) if hex_column else keys)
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


class Freezing(TrainingFeature):
    def complete_choices(self, choices: dict[str, Any], schema: Schema, data: Data | None) -> dict[str, Any]:
        names = (vocabulary_of(schema, column, "--freeze") for column in choices["freeze"])
        return choices | {"freeze": tuple(dict.fromkeys(names))}

    def check(self, architecture: Architecture, earlier: Encoder | None) -> None:
        pretrained = {split_entry(entry, architecture.schema)[0] for entry in architecture.recipe.pretrained}
        for name in (name for name in architecture.recipe.freeze if name not in pretrained):
            if not earlier or name not in earlier.vocabularies:
                raise PipelineError(
                    f"--freeze would keep the table of {name} at its random start. Give it vectors with --pretrained "
                    "or --init-from."
                )
            if count := _count_new_values(architecture.encoder, earlier, name):
                warn(
                    f"The table of {name} is frozen, so its {count:,} new values keep the vector of rare ones. Pass "
                    f"--pretrained {name}=FILE again, or --freeze ''."
                )

    def prepare(self, plan: Plan, step: Step, data: Data) -> None:
        step.wrap_row_optimizer = partial(_with_frozen_tables, step.recipe.freeze)
        step.tables = {group: step.wrap_row_optimizer(optimizer, group) for group, optimizer in step.tables.items()}


def _with_frozen_tables(names: Collection[str], optimizer: RowOptimizer, group: TableGroup) -> RowOptimizer:
    spans = [span for table, span in group.spans.items() if table.feature in names]
    return PartlyFrozen(optimizer, spans) if spans else optimizer


def _count_new_values(encoder: Encoder, earlier: Encoder, name: str) -> int:
    if encoder.hash_size:
        return 0
    new = encoder.keys(name)
    old = earlier.keys(name)[: len(new)]
    return int(np.count_nonzero((new != 0) & (new != np.pad(old, (0, len(new) - len(old))))))


class PartlyFrozen(RowOptimizer):
    """Gives the frozen rows a gradient of zero, which SGD and Adagrad take to mean that they were not used."""

    def __init__(self, inner: RowOptimizer, spans: list[slice]) -> None:
        self.inner, self.spans = inner, spans
        self.weight, self.state, self.rate, self.steps = inner.weight, inner.state, inner.rate, inner.steps

    def update_batch(self, rows: Tensor, gradient: Tensor) -> None:
        is_frozen = torch.stack([(rows >= span.start) & (rows < span.stop) for span in self.spans]).any(0)
        # Adam's penalty and momentum move every row, whatever its gradient.
        kept = [(span, self.weight[span].clone()) for span in self.spans if isinstance(self.inner, DenseAdam)]
        self.inner.update_batch(rows, gradient.masked_fill(is_frozen.unsqueeze(-1), 0))
        for span, values in kept:
            self.weight[span] = values
