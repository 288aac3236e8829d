"""Parquet files, DataFrames and lists of dicts as sources."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.source import (
    NOT_A_NUMBER,
    NUMBER_REMEDY,
    SAMPLE_ROWS,
    Cells,
    FieldRequest,
    Piece,
    RowProblem,
    Source,
    file_identity,
    normalize_names,
)
from dlrm_pipeline.reading.text.streams import DAMAGE_REMEDY
from dlrm_pipeline.reading.values import arrow
from dlrm_pipeline.reading.values.cells import MAX_FLOAT32
from dlrm_pipeline.schema import Column

_BYTES_PER_CELL = 6
_IMPRECISE = "ids are floats too large to be exact, and may have merged. If you can, load them as integers"


class _TableSource(Source):
    """Columns that are Arrow arrays already."""

    def __init__(self, name: str, names: list[str], rows: int, options: ReadOptions) -> None:
        self.name, self.rows = name, rows
        self.columns = normalize_names(name, names)
        self.options = options
        if naming.is_positional(names) and rows:
            criteo = naming.criteo_names(list(zip(*self.sample(100), strict=True)))
            self.named = criteo is not None and len(criteo) == len(names)
            self.columns = criteo if criteo and self.named else self.columns

    @abstractmethod
    def batches(self, piece: Piece, fields: Sequence[int], max_rows: int) -> Iterator[list[Any]]:
        """The arrays of these fields, for the rows from `piece[0]` up to `piece[1]`."""

    def estimated_rows(self) -> int:
        return self.rows

    def sample(self, rows: int = SAMPLE_ROWS) -> list[list[str]]:
        fields = list(range(len(self.columns)))
        arrays = next(self.batches((0, self.rows), fields, rows), [pa.nulls(0)] * len(fields))
        return [_sample_text(array) for array in arrays]

    def sample_number_text(self, fields: Sequence[int]) -> dict[str, list[str]]:
        arrays = next(self.batches((0, self.rows), fields, SAMPLE_ROWS), []) if fields else []
        pairs = zip(fields, arrays, strict=False)
        return {
            self.columns[field]: _sample_text(array)
            for field, array in pairs
            if array.type in (pa.string(), arrow.TEXT)
        }

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        fields, first = sorted({*request.numbers, *request.keys, *request.texts}), piece[0]
        for arrays in self.batches(piece, fields, request.max_rows):
            yield self._cells(dict(zip(fields, arrays, strict=True)), request, first)
            first += len(arrays[0])

    def _cells(self, arrays: dict[int, Any], request: FieldRequest, first: int) -> Cells:
        rows = len(next(iter(arrays.values())))
        try:
            numbers = np.empty((rows, len(request.numbers)))
            for index, field in enumerate(request.numbers):
                numbers[:, index] = arrow.to_numbers(arrays[field], self.decimal, self.grouping)
            keys, rounded = arrow.to_keys([arrays[field] for field in request.keys], rows, self.decimal)
        except pa.ArrowException as error:
            raise self._unreadable(arrays, error) from error

        def values(row: int) -> list[str]:
            fields = range(len(self.columns))
            return [_sample_text(arrays[field].slice(row, 1))[0] if field in arrays else "" for field in fields]

        bad = np.abs(numbers) > MAX_FLOAT32
        numbers[bad] = 0
        texts = [arrays[field] for field in request.texts]
        cells = Cells(
            numbers.astype(np.float32), keys, texts, lambda row: f"{self.name}, row {first + row + 1}", values
        )
        for row in np.flatnonzero(bad.any(axis=1)).tolist():
            cells.problems[row] = RowProblem(request.numbers[bad[row].argmax()], NOT_A_NUMBER, NUMBER_REMEDY)
        cells.count_rounded(rounded)
        cells.notes[_IMPRECISE] = sum(arrow.count_imprecise(arrays[field]) for field in request.keys)
        return cells

    def _unreadable(self, arrays: dict[int, Any], error: Exception) -> PipelineError:
        for field, array in arrays.items():
            try:
                arrow.as_text(array)
            except pa.ArrowException:
                return PipelineError(
                    f"{self.name}, column {self.columns[field]}: values of type {array.type} cannot be read. "
                    "Convert the column to text, or --ignore it."
                )
        return PipelineError(f"Cannot read {self.name}: {error}.")


def _sample_text(array: Any) -> list[str]:
    try:
        values = arrow.as_text(array).to_pylist()
    except pa.ArrowException:
        values = array.to_pylist()
    return ["" if value is None else str(value).strip() for value in values]


class MemorySource(_TableSource):
    """Columns in memory. Each is converted when it is first read, so unused ones cost nothing."""

    def __init__(self, name: str, columns: list[tuple[str, Any]], rows: int, options: ReadOptions) -> None:
        self._values = [values for _, values in columns]
        self._arrays: dict[int, Any] = {}
        super().__init__(name, [name for name, _ in columns], rows, options)

    @classmethod
    def from_frame(cls, frame: Any, options: ReadOptions) -> "MemorySource":
        columns = [(str(name), series.array) for name, series in frame.items()]
        source = cls("the DataFrame", columns, len(frame), options)
        typed = zip(source.columns, source._values, strict=True)
        source.declared = tuple(Column(name, "categorical") for name, array in typed if array.dtype.name == "category")
        return source

    @classmethod
    def from_records(cls, rows: Sequence[Mapping[Any, Any]], options: ReadOptions) -> "MemorySource":
        names = list(rows[0])
        if all(list(row) == names for row in rows):
            values: Any = zip(*(row.values() for row in rows), strict=True)
        else:
            names = list(dict.fromkeys(name for row in rows for name in row))
            values = ([row.get(name) for row in rows] for name in names)
        columns = list(zip(map(str, names), values, strict=True))
        return cls("the list of rows", columns, len(rows), options)

    def _array(self, field: int) -> Any:
        if field not in self._arrays:
            try:
                self._arrays[field] = arrow.from_values(self._values[field])
            except UnicodeError as error:
                raise PipelineError(
                    f"{self.name}, column {self.columns[field]}: {getattr(error, 'object', '')[:60]!r} is not valid "
                    "Unicode. Decode the data with the right encoding, or with errors='replace'."
                ) from error
        return self._arrays[field]

    def identity(self) -> Any:
        digest = hashlib.sha256(repr(self.columns).encode())
        for field in range(len(self.columns)):
            sink = pa.BufferOutputStream()
            batch = pa.record_batch([self._array(field)], names=[""])
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            digest.update(sink.getvalue())
        return digest.hexdigest()

    def pieces(self, chunk_size: int) -> list[Piece]:
        step = max(1, chunk_size // (_BYTES_PER_CELL * max(len(self.columns), 1)))
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def batches(self, piece: Piece, fields: Sequence[int], max_rows: int) -> Iterator[list[Any]]:
        for start in range(*piece, max_rows):
            yield [self._array(field).slice(start, min(max_rows, piece[1] - start)) for field in fields]


class ParquetSource(_TableSource):
    def __init__(self, path: Path, options: ReadOptions, constants: Mapping[str, str]) -> None:
        """`constants` are the columns that Spark keeps in folder names, such as `day=3`."""
        self.path, self.size = path.absolute(), path.stat().st_size
        with self._open() as file:
            self._stored = file.schema_arrow.names
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes]).tolist()
        self._constants = {name: value for name, value in constants.items() if name not in self._stored}
        super().__init__(str(path), [*self._stored, *self._constants], sum(sizes), options)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise PipelineError(f"Cannot read {self.path}: {error} {DAMAGE_REMEDY}") from error

    def identity(self) -> Any:
        return file_identity(self.path)

    def pieces(self, chunk_size: int) -> list[Piece]:
        """Whole row groups, as many as make up a chunk."""
        pieces, start = [], 0
        for stop in self._group_starts:
            if stop > start and (
                stop == self.rows or (stop - start) * len(self.columns) * _BYTES_PER_CELL >= chunk_size
            ):
                pieces.append((start, stop))
                start = stop
        return pieces

    def batches(self, piece: Piece, fields: Sequence[int], max_rows: int) -> Iterator[list[Any]]:
        groups = [index for index, start in enumerate(self._group_starts[:-1]) if piece[0] <= start < piece[1]]
        names = [[*self._stored, *self._constants][field] for field in fields]
        stored = [name for name in names if name not in self._constants] or self._stored[:1]
        with self._open() as file:
            for batch in file.iter_batches(max_rows, groups, stored, use_threads=False) if groups else ():
                yield [
                    pa.repeat(self._constants[name], len(batch)) if name in self._constants else batch[name]
                    for name in names
                ]
