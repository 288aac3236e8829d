"""The rows that belong together: the items of one request, the clicks of one visit, or copies of a row.

They are looked for in stretches of consecutive raw rows.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, take_rows
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.jit.intrinsics import mix_array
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
    """A sample that is the same for any size of chunks. A raw row that is stored twice comes once."""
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
        for name, slots in schema.arrays["dense"].columns.items()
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


def share_of_copies(sample: RowSample) -> float:
    """The share of the rows that equal another."""
    sizes = value_counts(combined([np.ones(len(sample.rows)), *sample.keys.values()]))
    return int(sizes[sizes > 1].sum()) / len(sample.rows)


# A visit holds several requests, so its id goes first.
_GROUP_NAMES = (
    re.compile(r"session|(.*[ _.-])?(session|visit)[ _-]?(id|key|uuid)", re.IGNORECASE),
    re.compile(r"(.*[ _.-])?(request|impression|slate|auction|page_?view|search)[ _-]?(id|key|uuid)", re.IGNORECASE),
)
_MIN_GROUPS, _MIN_REPEATED_SHARE, _MAX_SHARE_OF_ONE_GROUP = 20, 0.01, 0.05
# Of the rows, the share that must have the value of the row before, and how many times more than chance that must be.
_MIN_STICKINESS, _TIMES_CHANCE = 0.2, 4
_MAX_ROWS_WITH_ONE_LABEL = 20
HARDLY_ANY = 0.05


@dataclass(frozen=True)
class Grouping:
    columns: tuple[str, ...]
    """The rows of a group agree in these, which are names of `column_keys`."""
    description: str
    """What the rows of a group have in common, for people."""
    is_consecutive: bool = False
    """Whether a group ends at the first row with other values, even if its own come again later."""
    is_sort_order: bool = False
    """Whether no value does come again. The groups may then be no more than the order of a sorted file."""

    def keys(self, sample: RowSample) -> np.ndarray:
        """One key for each row's values in the group's columns."""
        return combined([sample.keys[name] for name in self.columns])


def group_column_by_name(names: Sequence[str]) -> str | None:
    return next((name for pattern in _GROUP_NAMES for name in names if pattern.fullmatch(name)), None)


def find_grouping(sample: RowSample, named: str | None) -> Grouping | None:
    """The first kind of group that the rows show. `named` is the column that was read as `GROUP`."""
    if named:
        sizes, rows = value_counts(sample.keys[GROUP]), len(sample.rows)
        # Fewer and larger groups than this are those of a number that each user's visits count up.
        if _forms_groups(sizes, rows) and len(sizes) ** 2 >= sizes.sum():
            return Grouping((GROUP,), f"share their {named}")
    counts = {name: value_counts(keys) for name, keys in sample.keys.items() if name != GROUP}
    by_variety = sorted(
        (name for name in counts if len(counts[name]) >= _MIN_GROUPS), key=lambda one: -len(counts[one])
    )
    if by_variety and _has_copies(sample, counts):
        return Grouping(tuple(counts), "are copies of one row")
    for name in (name for name in by_variety if name != SECOND):
        if _forms_groups(counts[name], len(sample.rows)) and _shares_labels(sample.keys[name], sample.clicked):
            return Grouping((name,), f"share their {name} and their label")
        if grouping := _consecutive_rows(sample, name, counts[name]):
            return grouping
    return None


def cuts_through(grouping: Grouping, training: RowSample, held_out: RowSample) -> bool:
    """Whether given files divide groups of consecutive rows. Those of any other kind are counted exactly, later.

    Rows that were drawn one by one no longer follow each other, or have values that no other group would.
    """
    if not grouping.is_consecutive:
        return False
    known, keys = training.keys[grouping.columns[0]], held_out.keys[grouping.columns[0]]
    if _stickiness(keys) < _stickiness(known) / 2:
        return True
    return grouping.is_sort_order and bool(np.isin(keys[keys != 0], known).mean() > HARDLY_ANY)


def _stickiness(keys: np.ndarray) -> float:
    """The share of the rows that have the value of the row before."""
    return np.count_nonzero((keys[1:] == keys[:-1]) & (keys[1:] != 0)) / len(keys)


def _forms_groups(sizes: np.ndarray, rows: int) -> bool:
    is_repeated = sizes.sum() - len(sizes) >= _MIN_REPEATED_SHARE * rows
    return bool(len(sizes) >= _MIN_GROUPS and is_repeated and sizes.max() <= _MAX_SHARE_OF_ONE_GROUP * rows)


def _has_copies(sample: RowSample, counts: dict[str, np.ndarray]) -> bool:
    """Rows that are equal by chance come with many more that differ in one column, or in their label. Copies do not."""

    def equal_pairs(*columns: np.ndarray) -> int:
        sizes = value_counts(combined(list(columns)))
        return int(sizes @ (sizes - 1))

    rows = len(sample.rows)
    most_varied = min(counts, key=lambda name: counts[name] @ counts[name] + (rows - counts[name].sum()) ** 2)
    others = combined([np.ones(rows), *(sample.keys[name] for name in counts if name != most_varied)])
    whole = combined([others, sample.keys[most_varied]])
    if not _forms_groups(value_counts(whole), rows):
        return False
    copies = equal_pairs(whole, sample.clicked)
    return copies >= (1 - HARDLY_ANY) * equal_pairs(whole) and copies >= equal_pairs(others) / 2


def _consecutive_rows(sample: RowSample, name: str, counts: np.ndarray) -> Grouping | None:
    """Find groups in runs of one value. They must share any time too, since a user's rows hold many visits."""
    if _stickiness(sample.keys[name]) < max(_MIN_STICKINESS, _TIMES_CHANCE * (counts @ counts) / len(sample.rows) ** 2):
        return None
    columns = (name, SECOND) if SECOND in sample.keys else (name,)
    keys = combined([sample.keys[column] for column in columns])
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]) | (keys == 0))
    if _stickiness(keys) < _MIN_STICKINESS or not _forms_groups(np.diff(starts, append=len(keys)), len(keys)):
        return None
    if SECOND in columns:
        return Grouping(columns, f"follow each other and share their {name} and their time", is_consecutive=True)
    runs = value_counts(sample.keys[name][starts])
    is_sort_order = bool(len(runs) >= (1 - HARDLY_ANY) * runs.sum())
    return Grouping(columns, f"follow each other and share their {name}", True, is_sort_order)


def _shares_labels(keys: np.ndarray, clicked: np.ndarray) -> bool:
    """Whether the few rows of each value have one label, where chance would give many values both."""
    sizes, rate = value_counts(keys), clicked.mean()
    by_chance = (1 - rate**sizes - (1 - rate) ** sizes).sum()
    if by_chance < _MIN_GROUPS or sizes.mean() > _MAX_ROWS_WITH_ONE_LABEL or sizes.sum() < len(keys) / 2:
        return False
    with_both = sum(len(value_counts(keys[clicked == label])) for label in (0, 1)) - len(sizes)
    return bool(with_both <= HARDLY_ANY * by_chance)


Owners = Iterator[tuple[np.ndarray, np.ndarray]]
# A random draw and a row's number share one int64.
# All rows of a group get the number of one row, its owner, and the group's first second. The splits are cut by those.
_DRAWS, _MAX_INPUT_ROWS = 1 << 20, 1 << 42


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
        np.minimum.at(least_draws, numbers, draws * _MAX_INPUT_ROWS + rows)
        np.fmin.at(first_seconds, numbers, chunk.seconds())
    for chunk in chunks:
        numbers = groups.find(_keys(chunk, grouping))
        yield least_draws[numbers] % _MAX_INPUT_ROWS, first_seconds[numbers]
