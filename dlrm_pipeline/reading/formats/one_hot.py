"""Finding the fields of one-hot rows that do not name them, as in libsvm text. A column for each field trains a far
better model than one list of all the features does.

    features#0-956    the one feature of a row whose index is in this range
    features#2        a row's second feature, where the indices of the fields are interleaved
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from dlrm_pipeline.reading.formats.sparse import DEFAULT_GROUP, Features, flags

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
        """Empty unless the rows are those of several one-hot fields."""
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
