"""The columns that Spark and Hive keep in folder names, such as `day=3`, added to any source."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.source import SAMPLE_ROWS, Cells, FieldRequest, Piece, Source, WrappedSource, normalize_names


def with_partition_columns(source: Source, constants: Mapping[str, str]) -> Source:
    """A column that the file holds itself wins over the folder's."""
    added = {name: value for name, value in constants.items() if name not in source.columns}
    return _PartitionedSource(source, added) if added else source


class _PartitionedSource(WrappedSource):
    def __init__(self, part: Source, constants: Mapping[str, str]) -> None:
        super().__init__(part, normalize_names(part.name, [*part.columns, *constants]))
        self.constants = list(constants.values())
        self.one_row = MemorySource(part.name, [(name, [value]) for name, value in constants.items()], 1, part.options)

    def sample(self, rows: int = SAMPLE_ROWS) -> list[list[str]]:
        sample = self.inner.sample(rows)
        return [*sample, *([value.strip()] * len(sample[0]) for value in self.constants)]

    def _added(self, fields: Sequence[int]) -> list[int]:
        return [field - self.width for field in fields if field >= self.width]

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        (constant,) = self.one_row.cells((0, 1), FieldRequest(*map(self._added, request[:3])))  # type: ignore[arg-type]
        for cells in self.inner.cells(piece, self.own_request(request)):
            yield self._joined(cells, constant, request)

    def _joined(self, own: Cells, constant: Cells, request: FieldRequest) -> Cells:
        rows, cells = len(own.numbers), self.spread(own, request)
        cells.numbers[:, np.greater_equal(request.numbers, self.width)] = constant.numbers
        cells.keys[np.greater_equal(request.keys, self.width)] = constant.keys
        constant_texts = (pa.repeat(text[0], rows) for text in constant.texts)
        texts = [next(constant_texts) if text is None else text for text in cells.texts]
        constant_values = iter(constant.key_text)
        written = [
            one if field < self.width else next(constant_values)
            for field, one in zip(request.keys, cells.key_text, strict=True)
        ]
        problems = own.problems
        if problem := constant.problems.get(0):
            problems = dict.fromkeys(range(rows), problem._replace(field=self.width + (problem.field or 0))) | problems

        def values(row: int) -> list[str]:
            found = self.padded_values(own, row)
            is_blank_line = own.line and not any(found)
            return found if is_blank_line else found[: self.width] + self.constants

        return dataclasses.replace(cells, texts=texts, key_text=written, values=values, problems=problems)
