"""Cutting a log into periods of time, each a folder of Parquet files that holds its raw rows."""

import dataclasses
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.cells.arrow import kept_text
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.preprocessing.job import Job
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.reader import Reader

MAX_PERIODS = 200


class Period(NamedTuple):
    start: int
    """In seconds since 1970."""
    rows: int
    path: Path


def write_periods(job: Job, seconds: int, folder: Path) -> list[Period]:
    """The periods that have rows, in order. Each begins at a multiple of `seconds`, so a day begins at midnight UTC."""
    rows, untimed = Counter[int](), 0
    for number, original in enumerate(job.readers):
        names = _needed_columns(job, original)
        wanted = dataclasses.replace(original.wanted, labelled=False, keep=names)
        reader = Reader(original.source, wanted, skip_bad_rows=job.options.skip_bad_rows)
        with ExitStack() as held:
            writers: dict[int, pyarrow.parquet.ParquetWriter] = {}
            for block in (one for piece in reader.source.pieces(job.options.chunk_size) for one in reader.read(piece)):
                assert block.seconds is not None
                table = pa.table(list(map(kept_text, block.kept, names)), names=list(names))
                starts = block.seconds // seconds * seconds
                untimed += int(np.isnan(starts).sum())
                for start in map(int, np.unique(starts[~np.isnan(starts)])):
                    rows[start] += len(part := table.filter(starts == start))
                    if len(rows) > MAX_PERIODS:
                        raise PipelineError(f"The log has over {MAX_PERIODS} such periods. Pass a longer --every.")
                    if start not in writers:
                        (folder / str(start)).mkdir(parents=True, exist_ok=True)
                        path = folder / str(start) / f"{number:06}.parquet"
                        writers[start] = held.enter_context(pyarrow.parquet.ParquetWriter(path, table.schema))
                    writers[start].write_table(part)
    if untimed:
        warn(f"{untimed:,} rows have no time, and are left out.")
    return [Period(start, rows[start], folder / str(start)) for start in sorted(rows)]


def _needed_columns(job: Job, reader: Reader) -> tuple[str, ...]:
    """Those of side tables are left out, since the tables are joined again."""
    names = [column.name for column in job.schema.columns if column.role != "ignore"]
    names += [*job.options.keep, *(join.key for join in job.options.join), *filter(None, [job.group])]
    places = {place for name in names if (place := find_column(name, reader.binding.names)) is not None}
    own = (reader.binding.names[place] for place in sorted(places))
    return tuple(name for name in own if not reader.source.table_of(name))
