"""The cells of the labels, targets and weight, as the arrays `labels`, `outcomes` and `weights`."""

import operator
import re
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.cells.numbers import as_number, composed_key, key_of, keys_of, parse_amounts, present
from dlrm_pipeline.cells.parsing import MISSING_SPELLINGS
from dlrm_pipeline.columns.outcomes import Label
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError, listing, typed
from dlrm_pipeline.reading.binding import Binding, is_read_as_key
from dlrm_pipeline.reading.conversion import Conversion, mark_bad_rows
from dlrm_pipeline.reading.source import Cells, RowProblem, Source

THRESHOLD = re.compile(r"\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*")
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_SPELLINGS = (("1", ("1", "+1", "true", "yes", "Yes", "YES")), ("0", ("0", "false", "no", "No", "NO")), ("-1", ("-1",)))
_SAMPLE_ROWS = 200
_NO_VALUE = tuple(way for word in sorted(MISSING_SPELLINGS) for way in (word, word.upper(), word.title(), "NaN"))


def positive_values(label: Label) -> list[str]:
    assert label.positive is not None
    values = label.positive.split(",") if label.form == "values" else [label.positive]
    return [value.strip() for value in values if value.strip()]


def passes_threshold(label: Label, numbers: np.ndarray) -> np.ndarray:
    if not (found := THRESHOLD.fullmatch(label.positive or "")):
        raise PipelineError(f"The label's threshold is {label.positive!r}. Write it as in '>=4'.")
    return np.asarray(_COMPARISONS[found[1]](numbers, float(found[2])))


def bare_spelling(value: str) -> str:
    return value.strip(" .!'\"").casefold()


def _is_in(keys: np.ndarray, known: list[int]) -> np.ndarray:
    return np.asarray((keys == np.array(known, np.uint64)[:, None]).any(axis=0))


class LabelRule(ABC):
    """How one source's label cells are read."""

    description = ""
    """Completes the sentence "The value ..." for a cell that does not fit."""
    empty_is_usual = False
    """Whether an empty cell is this source's only way to say no, and so is not worth a warning."""

    def __init__(self, label: Label, source: Source, field: int, is_first: bool) -> None:
        """Only a label after the first may be unknown."""
        self.label, self.source, self.field, self.is_first = label, source, field, is_first
        self.empty_keys = [0, *keys_of(label.missing).tolist()]

    @staticmethod
    def of(label: Label, source: Source, field: int, is_first: bool) -> "LabelRule":
        if is_read_as_key(label):
            return (_YesOrNo if label.positive is None else _NamedValues)(label, source, field, is_first)
        return (_Threshold if label.form == "threshold" else _Clicks)(label, source, field, is_first)

    @abstractmethod
    def apply(self, cells: Any, weights: Any, notes: Counter[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The labels, whether each cell is empty, and whether it does not fit."""

    @property
    def remedy(self) -> str:
        return "Correct it"

    @property
    def may_skip(self) -> bool:
        """Whether unfit cells may be skipped. They may not if they are plainly outcomes, as that would drop a class."""
        return True

    def _positive_flag(self, *values: str) -> str:
        name = "" if self.is_first else self.label.name + ("" if THRESHOLD.fullmatch(values[0]) else "=")
        return typed("--positive", name + values[0], *values[1:])

    def _numbers(self, cells: Any) -> np.ndarray:
        return parse_amounts(cells, "", self.source.marks_of(self.field)[0])


class _YesOrNo(LabelRule):
    """A source has one negative label: -1 among zeros, or a third value, is a bad row."""

    description = "is not a label like the others: 0/1, -1/1, true/false or yes/no"

    def __init__(self, label: Label, source: Source, field: int, is_first: bool) -> None:
        super().__init__(label, source, field, is_first)
        sample = source.sample(_SAMPLE_ROWS)[field]
        seen = Counter(key_of(cell, source.decimal) for cell in sample if cell)
        clicks, zeros, minus_ones = ({*texts, *_exponent_spellings(sample, value)} for value, texts in _SPELLINGS)
        zero_count, minus_count = (sum(seen[key_of(text)] for text in texts) for texts in (zeros, minus_ones))
        others = zeros if zero_count >= minus_count else minus_ones
        if not zero_count and not minus_count:  # The sample holds clicks alone, so either may follow.
            others = zeros | minus_ones
        self.positives, self.negatives = (list(map(key_of, sorted(texts))) for texts in (clicks, others))
        self.empty_keys = [] if is_first else [*self.empty_keys, *keys_of(_NO_VALUE).tolist()]

    def apply(self, cells: Any, weights: Any, notes: Counter[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        clicked, empty = _is_in(cells, self.positives), _is_in(cells, self.empty_keys)
        return clicked.view(np.uint8), empty, ~(clicked | empty | _is_in(cells, self.negatives))

    @cached_property
    def _diagnosis(self) -> tuple[str, bool]:
        """The remedy, and whether the cells that do not fit may be skipped. Worked out only for a bad row."""
        seen = Counter(self.source.sample()[self.field])
        keys = {cell: key_of(cell, self.source.decimal) for cell in seen}
        fitting = self.positives + self.negatives + self.empty_keys
        unfit = Counter({cell: seen[cell] for cell in seen if keys[cell] not in fitting})
        if not self.is_first:
            flag = self._positive_flag("VALUE")
            return f"Correct it, name what means yes with {flag}, or pass {typed('--target', self.label.name)}", True
        if unfit.total() < 3:
            return "Correct it, or name the values that mean a click with --positive", True
        if not present(list(unfit)):
            click = next((cell for cell in seen if keys[cell] in self.positives), "1")
            has_negatives = any(key in self.negatives for key in keys.values())
            return f"If a row with no label was not clicked, pass {typed('--positive', click)}", has_negatives
        numbers = [as_number(cell) for cell in present(list(unfit))]
        is_rare = unfit.total() < 0.1 * seen.total()
        if len(seen) == 2 and all(map(str.isdecimal, seen)):
            return (
                f"The column has two values: name the click, as in {typed('--positive', max(seen, key=float))}",
                False,
            )
        if "" in seen and seen[""] > 0.2 * seen.total() and all(number > 0 for number in numbers):
            return "If any number means a click, and an empty label none, pass --positive '>0'", False
        if all(0 < number < 1 for number in numbers):
            remedy = "For click rates, name the column of their impressions with --weight, or pass --positive '>0'"
            return remedy, is_rare
        if all(number > 0 for number in numbers):
            return (
                "For counts of clicks, pass --impressions COL, or --positive '>0' if a row is one impression. For "
                "ratings, pass a threshold such as --positive '>=4'"
            ), is_rare and 2 not in numbers
        values = listing((repr(cell[:30]) for cell, _ in seen.most_common()), 8)
        return f"The column holds {values}. Name those that mean a click with --positive", True

    @property
    def remedy(self) -> str:
        return self._diagnosis[0]

    @property
    def may_skip(self) -> bool:
        return self._diagnosis[1]


def _exponent_spellings(sample: list[str], value: str) -> set[str]:
    """`value` in any style such as NumPy's 1.000e+00 that the sample uses."""
    return {value + found[1] for cell in sample if (found := re.fullmatch(r"-?[01]((\.0+)?[eE]\+0+)", cell))}


class _NamedValues(LabelRule):
    """The values of --positive are clicks, and all others are not."""

    def __init__(self, label: Label, source: Source, field: int, is_first: bool) -> None:
        super().__init__(label, source, field, is_first)
        self.positives = keys_of(tuple(positive_values(label))).tolist()
        others = {composed_key(cell): cell for cell in source.sample(_SAMPLE_ROWS)[field] if cell}
        others = {key: cell for key, cell in others.items() if key not in self.positives}
        self.negatives = [
            *keys_of(tuple(others.values())).tolist(),
            *(key_of(one, source.decimal) for one in others.values()),
        ]
        self.empty_is_usual, self.has_two_values = not others, len(others) == 1
        clicks = positive_values(label)
        spellings = {
            *others.values(),
            *(way for one in clicks for way in (f"{one}.", one.lower(), one.title(), one.upper())),
        }
        near = [one for one in sorted(spellings) if bare_spelling(one) in map(bare_spelling, clicks)]
        self.near_spellings = {composed_key(one): one for one in near if composed_key(one) not in self.positives}

    def apply(self, cells: Any, weights: Any, notes: Counter[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        clicked, empty = _is_in(cells, self.positives), _is_in(cells, self.empty_keys)
        for key, spelling in self.near_spellings.items():
            remedy = self._positive_flag(*positive_values(self.label), spelling)
            near = f"rows have the label {spelling!r}, and count as not clicked. If it means a click, pass {remedy}"
            notes[near] += int(np.count_nonzero(cells == np.uint64(key)))
        if not self.is_first:
            remedy = typed("--missing", f"{self.label.name}=NA")
            unknown = f"rows have NA or the like in {self.label.name}, and count as no. If unknown, pass {remedy}"
            notes[unknown] += int(np.count_nonzero(_is_in(cells, keys_of(_NO_VALUE).tolist()) & ~(clicked | empty)))
        if self.has_two_values:
            third = f"rows have a third label value, and count as not clicked: only {self.label.positive} is a click"
            notes[third] += int(np.count_nonzero(~(clicked | empty | _is_in(cells, self.negatives))))
        return clicked.view(np.uint8), empty, np.zeros(len(cells), bool)


class _Threshold(LabelRule):
    description = "is not a number to compare with the threshold of --positive"

    def apply(self, cells: Any, weights: Any, notes: Counter[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers = self._numbers(cells)
        return passes_threshold(self.label, numbers).view(np.uint8), np.isnan(numbers), np.isinf(numbers)


class _Clicks(LabelRule):
    """A count of clicks, or a rate. The weight is the count of impressions, and the result the count of clicks."""

    def __init__(self, label: Label, source: Source, field: int, is_first: bool) -> None:
        super().__init__(label, source, field, is_first)
        self.description = {
            "count": "is not a count of clicks from 0 up to the row's impressions",
            "rate": "is not a click rate from 0 to 1, or from 0% to 100%",
        }[label.form]

    def apply(self, cells: Any, weights: Any, notes: Counter[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers, is_rate = self._numbers(cells), self.label.form == "rate"
        unfit = numbers > 1 if is_rate else np.zeros(len(numbers), bool)  # A bare 3.5 may stand for 3.5%.
        if is_rate and (unread := np.isinf(numbers)).any():
            numbers = np.where(unread, parse_amounts(cells, "%", self.source.marks_of(self.field)[0]) / 100, numbers)
            unfit &= ~unread
        unfit |= (numbers < 0) | np.isinf(numbers)
        clicks = (np.where(unfit, 0, np.nan_to_num(numbers)).clip(max=1e18) * (weights if is_rate else 1)).astype("f4")
        # Ad platforms count a second click on one impression. Most rows with more clicks are those of swapped columns.
        is_capped = clicks > weights
        if np.count_nonzero(is_capped) > max(len(clicks) / 2, 3):
            return clicks, np.isnan(numbers), unfit | is_capped
        notes["rows have more clicks than impressions, and count one click for each"] += int(is_capped.sum())
        return np.fmin(clicks, weights), np.isnan(numbers), unfit


_EMPTY_LABELS = "rows have an empty label, and count as not clicked"


class OutcomeReader:
    """Reads the outcomes of one source. Cells that do not fit become the problems of their block."""

    def __init__(self, schema: Schema, source: Source, binding: Binding) -> None:
        self.schema, self.binding = schema, binding
        present = [column for column in schema.outcome_columns if column.name in binding.fields]
        self.rules = {
            column.name: LabelRule.of(column, source, binding.fields[column.name], column == schema.label)
            for column in present
            if column.role == "label"
        }
        self.first_rule = self.rules.get(schema.label.name)
        keyed = [column.name for column in present if is_read_as_key(column)]
        self._key_rows = {name: index - len(keyed) for index, name in enumerate(keyed)}

    def read(self, cells: Cells, conversion: Conversion) -> Arrays:
        first, *further = self.schema.outcome_columns
        weights = self._weights(cells) if self.schema.weight else None
        arrays = {"labels": self._first_outcome(conversion, weights)}
        if further:
            values = {first.name: arrays["labels"]}
            for column in further:
                if column.name not in self.binding.fields:
                    values[column.name] = np.full(len(cells.numbers), np.nan, np.float32)
                    cells.notes[f"rows lack the column {column.name}, which is not measured"] += len(cells.numbers)
                    continue
                values[column.name] = self._further(column, conversion)
                if column.given:
                    _apply_condition(column, values[column.name], values[column.given], cells)
            arrays["outcomes"] = np.column_stack([values[column.name] for column in further])
        return arrays | ({} if weights is None else {"weights": weights})

    def _weights(self, cells: Cells) -> np.ndarray:
        weights = cells.numbers[:, -1].copy()
        what = "count of impressions" if self.schema.counts_clicks else "weight"
        problem = RowProblem(self.binding.request.numbers[-1], f"is not a {what} of 0 or more", "Correct it")
        mark_bad_rows(cells, ~(weights >= 0), problem)
        return weights

    def _label(self, name: str, conversion: Conversion, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """A label's values, and whether each cell is empty."""
        cells, rule = conversion.cells, self.rules[name]
        written = cells.keys[self._key_rows[name]] if name in self._key_rows else conversion.text(rule.label)
        labels, empty, unfit = rule.apply(written, weights, cells.notes)
        if unfit.any():
            mark_bad_rows(cells, unfit, RowProblem(rule.field, rule.description, rule.remedy))
        return labels, empty

    def _first_outcome(self, conversion: Conversion, weights: np.ndarray | None) -> np.ndarray:
        if self.schema.label.is_computed:
            _mark_blank_lines(conversion.cells, every_row := np.ones(len(conversion.cells.numbers), bool))
            return every_row.view(np.uint8)
        return self._first_label(conversion, weights) if self.first_rule else self._amounts(conversion)

    def _first_label(self, conversion: Conversion, weights: np.ndarray | None) -> np.ndarray:
        cells, name = conversion.cells, self.schema.label.name
        labels, empty = self._label(name, conversion, weights)
        if empty.any():
            _mark_blank_lines(cells, empty)
            empty[list(cells.problems)] = False
            cells.notes[_EMPTY_LABELS] += 0 if self.rules[name].empty_is_usual else int(np.count_nonzero(empty))
        return labels

    def _amounts(self, conversion: Conversion) -> np.ndarray:
        """The values of a target that is the first outcome, which every row must have."""
        target = self.schema.label
        amounts = np.ascontiguousarray(conversion.parse(target.as_number())[:, 0])
        problem = RowProblem(
            self.binding.fields[target.name], "is no amount to predict", "Fill it in, or remove the row"
        )
        mark_bad_rows(conversion.cells, np.isnan(amounts), problem)
        return amounts

    def _further(self, column: Any, conversion: Conversion) -> np.ndarray:
        """float32, with NaN for an empty cell."""
        if column.role == "target":
            return conversion.parse(column.as_number())[:, 0]
        labels, empty = self._label(column.name, conversion, None)
        return np.where(empty, np.float32(0 if column.empty_means_no else np.nan), labels)


def _apply_condition(column: Label, values: np.ndarray, condition: np.ndarray, cells: Cells) -> None:
    """Set an outcome to 0 where its condition is absent. Any other value there is impossible, and becomes empty."""
    absent = condition == 0
    impossible = absent & (np.nan_to_num(values) != 0)
    values[absent] = np.where(impossible[absent], np.nan, 0)
    impossible[list(cells.problems)] = False
    cells.notes[
        f"rows have {column.name} without {column.given}, which --given rules out, so their {column.name} is read as "
        "empty. If such rows are real, preprocess without that --given"
    ] += int(np.count_nonzero(impossible))


def _mark_blank_lines(cells: Cells, has_empty_label: np.ndarray) -> None:
    """A line of delimiters alone is no row, even where an empty label means no click."""
    blank = has_empty_label & ~cells.keys.any(axis=0) & np.isnan(cells.numbers).all(axis=1)
    for row in np.flatnonzero(blank).tolist() if cells.line else ():
        if not any(cells.values(row)):
            cells.problems.setdefault(row, RowProblem(None, "the line is blank", "Remove it"))
