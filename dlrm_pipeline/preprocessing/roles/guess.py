"""The role that a column's values suggest."""

import dataclasses
import re
from collections.abc import Iterable

from dlrm_pipeline.errors import listing, typed
from dlrm_pipeline.preprocessing.roles import lists, names, numbers, times, vectors
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.schema import Column

_AMOUNT_OR_DATE = re.compile(
    r"[$€£¥]?\s?[-+]?\d[\d.,\s']*(\s?[%$€£¥]|\s[A-Za-z]{1,3})?"
    r"|(\d\d?\.?[-\s][^\W\d]{3,}\.?|[A-Z][a-z]+\.? \d\d?,)[-\s]\d{2,4}\b.*|\d{1,4}[-/]\d\d?[-/]\d{2,4}[T ]\d\d?:\d\d.*"
)


def guess_role(values: Values, source: Source) -> Guess:
    name, decimal = values.name, source.options.decimal
    if not values:
        role = "dense" if names.hinted_role(name) == "dense" else "categorical"
        return Guess(Column(name, role), "empty so far; its name")
    markers = values.usual_markers()
    unmarked = values.without(markers)
    guess = (
        times.guess_time(unmarked)
        or vectors.guess_vector(unmarked)
        or lists.guess_list(unmarked, bool(decimal) or source.delimiter == ";")
        or numbers.guess_number(unmarked, source.named)
    )
    may_be_amounts = not guess or (guess.column.role == "dense" and not unmarked.mostly(numbers.is_number, 1))
    if may_be_amounts and (amount := numbers.amount_column(unmarked, decimal, any_unit=False)):
        guess = Guess(amount, "amounts")
    if guess:
        return with_markers(guess, values, markers)
    return lists.guess_text(values) or Guess(Column(name, "categorical"), "text", _doubt_about_text(values, source))


def with_markers(guess: Guess, values: Values, markers: tuple[str, ...]) -> Guess:
    """In a category or a list, a marker is one more value."""
    if not markers or guess.column.role not in ("dense", "time", "vector"):
        return guess
    share = values.share(markers.__contains__)
    doubt = (
        f"Column {values.name} holds {listing(map(repr, markers))} in {share:.1%} of its sampled values, which is read "
        f"as missing. Confirm that with {_missing_flag(values.name, markers)}, or pass "
        f"{typed('--categorical', values.name)}."
    )
    return Guess(dataclasses.replace(guess.column, missing=markers), guess.reason, f"{guess.doubt} {doubt}".strip())


def _missing_flag(name: str, markers: Iterable[str]) -> str:
    """A marker such as -- would be taken for a flag, unless the column's name comes before it."""
    return typed("--missing", *(f"{name}={marker}" if marker.startswith("-") else marker for marker in markers))


def _doubt_about_text(values: Values, source: Source) -> str:
    name, words = values.name, [cell for cell in values.counts if not numbers.is_number(cell)]
    if 0 < len(words) <= 3 and len(values.counts) >= 20:
        rest = numbers.guess_number(values.without(words), source.named)
        if rest and rest.column.role == "dense":
            return (
                f"Column {name} is read as categories, though it holds numbers except for {listing(map(repr, words))}. "
                f"If that means no value, pass {_missing_flag(name, words)}; if not, pass "
                f"{typed('--categorical', name)}."
            )
    has_units = len(words) >= 20 and values.mostly(numbers.has_unit, 0.6)
    words = [
        cell for cell in words if numbers.has_unit(cell) or (_AMOUNT_OR_DATE.fullmatch(cell) and cell.count(".") < 2)
    ]
    if has_units or (words and values.mostly(_AMOUNT_OR_DATE.fullmatch)):
        return (
            f"Column {name} is read as categories, though values such as {words[0]!r} may be amounts or dates. If they "
            f"are amounts in one unit, pass {typed('--dense', name)}, and name any words among them with "
            "--missing. Save dates as in 2024-03-31 09:30. If they are categories, pass "
            f"{typed('--categorical', name)}."
        )
    return ""
