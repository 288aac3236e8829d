"""The columns that Spark and Hive keep in folder names, such as `day=3`, added to any source."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.reading.source import SAMPLE_ROWS, Cells, FieldRequest, Piece, Source, normalize_names
from dlrm_pipeline.reading.tables import MemorySource
from dlrm_pipeline.reading.values.decimals import Marks


def with_partition_columns(source: Source, constants: Mapping[str, str]) -> Source:
    """A column that the file holds itself wins over the folder's."""
    added = {name: value for name, value in constants.items() if name not in source.columns}
    return _PartitionedSource(source, added) if added else source


class _PartitionedSource(Source):
    def __init__(self, part: Source, constants: Mapping[str, str]) -> None:
        self.part, self.constants, self.width = part, list(constants.values()), len(part.columns)
        self.name, self.named, self.size, self.options = part.name, part.named, part.size, part.options
        self.notes, self.declared = part.notes, part.declared
        self.columns = normalize_names(part.name, [*part.columns, *constants])
        self.one_row = MemorySource(part.name, [(name, [value]) for name, value in constants.items()], 1, part.options)

    def identity(self) -> Any:
        return self.part.identity()

    def sample(self, rows: int = SAMPLE_ROWS) -> list[list[str]]:
        sample = self.part.sample(rows)
        return [*sample, *([value.strip()] * len(sample[0]) for value in self.constants)]

    def estimated_rows(self) -> int:
        return self.part.estimated_rows()

    def pieces(self, chunk_size: int) -> list[Piece]:
        return self.part.pieces(chunk_size)

    def decimal_marks(self, number_fields: Sequence[int]) -> Marks:
        return self.part.decimal_marks(self._own(number_fields))

    def choose_decimal_mark(self, number_fields: Sequence[int], dot_is_ambiguous: bool) -> None:
        self.part.marks_in_job = self.marks_in_job
        self.part.choose_decimal_mark(self._own(number_fields), dot_is_ambiguous)
        self.decimal, self.grouping = self.part.decimal, self.part.grouping

    def _own(self, fields: Sequence[int]) -> list[int]:
        return [field for field in fields if field < self.width]

    def _added(self, fields: Sequence[int]) -> list[int]:
        return [field - self.width for field in fields if field >= self.width]

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        (constant,) = self.one_row.cells((0, 1), FieldRequest(*map(self._added, request[:3])))  # type: ignore[arg-type]
        own = request._replace(
            numbers=self._own(request.numbers), keys=self._own(request.keys), texts=self._own(request.texts)
        )
        for cells in self.part.cells(piece, own):
            yield self._joined(cells, constant, request)

    def _joined(self, own: Cells, constant: Cells, request: FieldRequest) -> Cells:
        rows = len(own.numbers)
        numbers, keys = (
            np.empty((rows, len(request.numbers)), np.float32),
            np.empty((len(request.keys), rows), np.uint64),
        )
        in_part = np.less(request.numbers, self.width)
        numbers[:, in_part], numbers[:, ~in_part] = own.numbers, constant.numbers
        in_part = np.less(request.keys, self.width)
        keys[in_part], keys[~in_part] = own.keys, constant.keys
        own_texts, constant_texts = iter(own.texts), (pa.repeat(text[0], rows) for text in constant.texts)
        texts = [next(own_texts if field < self.width else constant_texts) for field in request.texts]
        problems = own.problems
        if problem := constant.problems.get(0):
            problems = dict.fromkeys(range(rows), problem._replace(field=self.width + (problem.field or 0))) | problems

        def values(row: int) -> list[str]:
            found = own.values(row)
            is_blank_line = own.line and not any(found)
            return found if is_blank_line else [*found, *[""] * self.width][: self.width] + self.constants

        return dataclasses.replace(own, numbers=numbers, keys=keys, texts=texts, values=values, problems=problems)
