"""Giving each row the first row and second of its group. The splits are cut by those, so groups stay whole."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut.groups import Grouping
from dlrm_pipeline.preprocessing.cut.sample import column_keys, combined


def write_owners(chunks: list[Chunk], grouping: Grouping, input_rows: int) -> dict[str, int]:
    """Task: write `Chunk.owners` for all chunks. Counts the inputs' groups, and the given rows that are in those."""
    counts = {"groups": 0, "shared rows": 0}
    find = _consecutive_owners if grouping.is_consecutive else _scattered_owners
    for chunk, (rows, seconds) in zip(chunks, find(chunks, grouping), strict=True):
        chunk.write_owners(rows, seconds)
        if chunk.first_row < input_rows:
            counts["groups"] += int(np.count_nonzero(rows == chunk.first_row + np.arange(chunk.rows)))
        elif not grouping.is_consecutive:
            counts["shared rows"] += int(np.count_nonzero(rows < input_rows))
    return counts


def _keys(chunk: Chunk, grouping: Grouping) -> np.ndarray:
    """A row with no value is a group of its own."""
    keys = combined(list(column_keys(chunk, slice(None), grouping.columns).values()))
    return np.where(keys == 0, mix_array(~chunk.raw_rows()), keys)


def _consecutive_owners(chunks: list[Chunk], grouping: Grouping) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    last_key, last_owner = np.uint64(0), 0
    for chunk in chunks:
        keys = _keys(chunk, grouping)
        starts_group = keys != np.append(last_key, keys[:-1])
        owners = np.maximum.accumulate(np.where(starts_group, chunk.first_row + np.arange(chunk.rows), last_owner))
        last_key, last_owner = keys[-1], owners[-1]
        yield owners, chunk.seconds()


def _scattered_owners(chunks: list[Chunk], grouping: Grouping) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """This holds about 40 bytes for each group in memory."""
    groups = Dictionary()
    for chunk in chunks:
        groups.add(_keys(chunk, grouping))
    first_rows, first_seconds = np.full(groups.size, np.iinfo(np.int64).max), np.full(groups.size, np.nan)
    for chunk in chunks:
        numbers = groups.find(_keys(chunk, grouping))
        np.minimum.at(first_rows, numbers, chunk.first_row + np.arange(chunk.rows))
        np.fmin.at(first_seconds, numbers, chunk.seconds())
    for chunk in chunks:
        numbers = groups.find(_keys(chunk, grouping))
        yield first_rows[numbers], first_seconds[numbers]
