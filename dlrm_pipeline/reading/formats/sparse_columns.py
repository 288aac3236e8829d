"""Finding the fields of one-hot rows that do not name them, as in libsvm text. A column for each field trains a far
better model than one list of all the features does.

    features#0-956    the one feature of a row whose index is in this range
    features#2        a row's second feature, where the indices of the fields are interleaved
"""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from dlrm_pipeline.columns.column import Column, make_column
from dlrm_pipeline.columns.lists import MAX_LIST_LENGTH
from dlrm_pipeline.reading.formats.sparse import DEFAULT_GROUP, LEADING, SUM_SUFFIX, Features, SparseRows, flags
from dlrm_pipeline.reading.input_file import natural_order

FIELD_NAME = re.compile(rf"{DEFAULT_GROUP}#(\d{{1,18}})(?:(-)(\d{{0,18}}))?")
_MAX_FIELDS, _MAX_GAPS = 500, 100_000


def _indices(features: Features) -> np.ndarray:
    """The names as integers, with -1 for any other name."""
    is_index = pc.and_(pc.ascii_is_decimal(features.names), pc.less(pc.binary_length(features.names), 19))
    names = features.names if flags(is_index).all() else pc.if_else(is_index, features.names, "-1")
    return np.asarray(names.cast("int64"))


def _positions(features: Features) -> np.ndarray:
    return np.arange(len(features.rows)) - np.searchsorted(features.rows, features.rows)


def _narrowest(gaps: np.ndarray) -> np.ndarray | None:
    """The gaps that contain no other, in rising order."""
    gaps = gaps[np.lexsort((-gaps[:, 0], gaps[:, 1]))]
    gaps = gaps[gaps[:, 0] > np.maximum.accumulate(np.append(-1, gaps[:, 0]))[:-1]]
    return gaps if len(gaps) <= _MAX_GAPS else None


@dataclass
class Arrangement:
    """How the features of some rows are arranged."""

    longest: int = 0
    gaps: np.ndarray | None = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """Pairs of indices that are neighbours in a row, so that a field must end between them. None if none can."""
    counts: set[int] = field(default_factory=set)
    """The counts of features in a row, with -1 if some feature has more than one position."""

    @classmethod
    def of(cls, features: Features, group: str, rows: int) -> "Arrangement":
        if group != DEFAULT_GROUP or ((indices := _indices(features)) < 0).any():
            return cls(features.longest, None, {-1})
        same_row = features.rows[1:] == features.rows[:-1]
        is_sorted = (np.diff(indices)[same_row] > 0).all()
        rising = indices if is_sorted else indices[np.lexsort((indices, features.rows))]
        gaps = np.stack([rising[:-1][same_row], rising[1:][same_row]], axis=1)
        counts = set(np.unique(np.bincount(features.rows, minlength=rows)).tolist())
        if len(counts) == 1:
            order = np.argsort(indices)
            moved = (np.diff(indices[order]) == 0) & (np.diff(_positions(features)[order]) != 0)
            counts |= {-1} if moved.any() else set()
        return cls(features.longest, None if (gaps[:, 0] == gaps[:, 1]).any() else _narrowest(gaps), counts)

    def add(self, other: "Arrangement") -> None:
        self.longest, self.counts = max(self.longest, other.longest), self.counts | other.counts
        if self.gaps is None or other.gaps is None:
            self.gaps = None
        else:
            self.gaps = _narrowest(np.concatenate([self.gaps, other.gaps]))

    def field_names(self, by_position_too: bool) -> list[str]:
        """The names of the rows' one-hot fields, or none if they do not have several."""
        if not 1 < self.longest <= _MAX_FIELDS:
            return []
        starts = [0]
        for low, high in () if self.gaps is None else self.gaps.tolist():
            if low >= starts[-1]:
                starts.append(high)
        if self.longest <= len(starts) <= 2 * self.longest:
            ends = [*(start - 1 for start in starts[1:]), ""]
            return [f"{DEFAULT_GROUP}#{start}-{end}" for start, end in zip(starts, ends, strict=True)]
        if by_position_too and self.counts == {self.longest}:
            return [f"{DEFAULT_GROUP}#{position + 1}" for position in range(self.longest)]
        return []


def split_into_fields(features: Features, names: Sequence[str]) -> Iterator[tuple[str, Features]]:
    """The features of each of these fields, and under the group's own name those that are in none."""
    indices, positions, left = _indices(features), _positions(features), np.ones(len(features.rows), bool)
    for found in filter(None, map(FIELD_NAME.fullmatch, names)):
        first, is_range, last = found.groups()
        if is_range:
            chosen = (indices >= int(first)) & (indices <= int(last or 10**18))
        else:
            chosen = positions == int(first) - 1
        left &= ~chosen
        yield found[0], features.take(np.flatnonzero(chosen))
    yield DEFAULT_GROUP, features.take(np.flatnonzero(left))


def count_short_rows(features: Features, names: Sequence[str]) -> int:
    """Where fields go by position, the rows that lack one, so that the others may be in the wrong column."""
    positions = [int(found[1]) for found in map(FIELD_NAME.fullmatch, names) if found and not found[2]]
    counts = np.bincount(features.rows)
    return int(np.count_nonzero((counts > 0) & (counts < max(positions, default=0))))


# How many features of a group may have values other than 1, for each to get a column of its own. Where the values
# within a row are always equal, the names and their sum lose nothing, so the limit is low.
_MAX_NUMBERS, _MAX_NUMBERS_IF_EVEN = 1_000, 16
_MAX_COUNTED = 5_000


@dataclass
class _Group:
    valued: Counter[str] = field(default_factory=Counter)
    """For the commonest features, how often each has a value other than 1."""
    plain: set[str] = field(default_factory=set)
    """Some of the features that had only the value 1 throughout a block."""
    arrangement: Arrangement = field(default_factory=Arrangement)
    plain_arrangement: Arrangement = field(default_factory=Arrangement)
    uneven: bool = False
    sums: set[float] = field(default_factory=set)
    """Some of the sums of a row's values, enough to tell whether they vary."""
    sums_checksum: int = 0

    @classmethod
    def of(cls, features: Features, name: str, rows: int) -> "_Group":
        valued = features.take(np.flatnonzero(features.values != 1)).counts()
        plain = features.take(np.flatnonzero(features.index_in(list(valued)) < 0)) if valued else features
        names = set(pc.unique(plain.names)[:_MAX_COUNTED].to_pylist())
        arrangement = Arrangement.of(features, name, rows)
        plain_arrangement = Arrangement.of(plain, name, rows) if valued else arrangement
        uneven = bool(valued and features.uneven_rows)
        sums = np.bincount(features.rows, features.values, rows)
        extremes = {float(extreme(sums[features.rows])) for extreme in (np.min, np.max)}
        return cls(valued, names, arrangement, plain_arrangement, uneven, extremes, zlib.crc32(sums.data))

    def add(self, other: "_Group") -> None:
        self.valued.update(other.valued)
        if len(self.valued) > 2 * _MAX_COUNTED:
            self.valued = Counter(dict(self.valued.most_common(_MAX_COUNTED)))
        if len(self.plain) < _MAX_COUNTED:
            self.plain |= other.plain
        self.arrangement.add(other.arrangement)
        self.plain_arrangement.add(other.plain_arrangement)
        self.uneven |= other.uneven
        self.sums |= other.sums if len(self.sums) < 2 else set()
        self.sums_checksum = hash((self.sums_checksum, other.sums_checksum))

    def columns(self, name: str, rows: int, asked: set[str], earlier_sums: set[int]) -> list[Column]:
        """`earlier_sums` holds the checksums of other groups' sums that the model gets, and gains this one's."""
        if len(self.valued) <= (_MAX_NUMBERS if self.uneven else _MAX_NUMBERS_IF_EVEN):
            numbers = asked | set(self.valued)
        else:
            numbers = asked | {feature for feature, count in self.valued.items() if self.uneven and 2 * count >= rows}
        columns = [make_column(f"{name}:{feature}", "dense") for feature in sorted(numbers, key=natural_order)]
        has_sum = bool(self.valued.keys() - numbers)
        others = self.arrangement if has_sum else self.plain_arrangement
        if not has_sum and not self.plain - numbers:
            return columns
        # Taking a feature out of its row would move those after it.
        if fields := others.field_names(by_position_too=not (numbers if has_sum else asked)):
            columns += [make_column(field_name, "categorical") for field_name in fields]
        else:
            length = min(others.longest, MAX_LIST_LENGTH)
            columns.append(
                make_column(name, "list", max_length=length) if length > 1 else make_column(name, "categorical")
            )
        if not has_sum:
            return columns
        if numbers:
            return [*columns, make_column(name + SUM_SUFFIX, "dense")]
        # In normalised rows the sums are constant, or the same in every field.
        is_redundant = len(self.sums) == 1 or self.sums_checksum in earlier_sums
        earlier_sums.add(self.sums_checksum)
        return [*columns, make_column(name + SUM_SUFFIX, "ignore" if is_redundant else "dense")]


@dataclass
class Survey:
    """What some rows hold. Its size does not grow with their count, nor with the count of features."""

    rows: int = 0
    leading: set[str] = field(default_factory=set)
    groups: dict[str, _Group] = field(default_factory=dict)

    @classmethod
    def of(cls, parsed: SparseRows) -> "Survey":
        leading = {name for name, array in parsed.leading.items() if array.null_count < len(array)}
        rows = len(parsed.leading["label"])
        groups = {name: _Group.of(features, name, rows) for name, features in parsed.features.by_group().items()}
        return cls(rows, leading, groups)

    def add(self, other: "Survey") -> None:
        self.rows += other.rows
        self.leading |= other.leading
        for name, group in other.groups.items():
            self.groups.setdefault(name, _Group()).add(group)

    def columns(self, asked: Collection[str]) -> list[Column]:
        """A feature that `asked` names, as in `ad:price`, gets a column of its own in any case."""
        columns = [make_column(name, role) for name, (role, _) in LEADING.items() if name in self.leading]
        earlier_sums: set[int] = set()
        for name in sorted(self.groups, key=natural_order):
            features = {column.removeprefix(f"{name}:") for column in asked if column.startswith(f"{name}:")}
            columns += self.groups[name].columns(name, self.rows, features, earlier_sums)
        return columns
