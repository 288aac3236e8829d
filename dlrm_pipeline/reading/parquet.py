"""Parquet files as sources."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.cells.arrow import leaves
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.arrow_sources import ArrowSource
from dlrm_pipeline.reading.input_file import InputFile
from dlrm_pipeline.reading.source import SAMPLE_ROWS, Piece
from dlrm_pipeline.reading.text.streams import DAMAGE_REMEDY

# Text that is stored in fewer bytes a row than this has few distinct values, and each is then read only once a batch.
_DICTIONARY_BYTES_PER_ROW = 3.5
_TEXT = (pa.string(), pa.large_string())


class ParquetSource(ArrowSource):
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self.file, self.size = file, file.size
        with self._open() as parquet:
            self._stored, self._leaves = parquet.schema_arrow.names, leaves(parquet.schema_arrow)
            sizes = [parquet.metadata.row_group(index).num_rows for index in range(parquet.num_row_groups)]
            self._repetitive = _repetitive_text(parquet) if sizes else []
        self._group_starts = np.cumsum([0, *sizes]).tolist()
        super().__init__(file.name, [leaf.name for leaf in self._leaves], sum(sizes), options)

    @contextmanager
    def _open(self, dictionaries: list[str] | None = None) -> Iterator[Any]:
        try:
            with self.file.open() as stream:
                yield pyarrow.parquet.ParquetFile(
                    stream,
                    buffer_size=1 << 20,
                    pre_buffer=False,
                    read_dictionary=dictionaries,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit="us",  # In nanoseconds, a date such as 9999-12-31 wraps round.
                )
        except (OSError, pa.ArrowException) as error:
            raise PipelineError(f"Cannot read {self.file.name}: {error} {DAMAGE_REMEDY}") from error

    def pieces(self, chunk_size: int) -> list[Piece]:
        """Whole row groups, as many as make up a chunk."""
        pieces, start = [], 0
        for stop in self._group_starts:
            if stop > start and (stop == self.rows or stop - start >= self.rows_per_chunk(chunk_size)):
                pieces.append((start, stop))
                start = stop
        return pieces

    def batches(self, piece: Piece, fields: Sequence[int], max_rows: int) -> Iterator[list[Any]]:
        groups = [index for index, start in enumerate(self._group_starts[:-1]) if piece[0] <= start < piece[1]]
        wanted = [self._leaves[field] for field in fields]
        names = list(dict.fromkeys(self._stored[leaf.column] for leaf in wanted))
        with self._open(self._repetitive if max_rows > SAMPLE_ROWS else None) as parquet:
            for batch in parquet.iter_batches(max_rows, groups, names, use_threads=False):
                yield [leaf.of(batch[self._stored[leaf.column]]) for leaf in wanted]


def _repetitive_text(parquet: Any) -> list[str]:
    """The columns of text that are faster to read as dictionaries. Arrow cannot read delta-encoded pages so."""
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    text = {field.name for field in parquet.schema_arrow if field.type in _TEXT}
    return [
        column.path_in_schema
        for index, column in enumerate(map(groups[0].column, range(groups[0].num_columns)))
        if column.path_in_schema in text
        and column.total_uncompressed_size < _DICTIONARY_BYTES_PER_ROW * groups[0].num_rows
        and not any("DELTA" in encoding for group in groups for encoding in group.column(index).encodings)
    ]
