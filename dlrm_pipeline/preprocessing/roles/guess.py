"""The role that a column's values suggest."""

import re

from dlrm_pipeline import registry
from dlrm_pipeline.columns import lists
from dlrm_pipeline.columns.category import Category
from dlrm_pipeline.columns.column import Guess, make_column, missing_flag, role_class, with_markers
from dlrm_pipeline.columns.guessing import Values, hinted_role
from dlrm_pipeline.columns.number import amount_column, guess_number, has_unit, is_number
from dlrm_pipeline.errors import listing, typed

_AMOUNT_OR_DATE = re.compile(
    r"[$€£¥]?\s?[-+]?\d[\d.,\s']*(\s?[%$€£¥]|\s[A-Za-z]{1,3})?"
    r"|(\d\d?\.?[-\s][^\W\d]{3,}\.?|[A-Z][a-z]+\.? \d\d?,)[-\s]\d{2,4}\b.*|\d{1,4}[-/]\d\d?[-/]\d{2,4}[T ]\d\d?:\d\d.*"
)


def guess_role(values: Values) -> Guess:
    name = values.name
    if not values:
        role = "dense" if hinted_role(name) == "dense" else "categorical"
        return Guess(make_column(name, role), "empty so far; its name")
    markers = values.usual_markers()
    unmarked = values.without(markers)
    guess = next(filter(None, (role_class(role).guess(unmarked) for role in registry.ROLES)), None)
    may_be_amounts = not guess or (guess.column.role == "dense" and not unmarked.mostly(is_number, 1))
    if may_be_amounts and (amount := amount_column(unmarked, any_unit=False)):
        guess = Guess(amount, "amounts")
    if guess:
        return with_markers(guess, values, markers)
    return lists.guess_text(values) or Guess(Category(name), "text", _doubt_about_text(values))


def _doubt_about_text(values: Values) -> str:
    name, words = values.name, [cell for cell in values.counts if not is_number(cell)]
    if 0 < len(words) <= 3 and len(values.counts) >= 20:
        rest = guess_number(values.without(words), values.layout.has_header)
        if rest and rest.column.role == "dense":
            return (
                f"Column {name} is read as categories, though it holds numbers except for {listing(map(repr, words))}. "
                f"If that means no value, pass {missing_flag(name, words)}; if not, pass "
                f"{typed('--categorical', name)}."
            )
    has_units = len(words) >= 20 and values.mostly(has_unit, 0.6)
    words = [cell for cell in words if has_unit(cell) or (_AMOUNT_OR_DATE.fullmatch(cell) and cell.count(".") < 2)]
    if has_units or (words and values.mostly(_AMOUNT_OR_DATE.fullmatch)):
        return (
            f"Column {name} is read as categories, though values such as {words[0]!r} may be amounts or dates. If they "
            f"are amounts in one unit, pass {typed('--dense', name)}, and name any words among them with "
            "--missing. Save dates as in 2024-03-31 09:30. If they are categories, pass "
            f"{typed('--categorical', name)}."
        )
    return ""
