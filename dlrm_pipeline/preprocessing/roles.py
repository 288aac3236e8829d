"""Each column's role: what the user said, else what its name and first values suggest."""

import dataclasses
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.errors import PipelineError, listing, suggestion, warn
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.source import SAMPLE_ROWS, FieldRequest, Source, is_criteo, is_valid_unicode
from dlrm_pipeline.reading.values import lists, times
from dlrm_pipeline.schema import FORMS, MAX_LIST_LENGTH, Column, Schema, criteo_columns, read_columns

_CODE_WORDS = re.compile(
    r"id|ids|code|type|cat|category|categorical|class|group|segment|hash|key|zip|zipcode|postcode|pos|position"
    r"|slot|gender|sex|country|region|city|brand|campaign|creative|advertiser|publisher|channel|os|ip|app|site"
    r"|device|user|item|ad|sku|weekday|sparse|c|uid|adgroup|[a-z]+(?<!pa)(?<!val)(?<!b)id"
)
_AMOUNT_WORDS = re.compile(
    r"i|int|dense|n|num|number|count|cnt|total|sum|mean|avg|price|cost|bid|amount|age|rate|ratio|score|ctr"
    r"|duration|length|size|width|height|days|seconds|minutes|clicks|views|visits|impressions|affinity"
    r"|income|spend|revenue|salary|balance|budget"
)
_TIME_WORDS = re.compile(r"time|timestamp|ts|date|datetime|dt|hour|day|at|epoch")
_ROW_ID = re.compile(
    r"unnamed: \d+|__index_level_\d+__|_?(id|idx|index|uuid|guid)|"
    r"(row|record|line|instance|sample|event|log|request|impression|imp|click|auction)[ _-]?(id|no|number)?",
    re.IGNORECASE,
)
_TYPED = "its type in the input"
_MAX_ROWS_TO_SEARCH = 1_000_000
_INTEGER = re.compile(r"-?\d+([.,]0+)?")
_AMOUNT_OR_DATE = re.compile(
    r"[$€£¥]?\s?[-+]?\d[\d.,\s']*(\s?[%$€£¥]|\s[A-Za-z]{1,3})?"
    r"|(\d\d?[-\s][A-Z][a-z]+\.?|[A-Z][a-z]+\.? \d\d?,)[-\s]\d{2,4}\b.*"
)
_ID_DIGITS = re.compile(r"0\d+|-?\d{12,}|\d+e\d{3,}")


def named_columns(options: PreprocessOptions) -> list[str]:
    """Every column name that the options mention."""
    stated = [column.name for column in read_columns(Path(options.schema))] if options.schema else []
    return [*stated, *(name for name, _, _ in _flagged(options)), *options.keep]


def named_times(options: PreprocessOptions) -> list[str]:
    return [name for name, role, _ in _flagged(options) if role == "time"]


def _flagged(options: PreprocessOptions) -> list[tuple[str, str, str]]:
    """Name, role and the detail after a colon, for each column that a flag names."""
    flagged = [(name, role, "") for role in ("dense", "categorical", "ignore") for name in getattr(options, role)]
    flagged += [(name, role, "") for role in ("label", "weight") if (name := getattr(options, role))]
    for entry in options.list:
        name, _, length = entry.rpartition(":")
        if not name or not length.isdecimal():
            raise PipelineError(f"--list takes each column with its maximum length, as in tags:8, not {entry!r}.")
        flagged.append((name, "list", length))
    for entry in options.time:
        name, _, form = entry.rpartition(":")
        flagged.append((name, "time", form) if form in FORMS["time"] else (entry, "time", ""))
    return flagged


class Roles:
    """Chooses each column's role, and remembers the reason for each role."""

    def __init__(self, sources: Sequence[Source], options: PreprocessOptions) -> None:
        self.sources, self.first, self.options = sources, sources[0], options
        self.columns: dict[str, Column] = {}
        self.reasons: dict[str, str] = {}
        self._take_known_roles()
        self._take_flags()
        self._choose_label()
        for name in self.first.columns:
            if name not in self.columns:
                self._assign(*self._infer(name))
        self.schema = Schema(tuple(self._ordered()))

    def table(self) -> str:
        rows: list[list[str]] = []
        for column in self.schema.columns:
            details = ", ".join(f"{key} {value!r}" for key, value in column.settings().items())
            row = [column.name, column.role + (f" ({details})" if details else ""), self.reasons[column.name]]
            if rows and rows[-1][1:] == row[1:] and _stem(rows[-1][0].split(" .. ")[0]) == _stem(column.name):
                rows[-1][0] = f"{rows[-1][0].split(' .. ')[0]} .. {column.name}"
            else:
                rows.append(row)
        return format_table(["column", "role", "because"], rows, text_columns=3)

    @cached_property
    def _sample(self) -> dict[str, list[str]]:
        sample: dict[str, list[str]] = {name: [] for name in self.first.columns}
        for source in self.sources:
            wanted = SAMPLE_ROWS - len(sample[self.first.columns[0]])
            if wanted > 0 and set(source.columns) == set(sample):
                for name, cells in zip(source.columns, source.sample(wanted), strict=True):
                    sample[name] += cells
        empty = [name for name, cells in sample.items() if not any(cells) and name not in self.columns]
        return sample | self._later_values(empty)

    def _later_values(self, names: list[str]) -> dict[str, list[str]]:
        """Read on for the first values of columns that begin empty."""
        found: dict[str, list[str]] = {}
        rows = 0
        for source in (source for source in self.sources if names and set(names) <= set(source.columns)):
            request = FieldRequest([], [], [source.columns.index(name) for name in names], len(source.columns))
            for block in (block for piece in source.pieces(1 << 24) for block in source.cells(piece, request)):
                for name, array in zip(names, block.texts, strict=True):
                    if name not in found and (values := _non_empty_values(array, name)):
                        found[name] = values
                rows += len(block.numbers)
                if len(found) == len(names) or rows >= _MAX_ROWS_TO_SEARCH:
                    return found
        return found

    def _assign(self, column: Column, reason: str) -> None:
        self.columns[column.name], self.reasons[column.name] = column, reason

    def _resolve(self, name: str, origin: str) -> str:
        index = find_column(name, self.first.columns)
        if index is None:
            raise PipelineError(
                f"{origin} names the column {name!r}, and {self.first.name} has none such. "
                + suggestion(name, self.first.columns)
            )
        return self.first.columns[index]

    def _take_known_roles(self) -> None:
        if self.options.schema:
            for column in read_columns(Path(self.options.schema)):
                if column.role != "ignore" or find_column(column.name, self.first.columns) is not None:
                    name = self._resolve(column.name, self.options.schema)
                    self._assign(dataclasses.replace(column, name=name), "in the schema")
            for name in self.first.columns:
                if name not in self.columns:
                    self._assign(Column(name, "ignore"), "not in the schema")
            return
        for column in criteo_columns()[1:] if is_criteo(self.first.columns) else ():
            self._assign(Column(self._resolve(column.name, "Criteo's layout"), column.role), "Criteo's layout")
        for column in self.first.declared:
            self._assign(column, _TYPED)

    def _take_flags(self) -> None:
        given: dict[str, str] = {}
        for name, role, detail in _flagged(self.options):
            name = self._resolve(name, f"--{role}")
            if given.setdefault(name, role) != role:
                raise PipelineError(f"Column {name} is named by both --{given[name]} and --{role}. Keep one.")
            for other in [column for column in self.columns.values() if column.role == role and column.name != name]:
                if role in ("label", "weight"):
                    self._assign(Column(other.name, "ignore"), f"--{role} names another")
            self._assign(self._flagged_column(name, role, detail), f"--{role}")

    def _flagged_column(self, name: str, role: str, detail: str) -> Column:
        if role == "list":
            return Column(name, role, lists.detect_separator(self._sample[name]), int(detail))
        if name in self.columns and self.columns[name].role == role and not detail:
            return self.columns[name]
        if role != "time":
            return Column(name, role)
        form = detail or times.detect_form(name, self._sample[name], digits_too=True)
        if form is None:
            raise PipelineError(
                f"Column {name} holds values such as {listing(map(repr, self._sample[name][:2]))}, which are "
                f"not times of a known form. Pass --time {name}:FORM with one of {listing(FORMS['time'])}."
            )
        return Column(name, role, form)

    def _choose_label(self) -> None:
        label = next((column for column in self.columns.values() if column.role == "label"), None)
        if label is None:
            label, reason = self._find_label()
            self._assign(label, reason)
        if self.options.positive is not None:
            if not is_valid_unicode(self.options.positive):
                raise PipelineError(f"--positive {self.options.positive!r} is not valid Unicode. Type it again.")
            self.columns[label.name] = dataclasses.replace(label, positive=self.options.positive)

    def _find_label(self) -> tuple[Column, str]:
        free = [name for name in self.first.columns if self.reasons.get(name, _TYPED) == _TYPED]
        found = [name for name in free if name.lower() in naming.LABEL_NAMES]
        if len(found) > 1:
            found = [name for name in found if naming.looks_like_label(self._sample[name])] or found
        if len(found) > 1:
            raise PipelineError(f"{self.first.name}: any of {listing(found)} could be the label. Pass --label COL.")
        if found:
            return Column(found[0], "label"), "its name"
        leading = [name for name in free[:2] if not self._is_row_id(name)][:1]
        if not self.first.named and leading and naming.looks_like_label(self._sample[leading[0]]):
            return Column(leading[0], "label"), "first column, two values"
        raise PipelineError(
            f"{self.first.name} has no label column among {listing(self.first.columns, 6)}. Name it with --label "
            "COL. Rows without labels, such as Kaggle's test.txt, are for predict."
        )

    def _is_row_id(self, name: str) -> bool:
        cells = self._sample[name]
        if len(set(cells)) < len(cells):
            # pandas repeats index values after a concat.
            return name.startswith(("Unnamed: 0", "__index_level_")) and naming.matching_fraction(_INTEGER, cells) == 1
        counts_rows = name == self.first.columns[0] and len(cells) > 2 and all(map(str.isdecimal, cells))
        counts_rows = counts_rows and all(int(cell) == row for row, cell in enumerate(cells, int(cells[0])))
        return bool(_ROW_ID.fullmatch(name)) or (counts_rows and not _name_has(_CODE_WORDS, name))

    def _infer(self, name: str) -> tuple[Column, str]:
        cells = naming.present(self._sample[name])
        if self._is_row_id(name) or (not cells and name.startswith("Unnamed: ")):
            return Column(name, "ignore"), "a row id or index"
        if not cells:
            return Column(name, "dense" if _name_has(_AMOUNT_WORDS, name) else "categorical"), "empty so far; its name"
        if form := times.detect_form(name, cells, digits_too=_name_has(_TIME_WORDS, name)):
            return Column(name, "time", form), "timestamps, used as hour and weekday"
        if lists.looks_like_list(cells):
            separator = lists.detect_separator(cells)
            length = min(max(lists.longest(cells, separator), 1), MAX_LIST_LENGTH)
            return Column(name, "list", separator, length), "lists; the longest seen"
        role, reason = _number_or_category(name, cells)
        if reason == "text" and naming.matching_fraction(_AMOUNT_OR_DATE, cells) > 0.9 and cells[0].count(".") < 3:
            warn(
                f"Column {name} is read as categories, though values such as {cells[0]!r} may be amounts or dates. If "
                "they are, save them as plain numbers or as 2024-03-31; if not, pass --categorical."
            )
        return Column(name, role), reason

    def _ordered(self) -> list[Column]:
        """In the order of the schema file if there is one, else of the first input."""
        return (
            list(self.columns.values()) if self.options.schema else [self.columns[name] for name in self.first.columns]
        )


def _non_empty_values(array: Any, name: str) -> list[str]:
    import pyarrow.compute

    from dlrm_pipeline.reading.values.arrow import kept_text

    text = kept_text(array, name)
    return list(text.filter(pyarrow.compute.not_equal(text, ""))[:SAMPLE_ROWS].to_pylist())


def _number_or_category(name: str, cells: list[str]) -> tuple[str, str]:
    # A few cells of text do not make a numeric column categorical. They are reported as bad rows.
    numbers = [cell for cell in cells if naming.NUMBER.fullmatch(cell) and cell.count(".") < 3]
    if len(numbers) < 0.95 * len(cells):
        return "categorical", "text"
    whole = naming.matching_fraction(_INTEGER, numbers) == 1
    if any(_ID_DIGITS.fullmatch(cell) for cell in numbers) and naming.matching_fraction(_INTEGER, numbers) > 0.9:
        return "categorical", "digits with leading zeros, or too long for amounts"
    words = _words(name) or [""]
    if not whole or (_name_has(_AMOUNT_WORDS, name) and words[-1] not in ("id", "code", "type")):
        return "dense", "numbers"
    if _CODE_WORDS.fullmatch(words[-1]) or words[0] in ("c", "cat", "sparse", "id"):
        return "categorical", "whole numbers, named as a code"
    if min(map(len, numbers)) >= 6 and len(set(numbers)) < len(numbers) / 5:
        return "categorical", "a few large whole numbers that repeat"
    return "dense", "numbers"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _name_has(pattern: re.Pattern[str], name: str) -> bool:
    return any(pattern.fullmatch(word) for word in _words(name))


def _stem(name: str) -> str:
    return name.rstrip("0123456789")
