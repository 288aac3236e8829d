"""Stretches of consecutive raw rows, in which the time and the groups of a log are looked for."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, take_rows
from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.preprocessing.chunks import Chunk

SECOND, GROUP = "(second)", "(group)"
"""The names of two further columns of keys: the log's time, and the column that is read as its groups."""
_STRETCHES, _MAX_ROWS, _MAX_CELLS = 8, 1 << 18, 1 << 21


@dataclass(frozen=True)
class RowSample:
    rows: np.ndarray
    """Their numbers in the inputs."""
    clicked: np.ndarray
    seconds: np.ndarray
    """All are NaN in a log with no time."""
    dense: np.ndarray
    keys: Arrays
    """As `column_keys` gives them."""


def sample_rows(chunks: list[Chunk]) -> RowSample:
    """The same rows for any size of chunks. A raw row that is stored twice, with its clicks and without, comes once."""
    schema, first, total = chunks[0].schema, chunks[0].first_row, sum(chunk.rows for chunk in chunks)
    length = min(_MAX_ROWS, _MAX_CELLS // (len(schema.dense) + schema.slot_count)) // _STRETCHES + 1
    starts = np.linspace(0, total - length, _STRETCHES).astype(np.int64)
    wanted = first + (
        np.arange(total) if total <= length * _STRETCHES else (starts[:, None] + np.arange(length)).ravel()
    )
    parts, keys = [], []
    for chunk in chunks:
        start, stop = np.searchsorted(wanted, [chunk.first_row, chunk.first_row + chunk.rows])
        if start == stop:
            continue
        own, clicked = wanted[start:stop] - chunk.first_row, chunk.clicked()
        own = own[clicked[own] == 0] if schema.counts_clicks else own
        arrays = {"clicked": clicked, "seconds": chunk.seconds(), "dense": chunk.array("dense")}
        parts.append(take_rows(arrays, own) | {"rows": chunk.first_row + own})
        keys.append(column_keys(chunk, own))
    return RowSample(**concatenate_rows(parts), keys=concatenate_rows(keys))


def column_keys(chunk: Chunk, rows: np.ndarray | slice, only: Collection[str] | None = None) -> Arrays:
    """For each column, a uint64 for each of these rows. Equal values have equal keys, and no value has the key 0."""
    schema, dense = chunk.schema, chunk.array("dense")[rows]
    words = {
        name: np.nan_to_num(dense[:, slots]).view(np.uint32).T
        for name, slots in (schema.arrays["dense"].columns or {}).items()
        if only is None or name in only
    }
    for column in schema.having("categorical", "list", "text", "history"):
        if only is None or column.name in only:
            words[column.name] = chunk.slot_keys(column.name, rows)
    if chunk.timed:
        words[SECOND] = np.nan_to_num(chunk.seconds()[None, rows]).view(np.uint64)
    if chunk.grouped:
        words[GROUP] = chunk.group_keys()[None, rows]
    return {name: combined(list(own)) for name, own in words.items() if only is None or name in only}


def combined(columns: list[np.ndarray]) -> np.ndarray:
    """One key for each row's values in several columns. It is 0 where they all are."""
    keys = mix_array(columns[0])
    for column in columns[1:]:
        keys = mix_array(keys + column)
    return keys


def value_counts(keys: np.ndarray) -> np.ndarray:
    """How many rows have each value."""
    return np.unique(keys[keys != 0], return_counts=True)[1]
