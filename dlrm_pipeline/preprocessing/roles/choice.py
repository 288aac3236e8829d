"""Choosing every column's role: from a schema file, the flags, the input's own types, and then the values."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.cells.numbers import matching_fraction, present
from dlrm_pipeline.columns import lists
from dlrm_pipeline.columns.column import Column, Flag, Guess, Input, make_column, role_class
from dlrm_pipeline.columns.guessing import ROW_ID, SourceLayout, Values, mentions_a_code
from dlrm_pipeline.columns.lists import Items, List
from dlrm_pipeline.columns.number import INTEGER, is_number
from dlrm_pipeline.columns.outcomes import OutcomeColumn
from dlrm_pipeline.columns.schema import Schema, criteo_columns, read_columns
from dlrm_pipeline.columns.time import is_date_alone
from dlrm_pipeline.errors import Finding, PipelineError, suggestion
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.roles import outcomes
from dlrm_pipeline.preprocessing.roles.flags import role_flags
from dlrm_pipeline.preprocessing.roles.guess import guess_role
from dlrm_pipeline.preprocessing.roles.outcomes import label_by_name, label_by_position, unused_labels
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.header import looks_like_label
from dlrm_pipeline.reading.source import Source, is_criteo, is_valid_unicode

_TYPED, _IN_SCHEMA = "its type in the input", "in the schema"


class Roles:
    """Chooses each column's role, and remembers the reason for it and any doubt."""

    def __init__(self, sources: Sequence[Source], options: PreprocessOptions, features: Sequence[Any] = ()) -> None:
        """`features` holds the job's `PreprocessingFeature`s."""
        self.sources, self.first, self.options, self.sample = sources, sources[0], options, Sample(sources)
        self.chosen: dict[str, Guess] = {}
        self._claims: dict[str, str] = {}
        self.markers = self._markers()
        self._take_known_roles()
        self._take_flags()
        for feature in features:
            feature.take_flags(self)
        self._choose_outcomes()
        self.sample.read(free := [name for name in self.first.columns if name not in self.chosen])
        for name in free:
            self.assign(self._infer(name))
        self._pair_dates_and_clocks()
        for feature in features:
            feature.complete_roles(self)
        # In the order of the schema file if there is one, else of the first input.
        order = dict.fromkeys([*(() if options.schema else self.first.columns), *self.chosen])
        self.schema = Schema(tuple(self._with_markers(self.chosen[name].column) for name in order))

    @property
    def doubts(self) -> tuple[Finding, ...]:
        return tuple(Finding("role", (name,), guess.doubt) for name, guess in self.chosen.items() if guess.doubt)

    def table(self) -> str:
        rows: list[list[str]] = []
        for column in self.schema.columns:
            details = ", ".join(f"{key} {value!r}" for key, value in column.describe()[0].items())
            row = [column.name, column.role + (f" ({details})" if details else ""), self._reason(column)]
            if rows and rows[-1][1:] == row[1:] and _stem(rows[-1][0].split(" .. ")[0]) == _stem(column.name):
                rows[-1][0] = f"{rows[-1][0].split(' .. ')[0]} .. {column.name}"
            else:
                rows.append(row)
        return format_table(["column", "role", "because"], rows, text_columns=3)

    def _reason(self, column: Column) -> str:
        table = self.first.table_of(column.name)
        parts = [self.chosen[column.name].reason, table and f"from {Path(table).name}", *column.describe()[1]]
        return "; ".join(part for part in parts if part)

    def assign(self, guess: Guess) -> None:
        self.chosen[guess.column.name] = guess

    def having(self, role: str) -> list[Any]:
        return [guess.column for guess in self.chosen.values() if guess.column.role == role]

    def values(self, name: str) -> Values:
        layout = SourceLayout(self.options.decimal, self.first.delimiter, self.first.named)
        return Values(name, self.sample[name], self.markers[name], partial(self.sample.more, name), layout)

    def matches(self, name: str) -> list[str]:
        """The column of this name, or else the columns that a struct of this name was flattened to."""
        index, columns = find_column(name, self.first.columns), self.first.columns
        return [column for column in columns if column.startswith(f"{name}.")] if index is None else [columns[index]]

    def resolve(self, name: str, origin: str) -> list[str]:
        if not (found := self.matches(name)):
            raise PipelineError(
                f"{origin} names the column {name!r}, and {self.first.name} has none such. "
                + suggestion(name, self.first.columns)
            )
        return found

    def _markers(self) -> dict[str, list[str]]:
        """The markers of --missing for each column."""
        markers: dict[str, list[str]] = {name: [] for name in self.first.columns}
        for entry in self.options.missing:
            if not is_valid_unicode(entry):
                raise PipelineError(f"--missing {entry!r} is not valid Unicode. Type it again.")
            column, _, marker = entry.rpartition("=")
            for name in self.resolve(column, "--missing") if column and marker else markers:
                markers[name].append((marker if column and marker else entry).strip())
        return markers

    def _with_markers(self, column: Any) -> Any:
        if not hasattr(column, "missing"):
            return column
        markers = self.markers.get(column.name, []) if isinstance(column, Input) else []
        if column.role == "target" or (column.role == "label" and column.order):
            # A number such as 0 or -1 that marks no value in all the inputs is a value of an outcome.
            markers = [one for one in self.markers[column.name] if not (one in self.options.missing and is_number(one))]
        return dataclasses.replace(column, missing=tuple(dict.fromkeys([*column.missing, *markers])))

    def _take_known_roles(self) -> None:
        if path := self.options.schema:
            for column in read_columns(Path(path)):
                if column.is_computed:
                    self.assign(Guess(column, _IN_SCHEMA))
                    continue
                for name in self.matches(column.name) if column.role == "ignore" else self.resolve(column.name, path):
                    guess = Guess(column, _IN_SCHEMA).with_settings(name=name)
                    clock = getattr(column, "clock", "")
                    self.assign(guess.with_settings(clock=self.resolve(clock, path)[0]) if clock else guess)
            for name in self.first.columns:
                self.chosen.setdefault(name, Guess(make_column(name, "ignore"), "not in the schema"))
            return
        for column in criteo_columns()[1:] if is_criteo(self.first.columns) else ():
            (name,) = self.resolve(column.name, "Criteo's layout")
            self.assign(Guess(make_column(name, column.role), "Criteo's layout"))
        # A header can say that a column holds lists, and not how long they are.
        unmeasured = [
            one for one in self.first.declared if isinstance(one, List) and one.form != "auto" and one.max_length == 1
        ]
        self.sample.read([column.name for column in unmeasured])
        for column in self.first.declared:
            measured = lists.list_column(self.values(column.name), column.form) if column in unmeasured else column
            self.assign(Guess(measured, "its keys are columns" if column.name in self.first.opened else _TYPED))

    def _take_flags(self) -> None:
        self.flags = [
            flag._replace(name=name)
            for flag in role_flags(self.options, self.first.columns)
            for name in self.resolve(flag.name, f"--{flag.option}")
        ]
        named = {flag.name for flag in self.flags}
        # A column of objects that is given a role is taken whole, and not by its keys.
        keys = (key for name in self.first.opened if name in named for key in self.first.opened[name])
        self.flags += [Flag(key, "ignore") for key in dict.fromkeys(keys) if key not in named]
        for flag in self.flags:
            self.claim(flag.name, flag.option)
            for other in self.having(flag.role) if flag.role in ("label", "target", "weight") else ():
                if other.name != flag.name and (other.name not in self._claims or flag.role == "weight"):
                    self.assign(Guess(make_column(other.name, "ignore"), f"--{flag.option} names another"))
            self.assign(self._flagged(flag))

    def claim(self, name: str, option: str) -> None:
        """Note that an option gives a column its role. No other option may."""
        if self._claims.setdefault(name, option) != option:
            raise PipelineError(f"Column {name} is named by both --{self._claims[name]} and --{option}. Keep one.")

    def take_as_category(self, named: str, option: str) -> None:
        """Make a column categorical whatever it looks like, unless a flag of its own gives it a role."""
        name = self.resolve(named, option)[0]
        if name not in self._claims and not self._is_known(Flag(name, "categorical")):
            self.assign(Guess(make_column(name, "categorical"), option))

    def suggest(self, name: str, role: str, reason: str) -> None:
        """Give a column a role, unless a flag or a schema has."""
        if name in self.first.columns and (name not in self.chosen or self.chosen[name].reason == _TYPED):
            self.assign(Guess(make_column(name, role), reason))

    def _is_known(self, flag: Flag) -> bool:
        """Whether the flag only repeats the role that the column has."""
        known = self.chosen.get(flag.name)
        return bool(known and known.column.role == flag.role and not isinstance(known.column, Items) and not flag.form)

    def _flagged(self, flag: Flag) -> Guess:
        if self._is_known(flag):
            return Guess(self.chosen[flag.name].column, f"--{flag.option}")

        def sample() -> Values:
            self.sample.read([one.name for one in self.flags if one.role == flag.role])  # One pass reads them all.
            return self.values(flag.name)

        guess: Guess = role_class(flag.role).from_flag(flag, sample)
        return guess

    def _choose_outcomes(self) -> None:
        if any(isinstance(column, OutcomeColumn) and column.is_computed for column, *_ in self.chosen.values()):
            return
        free = [name for name in self.first.columns if name not in self.chosen or self.chosen[name].reason == _TYPED]
        if not self.having("label") and not self.having("target"):
            others = (name for name in free if not self._is_row_id(name))
            self.assign(
                label_by_name(self.first, free, self.sample)
                or label_by_position(self.first, list(others), self.sample, self._label_advice)
            )
        elif not self.having("label"):
            for guess in unused_labels(free, self.sample):
                self.assign(guess)
        labels, targets, has_weight = self._in_order("label"), self._in_order("target"), bool(self.having("weight"))
        for guess in outcomes.complete(labels, targets, self.sample, self.options, has_weight):
            self.assign(guess)
        for guess in labels[:1]:
            self._check_first_label(self.chosen[guess.column.name].column)

    def _check_first_label(self, label: Column) -> None:
        """Its bad cells are reported as they are read, unless the clicks seem to be written in another way."""
        cells = [] if label.settings() else present(self.first.sample_by_name(100)[label.name])
        if cells and not looks_like_label(cells) and (advice := self._label_advice()):
            raise PipelineError(f"Column {label.name} does not hold a yes or a no for each row. {advice}")

    def _label_advice(self) -> str:
        return next(filter(None, (registry.find(path)(self) for path in registry.LABEL_ADVICE.values())), "")

    def _in_order(self, role: str) -> list[Guess]:
        """The outcomes of one role, in the order of their flag, or else of the schema file."""
        flagged = list(dict.fromkeys(flag.name for flag in self.flags if flag.role == role))
        stated = [column.name for column in sorted(self.having(role), key=lambda column: column.order)]
        return [self.chosen[name] for name in flagged or stated]

    def _is_row_id(self, name: str) -> bool:
        cells = self.sample.head[name]
        if len(set(cells)) < len(cells):
            # pandas repeats index values after a concat.
            is_index = name.startswith(("Unnamed: 0", "__index_level_"))
            return is_index and matching_fraction(INTEGER, cells) == 1
        counts_rows = (
            name == self.first.columns[0]
            and len(cells) > 2
            and all(cell.isdecimal() and len(cell) < 30 for cell in cells)
        )
        counts_rows = counts_rows and all(int(cell) == row for row, cell in enumerate(cells, int(cells[0])))
        return bool(ROW_ID.fullmatch(name)) or (counts_rows and not mentions_a_code(name))

    def _infer(self, name: str) -> Guess:
        values = self.values(name)
        if self._is_row_id(name) or (not values and name.startswith("Unnamed: ")):
            return Guess(make_column(name, "ignore"), "a row id or index")
        return guess_role(values)

    def _pair_dates_and_clocks(self) -> None:
        """A column of times of day completes the date next to it, or the only date."""
        position = self.first.columns.index
        for clock in [column for column in self.having("time") if column.form == "clock"]:
            free = [one for one in self.having("time") if not one.clock and self.chosen[one.name].reason != _IN_SCHEMA]
            dates = [column for column in free if is_date_alone(column, self.values(column.name))]
            beside = [date for date in dates if len(dates) == 1 or abs(position(date.name) - position(clock.name)) == 1]
            if beside and clock in free:
                date = min(beside, key=lambda column: position(column.name))
                self.assign(self.chosen[date.name].with_settings(clock=clock.name, zoned=clock.zoned))
                paired = make_column(clock.name, "clock", missing=clock.missing)
                self.assign(self.chosen[clock.name]._replace(column=paired, reason=f"the time of day of {date.name}"))


def _stem(name: str) -> str:
    return name.rstrip("0123456789")
