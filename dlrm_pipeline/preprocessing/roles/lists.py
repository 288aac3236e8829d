"""Telling lists and words from single values."""

import dataclasses
import re
from collections import Counter
from itertools import islice

import numpy as np

from dlrm_pipeline.errors import typed
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.preprocessing.roles.vectors import ONE_NUMBER, holds_fractions
from dlrm_pipeline.reading.values import lists
from dlrm_pipeline.schema import MAX_LIST_LENGTH, Column

_MARKS = ("|", ",", ";", "^")
_PADDINGS = ("0", "-1", "<pad>", "[PAD]")
_ID = re.compile(r"[A-Za-z_]{0,12}[-_]?\d+|[0-9a-fA-F-]{6,}|(?=.*\d)[A-Z0-9]{6,}")
_WORD = re.compile(r"[^\W\d_]{2,}")
_OTHER_BRACKETS = {"{}": re.compile(r"""\{(?!\s*["'][^"']*["']\s*:).*\}"""), "()": re.compile(r"\(.*\)")}
_MIN_CELLS = 20


def _is_enclosed(cell: str, brackets: str) -> bool:
    return cell[0] == brackets[0] and cell[-1] == brackets[1]


def _brackets(values: Values) -> str:
    """Braces and parentheses count only if nearly all cells have them, and they hold no JSON object."""
    return next((brackets for brackets, pattern in _OTHER_BRACKETS.items() if values.mostly(pattern.fullmatch)), "[]")


def _separator(values: Values, brackets: str) -> str:
    """What separates the items of a column that is known to hold lists. `auto` stands for any of the usual marks."""
    bare = [cell for cell in values.counts.elements() if not (_is_enclosed(cell, "[]") or _is_enclosed(cell, brackets))]
    counts = {mark: sum(mark in cell for cell in bare) for mark in _MARKS}
    best, spaced = max(counts, key=counts.__getitem__), sum(bool(re.search(r"\w \w", cell)) for cell in bare)
    # In a title, a comma is punctuation.
    if counts[best] and not (best in ",;" and counts[best] < spaced / 2):
        return best
    return " " if any(" " in cell for cell in bare) else "auto"


def _padding(values: Values, separator: str) -> tuple[str, ...]:
    """The item that fills lists up to one length, at their end or their start."""
    marks = r"[\s,'\"]+" if separator == "auto" else rf"[\s,'\"{re.escape(separator)}]+"
    rows = [re.split(marks, cell.strip("[]{}() '\"")) for cell in islice(values.counts, 1000)]
    if len({len(row) for row in rows}) > 1:
        return ()
    for padding in _PADDINGS:
        patterns = ["".join("p" if item == padding.strip("[]") else "x" for item in row) for row in rows]
        is_at_an_end = any(all(re.fullmatch(shape, one) for one in patterns) for shape in ("x*p*", "p*x*"))
        if is_at_an_end and sum("pp" in pattern for pattern in patterns) > max(2, len(rows) / 10):
            return (padding,)
    return ()


def list_column(values: Values, separator: str = "", max_length: int | None = None, last: bool = False) -> Column:
    """What is not given is taken from the values."""
    brackets = _brackets(values)
    separator = separator or _separator(values, brackets)
    column = Column(values.name, "list", separator, missing=_padding(values, separator), last=last, brackets=brackets)
    return dataclasses.replace(column, max_length=_usual_length(values, column) if max_length is None else max_length)


def _usual_length(values: Values, column: Column) -> int:
    """Every row takes this many slots, so a few very long lists do not count."""
    lengths = np.repeat(lists.lengths(list(values.counts), column), list(values.counts.values()))
    lengths = lengths[lengths > 0]
    if not len(lengths):
        return 1
    limit = max(16, 4 * np.quantile(lengths, 0.9, method="lower"))
    lengths = np.concatenate([lengths, *(lists.lengths(cells, column) for cells in values.more())])
    return int(min(lengths[lengths <= limit].max(), MAX_LIST_LENGTH))


class _Split:
    """The cells of a column, split at one mark."""

    def __init__(self, values: Values, mark: str) -> None:
        self.rows = [
            [item.strip() for item in cell.split(mark) if item.strip()] for cell in islice(values.counts, 2000)
        ]
        self.firsts = Counter(row[0] for row in self.rows if row)
        self.others = Counter(item for row in self.rows for item in row[1:])
        self.items = self.firsts + self.others
        self.varies_in_length = len({len(row) for row in self.rows}) > 1
        self.are_ids = (
            sum(count for item, count in self.items.items() if _ID.fullmatch(item)) > 0.95 * self.items.total()
        )

    @property
    def mixing(self) -> float:
        """The share of later items that also come first. In `Paris, France` and in 4,99 the two parts do not mix."""
        return sum(count for item, count in self.others.items() if item in self.firsts) / max(self.others.total(), 1)

    def is_list(self, mark: str) -> bool:
        if self.are_ids:
            return self.varies_in_length or self.mixing >= 0.5 or len(self.rows[0]) > 3
        # Lists of words have far more distinct cells than items, and names of several words do not.
        has_few_items = len(self.rows) > 2 * len(self.items)
        is_varied = has_few_items or (self.varies_in_length and mark != " ")
        return is_varied and self.mixing >= 0.5 and self.others.total() >= 3

    def may_be_ids(self) -> bool:
        """For cells that are also numbers. Fractions and groups of thousands often begin with 0, and ids never do."""
        has_zeros = any(item[0] == "0" and len(item) > 1 for item in self.others)
        return self.others.total() >= _MIN_CELLS and not has_zeros and all(map(str.isdecimal, self.items))

    def mixes_both_ways(self) -> bool:
        back = sum(count for item, count in self.firsts.items() if item in self.others) / max(self.firsts.total(), 1)
        return min(self.mixing, back) >= 0.8


def guess_list(values: Values, commas_are_decimal: bool) -> Guess | None:
    """`commas_are_decimal` is set where the user or the delimiter says that a number with a comma is one number."""
    brackets = _brackets(values)
    is_list = values.share(lambda cell: "|" in cell or _is_enclosed(cell, "[]")) > 0.2
    if is_list or brackets == "{}" or (brackets == "()" and values.share(lambda cell: "," in cell) > 0.2):
        return _list_guess(values, "")
    written = "\n".join(values.counts)
    for mark in (*_MARKS, " "):
        if mark not in written or values.share(re.compile(re.escape(mark)).search) < 0.01:
            continue
        split = _Split(values, mark)
        if not values.mostly(ONE_NUMBER.fullmatch, 0.98):
            if split.is_list(mark):
                return _list_guess(values, mark)
        elif split.may_be_ids() and not commas_are_decimal:
            digits = {len(item) for item in split.items}
            if (len(digits) == 1 and min(digits) >= 3) or (split.mixes_both_ways() and max(digits) > 1):
                return _list_guess(values, mark)
            if split.mixes_both_ways():
                doubt = (
                    f"Column {values.name} is read as numbers with a decimal comma, though its cells may be pairs of "
                    f"ids. If they are, pass {typed('--list', values.name + ':2')}; if not, pass --decimal comma."
                )
                return Guess(Column(values.name, "dense"), "numbers", doubt)
    return None


def _list_guess(values: Values, separator: str) -> Guess:
    column, name = list_column(values, separator), values.name
    doubt = (
        f"Column {name} holds lists of fractions that differ in length, so each number is read as a category. Pad "
        f"them to one length and pass {typed('--vector', name)}, or pass {typed('--ignore', name)}."
    )
    return Guess(column, "lists", doubt if holds_fractions(values) else "")


def guess_text(values: Values) -> Guess | None:
    """Cells of several words that seldom repeat. As categories they would teach nothing."""
    if len(values.counts) < max(_MIN_CELLS, values.total / 2):
        return None
    if not values.mostly(lambda cell: cell.count(" ") >= 2 and len(_WORD.findall(cell)) >= 3, 0.6):
        return None
    column = Column(values.name, "text")
    length = min(_usual_length(values, column), 64)
    return Guess(dataclasses.replace(column, max_length=length), "words, in cells that seldom repeat")
