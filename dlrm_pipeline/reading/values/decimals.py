"""Telling a decimal mark from one that groups thousands."""

import re
from collections import Counter

from dlrm_pipeline.errors import PipelineError

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_PLAIN = {mark: re.compile(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?") for mark in ".,"}


def detect_decimal(name: str, columns: dict[str, list[str]], dot_is_ambiguous: bool) -> tuple[str, bool]:
    """The decimal mark of these numeric columns, and whether the other mark groups thousands."""
    votes, grouped, doubtful = Counter[str](), set[str](), None
    for column, cells in columns.items():
        # 2.250 beside a bare 7 was not written as a float: that would be 2.25, or 7.000.
        has_integers = any(map(str.isdecimal, cells))
        for cell in (cell for cell in cells if "." in cell or "," in cell):
            marks = [mark for mark in ".," if _PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)]
            votes.update(marks if len(marks) == 1 else ())
            grouped.update(mark for mark in marks if _GROUPED[mark].fullmatch(cell))
            if len(marks) == 2 and ("," in cell or dot_is_ambiguous or (has_integers and cell.endswith("0"))):
                doubtful = doubtful or (column, cell)
    if doubtful and not votes:
        raise PipelineError(
            f"{name}, column {doubtful[0]}: the mark in {doubtful[1]!r} may be a decimal mark or may group "
            "thousands. Pass --decimal point or --decimal comma."
        )
    mark = votes.most_common(1)[0][0] if votes else "."
    return mark, mark in grouped
