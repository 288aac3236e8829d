"""The sampled values of one column, and a guess at its role."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any, NamedTuple

from dlrm_pipeline.reading.values.cells import MISSING_SPELLINGS
from dlrm_pipeline.schema import Column

_USUAL_MARKER = re.compile(
    r"\?+|-+|[\u2013\u2014.*]|#[A-Z/0]+[!?]|[-+]?(inf|infinity|\u221e)|-nan|nat|nil|n\.[ad]\.?|unknown|missing|undefined"
    r"|\((null|none|not set|blank)\)|0000-00-00( 00:00:00)?",
    re.IGNORECASE,
)
_FIRST_LOOK = 100


class Guess(NamedTuple):
    column: Column
    reason: str
    doubt: str = ""
    """A warning that names the column and the flag for the other reading."""

    def with_settings(self, **settings: Any) -> "Guess":
        return self._replace(column=dataclasses.replace(self.column, **settings))


class Values:
    """The cells of a column that are not missing, counted."""

    def __init__(
        self, name: str, cells: Iterable[str], markers: Collection[str] = (), more: Callable[[], Iterable[Any]] = tuple
    ) -> None:
        """`more` gives Arrow arrays of further cells."""
        self.name, self.counts, self.more = name, Counter(cells), more
        self.rows = self.counts.total()
        for cell in [cell for cell in self.counts if not cell or cell in markers or cell.lower() in MISSING_SPELLINGS]:
            del self.counts[cell]
        self.total = self.counts.total()

    def __bool__(self) -> bool:
        return bool(self.total)

    @property
    def example(self) -> str:
        return next(iter(self.counts), "")

    def share(self, test: Callable[[str], Any]) -> float:
        """Of the cells that pass a test."""
        return sum(count for cell, count in self.counts.items() if test(cell)) / max(self.total, 1)

    def mostly(self, test: Callable[[str], Any], share: float = 0.9) -> bool:
        """Whether that share of the cells pass. It gives up early on a column where none of the first do."""
        return any(map(test, islice(self.counts, _FIRST_LOOK))) and self.share(test) >= share

    def usual_markers(self) -> tuple[str, ...]:
        """The cells such as ? and #DIV/0!, if there are enough of them not to be slips."""
        found = sorted(cell for cell in self.counts if not cell[-1].isdigit() or cell.startswith("0000"))
        found = [cell for cell in found if _USUAL_MARKER.fullmatch(cell)]
        count = sum(self.counts[cell] for cell in found)
        return tuple(found) if max(2, 0.005 * self.total) <= count < self.total else ()

    def without(self, markers: Collection[str]) -> "Values":
        return Values(self.name, self.counts.elements(), markers, self.more) if markers else self
