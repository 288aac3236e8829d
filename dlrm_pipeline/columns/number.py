"""The role `dense`: a cell is one number. Guessing it means telling numbers from ids, and finding their unit."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.cells.numbers import (
    DURATION,
    GROUP_MARKS,
    NUMBER,
    SPACES,
    Marks,
    duration_seconds,
    numbers_of,
    parse_amounts,
)
from dlrm_pipeline.cells.parsing import MAX_FLOAT32, NOT_A_NUMBER
from dlrm_pipeline.columns.category import Category
from dlrm_pipeline.columns.column import (
    BAD_CELL_REMEDY,
    Columns,
    Flag,
    Guess,
    Input,
    TextCells,
    role_class,
    with_markers,
)
from dlrm_pipeline.columns.guessing import Values, hinted_role, hints_at_version, is_named_as_id
from dlrm_pipeline.errors import typed

INTEGER = re.compile(r"-?\d+([.,]0+)?")
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,]\d{3})+([.,]\d+)?")
_ID_DIGITS = re.compile(r"0\d+|-?\d{12,}|\d+e\d{3,}")
# Two whole numbers with a point between them, as in the client id of Google Analytics. No amount is this exact.
_DOTTED_ID = re.compile(r"\d{7,}\.[1-9]\d{9,}")
_CURRENCY = (
    r"[A-Z]{0,2}[$¢-¥\u20a0-\u20bf]|USD|EUR|GBP|JPY|CNY|RMB|INR|BRL|CAD|AUD|CHF|SEK|NOK|DKK|PLN|RUB|KRW|MXN"
    r"|Rs\.?|Rp|kr\.?|zł|Kč|元|円"
)
_USUAL_UNIT = re.compile(
    rf"{_CURRENCY}|%|‰|°[CF]?|[mk]?g|lbs?|oz|[mck]?m|mi|mile|ft|[mnµ]?s|sec|second|min|minute|h|hr|hour|day|week|month"
    r"|year|yr|[kKMGT]i?B|[kKMG]bps|px|mph|km/h|[mk]?Wh?|m[lL]|mAh|m²|m2|sqft"
)
_AMOUNT = re.compile(
    rf"\(?[-+\u2212]?(?:(?P<before>{_CURRENCY})[{SPACES}]*)?[-+]?(?P<number>\d{{1,3}}(?:[{GROUP_MARKS}]\d{{3}})+(?:[.,]\d+)?"
    rf"|\d(?:[\d.,]*\d)?|\.\d+)(?:[{SPACES}]*(?P<after>{_USUAL_UNIT.pattern}|[^\W\d_]{{1,12}}))?\)?"
)
_FIRST_YEAR, _LAST_YEAR = 1800, 2200
_NARROW_RANGE = 32


@dataclass(frozen=True)
class Number(Input):
    unit: str = ""
    """The currency sign or unit that an amount may be written with."""

    role = "dense"
    forms: ClassVar[tuple[str, ...]] = ("raw", "clipped", "logged", "amount", "amount-comma", "duration")
    array, is_scalar, reads_markers = "dense", True, True

    @classmethod
    def guess(cls, values: Values) -> Guess | None:
        return guess_number(values, values.layout.has_header)

    @classmethod
    def from_flag(cls, flag: Flag, sample: Callable[[], Values]) -> Guess:
        """A cell that holds several numbers gets the role that recognises it."""
        values = sample()
        unmarked = values.without(found := values.usual_markers())
        wider = (role for role in map(role_class, registry.ROLES) if role is not cls and issubclass(role, Input))
        guess = next(filter(None, (role.guess(unmarked) for role in wider if role.array == "dense")), None)
        return with_markers(Guess(guess.column if guess else dense_column(unmarked), "--dense"), values, found)

    @property
    def is_scanned(self) -> bool:
        has_words = bool(self.missing) and bool(np.isinf(numbers_of(self.missing)).any())
        return not has_words and not self.form.startswith(("amount", "duration"))

    def adjust(self, values: np.ndarray) -> None:
        if self.missing:
            values[(values[:, None] == numbers_of(self.missing)).any(1)] = np.nan
        if self.form == "clipped":
            np.fmax(values, 0, out=values)

    def parse(self, cells: TextCells, schema: Columns) -> np.ndarray:
        from dlrm_pipeline.cells import arrow

        (values, by_row), (decimal, grouping) = cells.values(self.name, self.missing), cells.marks_of(self.name)
        problem = NOT_A_NUMBER
        if self.form == "duration":
            numbers, problem = duration_seconds(values), "is not a duration like 1:09:55"
        elif self.form.startswith("amount"):
            decimal = decimal if cells.is_decimal_given else "," if self.form == "amount-comma" else "."
            numbers = parse_amounts(values, self.unit, decimal)
            problem = f"is not an amount in {self.unit}" if self.unit else problem
        else:
            numbers = arrow.to_numbers(values, decimal, grouping)
        is_bad = np.abs(numbers) > MAX_FLOAT32
        cells.reject(self.name, is_bad[by_row], problem, BAD_CELL_REMEDY)
        numbers = np.where(is_bad, 0, numbers).astype(np.float32)
        numbers[np.isin(numbers, numbers_of(self.missing))] = np.nan
        return np.asarray(numbers[by_row, None])


def is_number(cell: str) -> bool:
    """Whether a cell is a number. A version or an IP address is not."""
    marks = cell.count(".") + cell.count(",")
    return bool(NUMBER.fullmatch(cell) if marks < 2 else _GROUPED.fullmatch(cell) and cell.count(".") < 3)


def guess_number(values: Values, named: bool) -> Guess | None:
    """A few cells of text do not make a numeric column categorical. They are reported as bad rows."""
    if not values.mostly(is_number, 0.95):
        return None
    name, numbers = values.name, [cell for cell in values.counts if is_number(cell)]
    dense, category = Number(name), Category(name)
    if any(map(_ID_DIGITS.fullmatch, numbers)) and values.mostly(INTEGER.fullmatch):
        return Guess(category, "digits with leading zeros, or too long for amounts")
    if values.mostly(_DOTTED_ID.fullmatch, 0.95):
        return Guess(category, "two long numbers with a point between them")
    if hints_at_version(name):
        return Guess(category, "named as a version")
    if named and is_named_as_id(name) and not all(map(INTEGER.fullmatch, numbers)):
        return Guess(category, "named as an id")
    if len(numbers) <= 30 and (
        merged := [cell for cell in numbers if re.fullmatch(r"\d+\.[1-9]", cell) and f"{cell}0" in numbers]
    ):
        remedy = f"If they are versions, pass {typed('--categorical', name)}."
        doubt = f"Column {name} is read as amounts, so {merged[0]} and {merged[0]}0 are one value. {remedy}"
        return Guess(dense, "numbers", doubt)
    hint = hinted_role(name) if named else None
    if hint == "dense" or max(map(len, numbers)) > 30 or not all(map(INTEGER.fullmatch, numbers)):
        return Guess(dense, "numbers")
    if hint == "categorical":
        return Guess(category, "whole numbers, named as a code")
    counts = Counter[int]()
    for cell in numbers:
        counts[int(re.split("[.,]", cell)[0])] += values.counts[cell]
    if hint == "doubtful":
        return Guess(dense, "numbers") if _looks_counted(counts) else Guess(category, "whole numbers, named as a code")
    if reason := _sign_of_ids(counts):
        return Guess(category, reason)
    doubt = (
        f"Column {name} is read as amounts, though its whole numbers repeat, and are sorted or spread evenly, as ids "
        f"are. If they are ids, pass {typed('--categorical', name)}; if not, pass {typed('--dense', name)}."
    )
    return Guess(dense, "numbers", doubt if _is_spread_evenly(counts) or _is_sorted(counts) else "")


def _sign_of_ids(counts: Counter[int]) -> str | None:
    sizes, total, low, high = sorted(map(abs, counts)), counts.total(), min(counts), max(counts)
    median, repeats = sizes[len(sizes) // 2], len(sizes) < total / 5
    if _looks_measured(counts) and (len(sizes) >= 10 or low < 100_000):
        return None
    if low >= 100_000 and repeats:
        return "a few large whole numbers that repeat"
    if low > _LAST_YEAR and high - low < _NARROW_RANGE and repeats:
        return "whole numbers in a narrow range that repeat"
    if len(sizes) >= 20 and low >= 10**7 and len(str(low)) == len(str(high)):
        return "long whole numbers of one length"
    # Small negative numbers are amounts, and large ones may be hashes.
    if (low >= -1 or median >= 10**6) and (len(sizes) >= 10 or median >= 1000) and _is_scattered(counts):
        return "whole numbers that repeat, unlike their neighbours"
    return None


def _looks_measured(counts: Counter[int]) -> bool:
    """Years, and numbers that are often 0, are rounded to fives, end in 9, or differ by orders of magnitude."""
    sizes, total = sorted(map(abs, counts)), counts.total()
    is_rounded = any(
        sum(counts[value] for value in own) > 0.7 * total and len(own) > 0.5 * len(counts)
        for own in ([value for value in counts if value % 5 == rest] for rest in (0, 4))
    )
    is_skewed = sizes[len(sizes) // 2] < sizes[len(sizes) * 9 // 10] / 8
    # Among large numbers, 0 may be the id of all that is unknown.
    is_often_zero = counts[0] > 0.3 * total and sizes[len(sizes) // 2] < 50_000
    return is_rounded or is_skewed or is_often_zero or _FIRST_YEAR <= sizes[0] <= sizes[-1] <= _LAST_YEAR


def _looks_counted(counts: Counter[int]) -> bool:
    """Counts begin low, and most lie in the lowest quarter of their range. Numbers that name things fill theirs."""
    low, high = min(counts), max(counts)
    in_lowest_quarter = sum(count for value, count in counts.items() if value - low <= (high - low) / 4)
    return len(counts) > 8 and low < max(high / 20, 2) and in_lowest_quarter > 0.55 * counts.total()


def _is_scattered(counts: Counter[int]) -> bool:
    """Two amounts are about as likely to differ by one step as to be equal. Two ids are far likelier to be equal."""
    step = math.gcd(*counts)
    step = step if 0 < step <= 60 or step.bit_count() == 1 else 1
    # The commonest value may be a default, and the smallest counts fall too steeply to be compared.
    usual = counts.most_common(1)[0][0]
    compared = [value for value in counts if value != usual and abs(value) > 2 * step]
    equal = sum(counts[value] * (counts[value] - 1) for value in compared)
    adjacent = sum(counts[value] * (counts[value - step] + counts[value + step]) / 2 for value in compared)
    return sum(counts[value] > 1 for value in compared) >= 3 and equal > 2.5 * adjacent + 20


def _is_sorted(counts: Counter[int]) -> bool:
    """Like the user ids of a log that is ordered by user. A Counter keeps the order in which its values first came."""
    return 10 <= len(counts) < counts.total() / 1.5 and list(counts) == sorted(counts) and max(counts) > 31


def _is_spread_evenly(counts: Counter[int]) -> bool:
    """Like ids that were numbered from 0 or 1. Most amounts crowd around some value."""
    high = max(counts)
    if not 0 <= min(counts) < high / 50 or high <= 101 or not 50 <= len(counts) < 0.99 * counts.total():
        return False
    quarters = np.bincount([4 * value // (high + 1) for value in counts], list(counts.values()))
    return bool(quarters.max() < 1.5 * quarters.min())


def has_unit(cell: str) -> bool:
    return bool((found := _AMOUNT.fullmatch(cell)) and (found["before"] or found["after"]))


def dense_column(values: Values) -> Number:
    """For --dense. A few cells with a unit among plain numbers are bad rows, unless the unit is a usual one."""
    if values.mostly(re.compile(DURATION).fullmatch, 0.5):
        return Number(values.name, "duration")
    any_unit = not values.mostly(is_number, 0.95)
    return amount_column(values, any_unit) or Number(values.name)


def amount_column(values: Values, any_unit: bool) -> Number | None:
    """The column for numbers that all have one unit."""
    decimal = values.layout.decimal
    if not values.mostly(_AMOUNT.fullmatch, 0.95):
        return None
    found = [match for cell in values.counts if (match := _AMOUNT.fullmatch(cell))]
    units = {unit for match in found for unit in (match["before"], match["after"]) if unit}
    units -= {f"{unit}s" for unit in units}
    unit = next(iter(units), "")
    numbers = [re.sub(f"[{GROUP_MARKS}]", "", match["number"]) for match in found]
    if len(units) > 1 or sum(not is_number(number) for number in numbers) > len(numbers) / 20:
        return None
    if not unit and all(is_number(match[0]) for match in found):
        return None
    # Digits in groups that are all of one length are phone numbers or the like.
    is_usual = (
        _USUAL_UNIT.fullmatch(unit) or _USUAL_UNIT.fullmatch(unit[:-1]) if unit else len({*map(len, numbers)}) > 1
    )
    if not any_unit and not is_usual:
        return None
    if decimal:
        has_comma = decimal == "comma"
    elif unit in ("$", "£", "¥", "USD", "GBP") and not any(re.search(r",\d\d?$", number) for number in numbers):
        has_comma = False
    else:
        has_comma = Marks.of({values.name: numbers}).choose("The input", unit in ("€", "EUR"))[0] == ","
    return Number(values.name, "amount-comma" if has_comma else "amount", unit=unit)


def amounts_among(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """The numbers, without their units, of the columns that hold amounts. A mark in an id tells nothing."""
    amounts = {}
    for name, cells in columns.items():
        values = Values(name, cells)
        is_amount = not hints_at_version(name) and hinted_role(name) != "categorical"
        if is_amount and values.mostly(_AMOUNT.fullmatch) and not values.mostly(_DOTTED_ID.fullmatch):
            amounts[name] = [found["number"] for found in map(_AMOUNT.fullmatch, values.counts) if found]
    return amounts
