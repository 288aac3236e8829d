"""A source read by a schema: blocks of labels, numbers and keys, with every bad row accounted for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError, listing, suggestion, warn
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.source import Cells, Piece, Problem, Request, Source
from dlrm_pipeline.reading.values import lists, times
from dlrm_pipeline.reading.values.labels import LabelRule
from dlrm_pipeline.schema import Column, Schema


@dataclass
class Block:
    dense: np.ndarray
    """float32 [rows, N]"""
    keys: np.ndarray
    """uint64 [S, rows]"""
    labels: np.ndarray | None
    weights: np.ndarray | None
    seconds: np.ndarray | None
    """The time column that the rows are split by."""
    kept: list[Any]
    """An Arrow array for each column that is passed through."""
    notes: Counter[str]
    skipped: list[str]

    def __len__(self) -> int:
        return len(self.dense)

    def without(self, rows: list[int]) -> None:
        good = np.ones(len(self), bool)
        good[rows] = False
        self.dense, self.keys = self.dense[good], np.ascontiguousarray(self.keys[:, good])
        self.labels, self.weights, self.seconds = (
            None if array is None else array[good] for array in (self.labels, self.weights, self.seconds)
        )
        self.kept = [array.filter(good) for array in self.kept]


def find_column(name: str, columns: Sequence[str]) -> int | None:
    """A column by its name, or failing that by its name in another case."""
    if name in columns:
        return columns.index(name)
    matches = [index for index, column in enumerate(columns) if column.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def report_notes(notes: Counter[str]) -> None:
    for words, count in notes.items():
        if count:
            warn(f"{count:,} {words}.")


class Reader:
    def __init__(
        self,
        source: Source,
        schema: Schema,
        *,
        labelled: bool = True,
        keep: Sequence[str] = (),
        split_time: str | None = None,
        skip_bad_rows: bool | None = None,
        had_decimal_comma: bool = False,
    ) -> None:
        """`skip_bad_rows` is None where the caller has no such option to suggest.

        `had_decimal_comma` says that the training rows did, so that 1.234 must not be taken on trust.
        """
        self.source, self.schema, self.split_time, self.skip_bad_rows = (source, schema, split_time, skip_bad_rows)
        self.names, self.keep = self._names(), keep
        self.weight = schema.weight if labelled else None
        numbers = [*schema.having("dense"), *([self.weight] if self.weight else [])]
        keys = [*schema.having("categorical"), *([schema.label] if labelled else [])]
        self.derived = schema.having("list", "time")
        self._require([column.name for column in (*numbers, *keys, *self.derived)] + list(keep))
        self.request = Request(
            [self._field(column.name) for column in numbers],
            [self._field(column.name) for column in keys],
            [self._field(name) for name in (*(column.name for column in self.derived), *keep)],
            len(numbers) + schema.slot_count + len(keep) + 1,
        )
        source.adopt_forms(schema.inputs)
        source.settle_decimal(self.request.numbers, had_decimal_comma)
        self.label_rule = LabelRule.find(source, self.request.keys[-1], schema.label.positive) if labelled else None

    def _names(self) -> list[str]:
        """A source without names of its own takes the schema's, by position, with or without the label."""
        names, columns = self.source.columns, self.schema.columns
        unlabelled = [column for column in columns if column.role != "label"]
        if self.source.named or all(column.name in names for column in unlabelled):
            return names
        index = names[:1] if names[0].startswith("Unnamed") and columns[0].name != names[0] else []
        for candidate in (columns, unlabelled, self.schema.inputs):
            if len(index) + len(candidate) == len(names):
                return [*index, *(column.name for column in candidate)]
        return names

    def _require(self, names: list[str]) -> None:
        if missing := [name for name in names if find_column(name, self.names) is None]:
            unclaimed = [name for name in self.names if name not in names] or self.names
            what = "label column" if missing == [self.schema.label.name] else "column"
            raise PipelineError(
                f"{self.source.name} has no {what} {listing(missing)}. Add or rename it. "
                + suggestion(missing[0], unclaimed).replace("Choose from", "It has")
            )

    def _field(self, name: str) -> int:
        field = find_column(name, self.names)
        assert field is not None
        return field

    def report_layout(self) -> None:
        for note in self.source.notes:
            warn(note)

    def unused_columns(self) -> list[str]:
        known = [column.name for column in self.schema.columns]
        return [name for name in self.names if find_column(name, known) is None]

    def read_all(self, chunk_size: int) -> Iterator[Block]:
        for piece in self.source.pieces(chunk_size):
            yield from self.read(piece)

    def read(self, piece: Piece) -> Iterator[Block]:
        for cells in self.source.cells(piece, self.request):
            block = Block(
                cells.numbers, cells.keys, None, None, None, cells.texts[len(self.derived) :], cells.notes, []
            )
            self._take_label_and_weight(cells, block)
            self._convert_forms(cells, block)
            if cells.problems:
                self._drop_bad_rows(cells, block)
            yield block

    def _take_label_and_weight(self, cells: Cells, block: Block) -> None:
        if self.label_rule:
            block.keys = cells.keys[:-1]
            block.labels, bad = self.label_rule.apply(cells.keys[-1])
            _blame(cells, bad, self.label_rule.problem)
        if self.weight:
            block.dense, block.weights = cells.numbers[:, :-1].copy(), cells.numbers[:, -1].copy()
            problem = Problem(self.request.numbers[-1], "is not a weight of 0 or more", "Correct it")
            _blame(cells, np.flatnonzero(~(block.weights >= 0)), problem)

    def _convert_forms(self, cells: Cells, block: Block) -> None:
        for index, column in enumerate(self.schema.having("dense")):
            if column.form == "clipped":
                block.dense[:, index] = np.fmax(block.dense[:, index], 0)
        for index, column in enumerate(self.schema.having("categorical")):
            if column.form == "hex" and not self.source.hex_keys:
                block.keys[index] = peers.hex_keys(block.keys[index], column.modulo)
        if self.derived:
            plain, texts = iter(block.keys), iter(cells.texts)
            block.keys = np.concatenate(
                [
                    next(plain)[None]
                    if column.role == "categorical"
                    else self._derive(column, next(texts), cells, block)
                    for column in self.schema.having("categorical", "list", "time")
                ]
            )

    def _derive(self, column: Column, text: Any, cells: Cells, block: Block) -> np.ndarray:
        if column.role == "list":
            keys, longer = lists.to_keys(text, column.form, column.max_length)
            note = f"lists in column {column.name} are longer than {column.max_length}, and keep their first items"
            block.notes[f"{note}. To keep more, pass --list {column.name}:MAX when preprocessing"] += longer
            return keys
        seconds = times.to_seconds(text, column.form)
        bad = np.isinf(seconds)
        if column.name == self.split_time:
            block.seconds, bad = seconds, ~np.isfinite(seconds)
        complaint = f"is not a time of the form {column.form}"
        _blame(cells, np.flatnonzero(bad), Problem(self._field(column.name), complaint, "Correct it"))
        return times.hour_and_weekday(seconds)

    def _drop_bad_rows(self, cells: Cells, block: Block) -> None:
        for row, problem in sorted(cells.problems.items()):
            values = cells.values(row)
            if not any(values) and cells.line:
                block.notes["blank lines were passed over"] += 1
                continue
            message = self._describe(cells.place(row), problem, values)
            if not self.skip_bad_rows:
                skip = "" if self.skip_bad_rows is None else "; --skip-bad-rows sets such rows aside"
                raise PipelineError(f"{message}. {problem.remedy}{skip}.")
            line = cells.line(row) if cells.line else "\t".join(values) + "\n"
            block.skipped.append(f"# {message}\n{line}")
        block.without(list(cells.problems))

    def _describe(self, place: str, problem: Problem, values: list[str]) -> str:
        if problem.field is None:
            return f"{place}: {problem.complaint}"
        value = values[problem.field] if problem.field < len(values) else ""
        return f"{place}, column {self.names[problem.field]}: {value[:60]!r} {problem.complaint}"


def _blame(cells: Cells, rows: np.ndarray, problem: Problem) -> None:
    for row in rows.tolist():
        cells.problems.setdefault(row, problem)
