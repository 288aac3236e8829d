"""Giving all rows of a group one row's number and the group's first second. The splits are cut by those."""

from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut.groups import Grouping, column_keys, combined

Owners = Iterator[tuple[np.ndarray, np.ndarray]]
# A random draw and a row's number share one int64.
_DRAWS, _MAX_ROWS = 1 << 20, 1 << 42


def write_owners(chunks: list[Chunk], grouping: Grouping, input_rows: int) -> dict[str, int]:
    """Task: write `Chunk.owners` for all chunks. Counts the inputs' groups, and the given rows that are in those."""
    counts = {"groups": 0, "shared rows": 0}
    is_consecutive = grouping.is_consecutive
    owners = (
        _consecutive_owners(chunks, grouping) if is_consecutive else _scattered_owners(chunks, grouping, input_rows)
    )
    for chunk, (rows, seconds) in zip(chunks, owners, strict=True):
        chunk.write_owners(rows, seconds)
        if chunk.first_row < input_rows:
            counts["groups"] += int(np.count_nonzero(rows == chunk.first_row + np.arange(chunk.rows)))
        elif not is_consecutive:
            counts["shared rows"] += int(np.count_nonzero(rows < input_rows))
    return counts


def _keys(chunk: Chunk, grouping: Grouping) -> np.ndarray:
    """A row with no value is a group of its own."""
    keys = combined(list(column_keys(chunk, slice(None), grouping.columns).values()))
    return np.where(keys == 0, mix_array(~chunk.raw_rows()), keys)


def _consecutive_owners(chunks: list[Chunk], grouping: Grouping) -> Owners:
    """The owner is the first row."""
    last_key, last_owner = np.uint64(0), 0
    for chunk in chunks:
        keys = _keys(chunk, grouping)
        starts_group = keys != np.append(last_key, keys[:-1])
        owners = np.maximum.accumulate(np.where(starts_group, chunk.first_row + np.arange(chunk.rows), last_owner))
        last_key, last_owner = keys[-1], owners[-1]
        yield owners, chunk.seconds()


def _scattered_owners(chunks: list[Chunk], grouping: Grouping, input_rows: int) -> Owners:
    """Find the owners of groups whose rows are not consecutive. This holds about 40 bytes for each group.

    The owner is a row drawn at random, from the inputs if the group has one there. A large group's first row tends to
    come early, so first rows would leave only the small groups to hold out.
    """
    groups = Dictionary()
    for chunk in chunks:
        groups.add(_keys(chunk, grouping))
    least_draws, first_seconds = np.full(groups.size, np.iinfo(np.int64).max), np.full(groups.size, np.nan)
    for chunk in chunks:
        numbers, rows = groups.find(_keys(chunk, grouping)), chunk.first_row + np.arange(chunk.rows)
        draws = (mix_array(rows) % _DRAWS).astype(np.int64) + _DRAWS * (chunk.first_row >= input_rows)
        np.minimum.at(least_draws, numbers, draws * _MAX_ROWS + rows)
        np.fmin.at(first_seconds, numbers, chunk.seconds())
    for chunk in chunks:
        numbers = groups.find(_keys(chunk, grouping))
        yield least_draws[numbers] % _MAX_ROWS, first_seconds[numbers]
