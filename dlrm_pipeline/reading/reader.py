"""Reading a source by a schema: blocks of labels, numbers and keys, with every bad row accounted for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.cells.key_text import KeyText
from dlrm_pipeline.errors import AbsentColumns, BadValue, warn
from dlrm_pipeline.reading.binding import Binding, ColumnRequest, bind_columns
from dlrm_pipeline.reading.conversion import Conversion, mark_bad_rows
from dlrm_pipeline.reading.labels import OutcomeReader
from dlrm_pipeline.reading.source import Cells, Piece, RowProblem, Source

_COPYRIGHT = re.compile(r"[©@] ?\d{4} ")
"""Microsoft ends its reports with such a line."""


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
    """The time column that the rows are split by, or that columns are computed by."""
    group_keys: np.ndarray | None = None
    skipped: list[str] = field(default_factory=list)
    key_text: dict[str, KeyText] = field(default_factory=dict)
    """The text behind the keys of each column. It is valid until the next block is read."""

    def __len__(self) -> int:
        return self.keys.shape[1]

    def take(self, rows: np.ndarray) -> None:
        """Keep these rows alone, in this order."""
        self.arrays, self.keys = take_rows(self.arrays, rows), self.keys.take(rows, axis=1)
        self.seconds = None if self.seconds is None else self.seconds[rows]
        self.group_keys = None if self.group_keys is None else self.group_keys[rows]
        self.kept = [array.take(rows) for array in self.kept]


def report_notes(notes: Counter[str]) -> None:
    for words, count in notes.items():
        if count:
            warn(f"{count:,} {words}.")


def share_decimal_marks(sources: Sequence[Source], wanted: ColumnRequest) -> None:
    """Call this before making the readers of one job, so that 1.234 is not read in two ways in silence."""
    if len(sources) < 2 or sources[0].options.decimal:
        return
    shown = {
        mark: source.name
        for source in sources
        if (mark := source.decimal_marks(_bind(source, wanted).number_fields).decimal)
    }
    if len(shown) > 1:
        warn(f"{shown['.']} is read with a decimal point, and {shown[',']} with a decimal comma. Check both.")
    for source in sources:
        source.marks_in_job = tuple(shown)


def _bind(source: Source, wanted: ColumnRequest) -> Binding:
    try:
        return bind_columns(wanted, tuple(source.columns), source.named)
    except AbsentColumns as error:
        raise AbsentColumns(f"{source.name} {error}", error.columns) from None


class Reader:
    """One source, with its columns bound and its own ways of writing numbers and labels detected."""

    def __init__(
        self, source: Source, wanted: ColumnRequest, split_time: str | None = None, skip_bad_rows: bool | None = None
    ) -> None:
        """`skip_bad_rows` is None where the caller has no such option to suggest."""
        self.source, self.schema, self.split_time, self.skip_bad_rows = source, wanted.schema, split_time, skip_bad_rows
        self.wanted, self.keep = wanted, wanted.keep
        self.binding = _bind(source, wanted)
        source.check_forms(self.schema.inputs)
        source.choose_decimal_mark(self.binding.number_fields, wanted.had_decimal_comma)
        self.outcomes = OutcomeReader(self.schema, source, self.binding) if wanted.labelled else None
        self.time_column = wanted.time or self.schema.event_time

    def report_layout(self) -> None:
        for note in self.source.notes:
            warn(note)

    def first_block(self) -> RowBlock | None:
        return next((block for piece in self.source.pieces(1 << 20) for block in self.read(piece) if len(block)), None)

    def read(self, piece: Piece) -> Iterator[RowBlock]:
        for cells in self.source.cells(piece, self.binding.request):
            kept = cells.texts[len(cells.texts) - len(self.keep) :]
            conversion = Conversion(cells, self.source, self.wanted, self.binding)
            labels = self.outcomes.read(cells, conversion) if self.outcomes else {}
            block = RowBlock({"dense": conversion.dense(), **labels}, conversion.keys(), kept, cells.notes)
            block.key_text = conversion.text_cells.key_text
            if self.time_column:
                block.seconds = conversion.text_cells.seconds[self.time_column]
            if self.wanted.group:
                block.group_keys = conversion.group_keys()
            if self.split_time:
                problem = RowProblem(self.binding.fields[self.split_time], "is not a time to split by", "Correct it")
                mark_bad_rows(cells, np.isnan(conversion.text_cells.seconds[self.split_time]), problem)
            if cells.problems:
                self._drop_bad_rows(cells, block)
            if labels and self.schema.counts_clicks:
                _separate_clicks(block)
            yield block

    def _drop_bad_rows(self, cells: Cells, block: RowBlock) -> None:
        rule = self.outcomes.first_rule if self.outcomes else None
        for row, problem in sorted(cells.problems.items()):
            values = cells.values(row)
            if not any(values) and cells.line:
                block.notes["blank lines were passed over"] += 1
                continue
            if cells.line and _COPYRIGHT.match(values[0]) and not any(values[1:]):
                continue
            message = self._describe(cells, row, problem, values)
            column = None if problem.field is None else self.binding.names[problem.field]
            if rule and problem.field == rule.field:
                # Rows that are dropped for their label change the click rate, so skipping is never suggested.
                if not (self.skip_bad_rows and rule.may_skip):
                    raise BadValue(f"{message}. {problem.remedy}.", column)
                block.notes[f"rows were skipped for their label, which can distort the click rate. {rule.remedy}"] += 1
            elif not self.skip_bad_rows:
                skip = "" if self.skip_bad_rows is None else "; --skip-bad-rows sets such rows aside"
                raise BadValue(f"{message}. {problem.remedy}{skip}.", column)
            line = cells.line(row) if cells.line else "\t".join(values) + "\n"
            block.skipped.append(f"# {message}\n{line}")
        block.take(np.delete(np.arange(len(block)), list(cells.problems)))

    def _describe(self, cells: Cells, row: int, problem: RowProblem, values: list[str]) -> str:
        place = cells.place(row)
        if problem.field is None:
            return f"{place}: {problem.description}"
        value = values[problem.field] if problem.field < len(values) else ""
        column = self.binding.names[problem.field] + cells.origin(row, problem.field)
        return f"{place}, column {column}: {value[:60]!r} {problem.description}"


def _separate_clicks(block: RowBlock) -> None:
    """Turn each row of clicks and impressions into a clicked row, if it has clicks, and then an unclicked one.

    The unclicked row is there even if its weight is 0, so that the splitter can tell which rows belong together.
    """
    clicks, impressions = block.arrays["labels"], block.arrays["weights"]
    block.notes["rows have no impressions, and were left out"] += int(np.count_nonzero(impressions == 0))
    stored = np.flatnonzero(np.column_stack([clicks > 0, impressions > 0]))
    weights = np.column_stack([clicks, impressions - clicks]).ravel()[stored]
    block.take(stored // 2)
    block.arrays |= {"labels": (stored % 2 == 0).view(np.uint8), "weights": weights.astype(np.float32)}
