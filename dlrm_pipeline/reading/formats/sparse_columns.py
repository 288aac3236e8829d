"""Choosing the columns of sparse text from a pass over all its rows. sparse.py says what their names mean."""

import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from dlrm_pipeline.reading.file_names import natural_order
from dlrm_pipeline.reading.formats.one_hot import Arrangement
from dlrm_pipeline.reading.formats.sparse import LEADING, SUM_SUFFIX, Features, SparseRows
from dlrm_pipeline.schema import MAX_LIST_LENGTH, Column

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
        columns = [Column(f"{name}:{feature}", "dense") for feature in sorted(numbers, key=natural_order)]
        has_sum = bool(self.valued.keys() - numbers)
        others = self.arrangement if has_sum else self.plain_arrangement
        if not has_sum and not self.plain - numbers:
            return columns
        # Taking a feature out of its row would move those after it.
        if fields := others.field_names(by_position_too=not (numbers if has_sum else asked)):
            columns += [Column(field_name, "categorical") for field_name in fields]
        else:
            length = min(others.longest, MAX_LIST_LENGTH)
            columns.append(Column(name, "list", max_length=length) if length > 1 else Column(name, "categorical"))
        if not has_sum:
            return columns
        if numbers:
            return [*columns, Column(name + SUM_SUFFIX, "dense")]
        # In normalised rows the sums are constant, or the same in every field.
        is_redundant = len(self.sums) == 1 or self.sums_checksum in earlier_sums
        earlier_sums.add(self.sums_checksum)
        return [*columns, Column(name + SUM_SUFFIX, "ignore" if is_redundant else "dense")]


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
        columns = [Column(name, role) for name, (role, _) in LEADING.items() if name in self.leading]
        earlier_sums: set[int] = set()
        for name in sorted(self.groups, key=natural_order):
            features = {column.removeprefix(f"{name}:") for column in asked if column.startswith(f"{name}:")}
            columns += self.groups[name].columns(name, self.rows, features, earlier_sums)
        return columns
