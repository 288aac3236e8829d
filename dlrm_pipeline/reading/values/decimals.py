"""Telling a decimal mark from one that groups thousands."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from dlrm_pipeline.errors import PipelineError

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_PLAIN = {mark: re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?") for mark in ".,"}


class Marks(NamedTuple):
    """What the numbers of one file show."""

    decimal: str | None
    """None if no cell settles it."""
    grouped: set[str]
    """The decimal marks under which some cell has a mark that groups thousands."""
    either: tuple[str, str] | None
    """A column and a cell, such as 1.234, that is a number under both marks."""
    doubtful: tuple[str, str] | None
    """Such a cell that is unlikely to have a decimal point."""

    @classmethod
    def of(cls, columns: dict[str, list[str]]) -> "Marks":
        votes, grouped, either, doubtful = Counter[str](), set[str](), None, None
        for column, cells in columns.items():
            # 2.250 beside a bare 7 was not written as a float: that would be 2.25, or 7.000.
            has_integers = any(map(str.isdecimal, cells))
            for cell in (cell for cell in cells if "." in cell or "," in cell):
                marks = [mark for mark in ".," if _PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)]
                votes.update(marks if len(marks) == 1 else ())
                grouped.update(mark for mark in marks if _GROUPED[mark].fullmatch(cell))
                if len(marks) == 2:
                    either = either or (column, cell)
                    if "," in cell or (has_integers and cell.endswith("0")):
                        doubtful = doubtful or (column, cell)
        return cls(votes.most_common(1)[0][0] if votes else None, grouped, either, doubtful)

    def choose(self, name: str, dot_is_ambiguous: bool, in_job: Collection[str] = ()) -> tuple[str, bool]:
        """The decimal mark, and whether the other mark groups thousands.

        A file that does not show its own follows the marks that the files read with it show, if those agree.
        """
        mark = self.decimal or (next(iter(in_job)) if len(in_job) == 1 else None)
        doubtful = self.doubtful or (self.either if dot_is_ambiguous or in_job else None)
        if doubtful and not mark:
            raise PipelineError(
                f"{name}, column {doubtful[0]}: the mark in {doubtful[1]!r} may be a decimal mark or may group "
                "thousands. Pass --decimal point or --decimal comma."
            )
        return mark or ".", (mark or ".") in self.grouped


def detect_decimal(name: str, columns: dict[str, list[str]], dot_is_ambiguous: bool) -> tuple[str, bool]:
    """`Marks.choose`, for some numeric columns alone."""
    return Marks.of(columns).choose(name, dot_is_ambiguous)
