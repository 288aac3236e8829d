"""Reading a source by a schema: blocks of labels, numbers and keys, with every bad row accounted for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.binding import ColumnRequest, bind_columns
from dlrm_pipeline.reading.source import Cells, Piece, RowProblem, Source
from dlrm_pipeline.reading.values import lists, times
from dlrm_pipeline.reading.values.labels import LabelRule
from dlrm_pipeline.schema import Column


@dataclass
class RowBlock:
    """Some consecutive rows, parsed but not yet encoded."""

    arrays: Arrays
    """The schema's arrays, except `sparse`."""
    keys: np.ndarray
    """uint64 [S, rows], which the encoder turns into `sparse`."""
    kept: list[Any]
    """An Arrow array for each column that is passed through."""
    notes: Counter[str]
    seconds: np.ndarray | None = None
    """The time column that the rows are split by."""
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.keys.shape[1]

    def drop_rows(self, rows: list[int]) -> None:
        good = np.ones(len(self), bool)
        good[rows] = False
        self.arrays, self.keys = take_rows(self.arrays, good), np.ascontiguousarray(self.keys[:, good])
        self.seconds = None if self.seconds is None else self.seconds[good]
        self.kept = [array.filter(good) for array in self.kept]


def report_notes(notes: Counter[str]) -> None:
    for words, count in notes.items():
        if count:
            warn(f"{count:,} {words}.")


class Reader:
    """One source, with its columns bound and its own ways of writing numbers and labels detected."""

    def __init__(
        self, source: Source, wanted: ColumnRequest, split_time: str | None = None, skip_bad_rows: bool | None = None
    ) -> None:
        """`skip_bad_rows` is None where the caller has no such option to suggest."""
        self.source, self.schema, self.split_time, self.skip_bad_rows = source, wanted.schema, split_time, skip_bad_rows
        self.keep = wanted.keep
        try:
            self.binding = bind_columns(wanted, tuple(source.columns), source.named)
        except PipelineError as error:
            raise PipelineError(f"{source.name} {error}") from None
        request, positive = self.binding.request, self.schema.label.positive
        source.check_forms(self.schema.inputs)
        source.choose_decimal_mark(request.numbers, wanted.had_decimal_comma)
        self.label_rule = LabelRule.find(source, request.keys[-1], positive) if wanted.labelled else None

    def report_layout(self) -> None:
        for note in self.source.notes:
            warn(note)

    def read(self, piece: Piece) -> Iterator[RowBlock]:
        for cells in self.source.cells(piece, self.binding.request):
            block = RowBlock(
                {"dense": cells.numbers}, cells.keys, cells.texts[len(self.binding.derived) :], cells.notes
            )
            if self.label_rule:
                self._take_label_and_weight(self.label_rule, cells, block)
            self._convert_forms(cells, block)
            if cells.problems:
                self._drop_bad_rows(cells, block)
            yield block

    def _take_label_and_weight(self, rule: LabelRule, cells: Cells, block: RowBlock) -> None:
        """The label is the last of the keys, and the weight the last of the numbers."""
        block.keys = cells.keys[:-1]
        block.arrays["labels"], bad = rule.apply(cells.keys[-1])
        _mark_bad_rows(cells, bad, rule.problem)
        if self.schema.weight:
            block.arrays |= {"dense": cells.numbers[:, :-1].copy(), "weights": cells.numbers[:, -1].copy()}
            problem = RowProblem(self.binding.request.numbers[-1], "is not a weight of 0 or more", "Correct it")
            _mark_bad_rows(cells, np.flatnonzero(~(block.arrays["weights"] >= 0)), problem)

    def _convert_forms(self, cells: Cells, block: RowBlock) -> None:
        for index, column in enumerate(self.schema.having("dense")):
            if column.form == "clipped":
                block.arrays["dense"][:, index] = np.fmax(block.arrays["dense"][:, index], 0)
        for index, column in enumerate(self.schema.having("categorical")):
            if column.form == "hex" and not self.source.hex_keys:
                block.keys[index] = peers.hex_keys(block.keys[index], column.modulo)
        if self.binding.derived:
            plain, texts = iter(block.keys), iter(cells.texts)
            block.keys = np.concatenate(
                [
                    next(plain)[None]
                    if column.role == "categorical"
                    else self._derive(column, next(texts), cells, block)
                    for column in self.schema.having("categorical", "list", "time")
                ]
            )

    def _derive(self, column: Column, text: Any, cells: Cells, block: RowBlock) -> np.ndarray:
        if column.role == "list":
            keys, longer = lists.to_keys(text, column.form, column.max_length)
            note = f"lists in column {column.name} are longer than {column.max_length}, and keep their first items"
            block.notes[f"{note}. To keep more, pass --list {column.name}:MAX when preprocessing"] += longer
            return keys
        seconds = times.to_seconds(text, column.form)
        bad = np.isinf(seconds)
        if column.name == self.split_time:
            block.seconds, bad = seconds, ~np.isfinite(seconds)
        description = f"is not a time of the form {column.form}"
        _mark_bad_rows(
            cells, np.flatnonzero(bad), RowProblem(self.binding.fields[column.name], description, "Correct it")
        )
        return times.hour_and_weekday(seconds)

    def _drop_bad_rows(self, cells: Cells, block: RowBlock) -> None:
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
        block.drop_rows(list(cells.problems))

    def _describe(self, place: str, problem: RowProblem, values: list[str]) -> str:
        if problem.field is None:
            return f"{place}: {problem.description}"
        value = values[problem.field] if problem.field < len(values) else ""
        return f"{place}, column {self.binding.names[problem.field]}: {value[:60]!r} {problem.description}"


def _mark_bad_rows(cells: Cells, rows: np.ndarray, problem: RowProblem) -> None:
    for row in rows.tolist():
        cells.problems.setdefault(row, problem)
