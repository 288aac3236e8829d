"""What libsvm, libffm and Vowpal Wabbit text share: rows of features with values, and the columns made of them.

A feature belongs to a group, such as a field or a namespace. A column's name says what it holds:

    ad:price    the value of one feature, and 0 in rows that lack it
    ad          the names of the group's other features (one_hot.py may split them into several columns)
    ad (sum)    the sum of their values

So a file that is scored needs only the names in the schema to be read as the training rows were.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.cells.arrow import TEXT
from dlrm_pipeline.reading.source import RowProblem

DEFAULT_GROUP, SUM_SUFFIX = "features", " (sum)"
# What a line may hold before its features: the role of each, and its value where it is left out.
LEADING = {
    "label": ("label", None),
    "weight": ("weight", "1"),
    "base": ("dense", "0"),
    "tag": ("ignore", None),
    "qid": ("ignore", None),
}


@dataclass(frozen=True)
class Features:
    """An entry for each feature of each row, in the order of the text."""

    rows: np.ndarray
    groups: Any
    """An Arrow dictionary array of names."""
    names: Any
    values: np.ndarray

    def take(self, chosen: np.ndarray) -> "Features":
        """`chosen` holds positions."""
        return Features(self.rows[chosen], self.groups.take(chosen), self.names.take(chosen), self.values[chosen])

    def by_group(self) -> dict[str, "Features"]:
        codes, names = np.asarray(self.groups.indices), self.groups.dictionary.to_pylist()
        if len(names) == 1:
            return {names[0]: self} if len(codes) else {}
        order = np.argsort(codes.astype(np.min_scalar_type(len(names))), kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(codes, minlength=len(names)))[:-1])
        return {name: self.take(part) for name, part in zip(names, parts, strict=False) if len(part)}

    def index_in(self, names: Sequence[str]) -> np.ndarray:
        """The position of each feature among these names, or -1."""
        if not names:
            return np.full(len(self.rows), -1)
        return np.asarray(pc.index_in(self.names, pa.array(names, TEXT)).fill_null(-1)).astype(np.int64)

    @cached_property
    def uneven_rows(self) -> int:
        """The count of rows whose values are not all equal."""
        differs = (self.rows[1:] == self.rows[:-1]) & (self.values[1:] != self.values[:-1])
        return len(np.unique(self.rows[1:][differs]))

    @property
    def longest(self) -> int:
        return int(np.bincount(self.rows, minlength=1).max())

    def counts(self) -> Counter[str]:
        found = pc.value_counts(self.names)
        return Counter(dict(zip(*(part.to_pylist() for part in found.flatten()), strict=True)))


@dataclass(frozen=True)
class SparseRows:
    leading: dict[str, Any]
    """Text arrays for some of LEADING, with null where a line has none."""
    features: Features
    problems: dict[int, RowProblem]


Parser = Callable[[list[str]], SparseRows]


@dataclass(frozen=True)
class SplitLines:
    """Texts that were each split into one part or more."""

    parts: Any
    starts: np.ndarray
    """Where each text's parts begin."""
    counts: np.ndarray

    @classmethod
    def of(cls, lists: Any) -> "SplitLines":
        offsets = np.asarray(lists.offsets)
        return cls(lists.flatten(), offsets[:-1] - offsets[0], np.diff(offsets))

    def part(self, index: int) -> Any:
        """Each text's part at this position, or null."""
        return self.parts.take(pa.array(self.starts + index, mask=self.counts <= index))

    @property
    def parents(self) -> np.ndarray:
        """For each part, the text that it came from."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


def flags(array: Any) -> np.ndarray:
    """An Arrow array of booleans in NumPy, with False for null."""
    return np.asarray(array.fill_null(False))


def bad_tokens(tokens: Any, rows: np.ndarray, bad: np.ndarray, expected: str) -> dict[int, RowProblem]:
    """The problem of each row that has a bad token, which names the first of them."""
    bad_rows, first = np.unique(rows[bad], return_index=True)
    texts = tokens.take(np.flatnonzero(bad)[first]).to_pylist()
    return {
        row: RowProblem(None, f"{text[:60]!r} is not {expected}", "Correct the line")
        for row, text in zip(bad_rows.tolist(), texts, strict=True)
    }
