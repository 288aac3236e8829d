"""Reading the users to recommend for."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dlrm_pipeline.cells import arrow
from dlrm_pipeline.columns.schema import schema_of_inputs
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.features.retrieval.column import history_of
from dlrm_pipeline.features.retrieval.search import USERS_AT_ONCE
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.binding import ColumnRequest, find_column
from dlrm_pipeline.reading.inputs import open_inputs
from dlrm_pipeline.reading.reader import Reader, report_notes


class Users(NamedTuple):
    keys: np.ndarray
    seconds: np.ndarray
    """When each is asked for. Infinity stands for now."""
    columns: dict[str, Any]
    """An Arrow array of the users as they were written, and of each further column that was wanted and is there."""


def read_users(
    given: Any, encoder: Encoder, options: ReadOptions, wanted: Sequence[str] = (), at_once: int = USERS_AT_ONCE
) -> Iterator[Users]:
    """`given` is any input that has the column of the users, or else their ids. It may have the log's time too."""
    schema, user, options = encoder.schema, history_of(encoder.schema).per, encoder.completed(options)
    time, notes = schema.event_time, Counter[str]()
    groups = open_inputs(as_input(given, user), options, [*wanted, time or user], known=[schema.column(user)])
    for source in (source for group in groups for source in group):
        has_time = bool(time and find_column(time, source.columns) is not None)
        names = [user, *(filter(None, (time, schema.column(time).clock)) if time and has_time else ())]
        keep = (user, *(name for name in wanted if name != user and find_column(name, source.columns) is not None))
        request = ColumnRequest(
            schema_of_inputs([schema.column(name) for name in names]),
            labelled=False,
            keep=keep,
            compose_accents=encoder.record.composed_accents,
            time=time if has_time else None,
        )
        (reader := Reader(source, request)).report_layout()
        for block in (block for piece in source.pieces(options.chunk_size) for block in reader.read(piece)):
            notes.update(block.notes + Counter({f"rows have no {user}, and are left out": np.sum(block.keys[0] == 0)}))
            block.take(np.flatnonzero(block.keys[0]))
            seconds = np.full(len(block), np.nan) if block.seconds is None else block.seconds
            for start in range(0, len(block), at_once):
                rows = slice(start, start + at_once)
                columns = {name: array[rows] for name, array in zip(keep, block.kept, strict=True)}
                yield Users(block.keys[0, rows], np.nan_to_num(seconds[rows], nan=np.inf), columns)
    report_notes(notes)


def as_input(given: Any, column: str) -> Any:
    """Ids become a table. Text alone is the path of a file, and text in a list is an id."""
    is_list = isinstance(given, list | tuple | range) and not any(isinstance(one, Mapping | PathLike) for one in given)
    return pa.table({column: arrow.from_values(given)}) if is_list or getattr(given, "ndim", 0) == 1 else given
