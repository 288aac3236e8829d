"""Choosing every column's role: from a schema file, the flags, the input's own types, and then the values."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.errors import PipelineError, listing, suggestion, typed
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.roles import label, lists, names, numbers, outcomes, times, vectors
from dlrm_pipeline.preprocessing.roles.flags import Flag, named_times, role_flags
from dlrm_pipeline.preprocessing.roles.guess import guess_role, with_markers
from dlrm_pipeline.preprocessing.roles.numbers import is_number
from dlrm_pipeline.preprocessing.roles.sample import Sample
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.source import Source, is_criteo, is_valid_unicode
from dlrm_pipeline.schema import (
    ATTRIBUTE_ROLES,
    INPUT_ROLES,
    LIST_ROLES,
    OUTCOME_ROLES,
    Column,
    Schema,
    criteo_columns,
    read_columns,
)
from dlrm_pipeline.storage.dataset import Finding

_TYPED, _IN_SCHEMA = "its type in the input", "in the schema"
_IN_WORDS = ("per", "time", "attributes", "order")


class Roles:
    """Chooses each column's role, and remembers the reason for it and any doubt."""

    def __init__(self, sources: Sequence[Source], options: PreprocessOptions) -> None:
        self.first, self.options, self.sample = sources[0], options, Sample(sources)
        self.chosen: dict[str, Guess] = {}
        self.markers = self._markers()
        self._take_known_roles()
        self._take_flags()
        self._choose_outcomes()
        self.sample.read(free := [name for name in self.first.columns if name not in self.chosen])
        for name in free:
            self._assign(self._infer(name))
        self._pair_dates_and_clocks()
        self._complete_histories()
        # In the order of the schema file if there is one, else of the first input.
        order = dict.fromkeys([*(() if options.schema else self.first.columns), *self.chosen])
        self.schema = Schema(tuple(self._with_markers(self.chosen[name].column) for name in order))

    @property
    def doubts(self) -> tuple[Finding, ...]:
        return tuple(Finding("role", (name,), guess.doubt) for name, guess in self.chosen.items() if guess.doubt)

    def table(self) -> str:
        rows: list[list[str]] = []
        for column in self.schema.columns:
            details = ", ".join(f"{key} {value!r}" for key, value in column.settings().items() if key not in _IN_WORDS)
            row = [column.name, column.role + (f" ({details})" if details else ""), self._reason(column)]
            if rows and rows[-1][1:] == row[1:] and _stem(rows[-1][0].split(" .. ")[0]) == _stem(column.name):
                rows[-1][0] = f"{rows[-1][0].split(' .. ')[0]} .. {column.name}"
            else:
                rows.append(row)
        return format_table(["column", "role", "because"], rows, text_columns=3)

    def _reason(self, column: Column) -> str:
        table = self.first.table_of(column.name)
        parts = [
            self.chosen[column.name].reason,
            table and f"from {Path(table).name}",
            column.per and f"built for each {column.per} by {column.time}",
            column.attributes and f"with {listing(column.attributes, 6)}",
        ]
        return "; ".join(part for part in parts if part)

    def _assign(self, guess: Guess) -> None:
        self.chosen[guess.column.name] = guess

    def _having(self, role: str) -> list[Column]:
        return [guess.column for guess in self.chosen.values() if guess.column.role == role]

    def _values(self, name: str) -> Values:
        return Values(name, self.sample[name], self.markers[name], partial(self.sample.more, name))

    def _matches(self, name: str) -> list[str]:
        """The column of this name, or else the columns that a struct of this name was flattened to."""
        index, columns = find_column(name, self.first.columns), self.first.columns
        return [column for column in columns if column.startswith(f"{name}.")] if index is None else [columns[index]]

    def _resolve(self, name: str, origin: str) -> list[str]:
        if not (found := self._matches(name)):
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
            for name in self._resolve(column, "--missing") if column and marker else markers:
                markers[name].append((marker if column and marker else entry).strip())
        return markers

    def _with_markers(self, column: Column) -> Column:
        markers = self.markers.get(column.name, []) if column.role in INPUT_ROLES else []
        if column.role == "target" or (column.role == "label" and column.order):
            # A number such as 0 or -1 that marks no value in all the inputs is a value of an outcome.
            markers = [one for one in self.markers[column.name] if not (one in self.options.missing and is_number(one))]
        return dataclasses.replace(column, missing=tuple(dict.fromkeys([*column.missing, *markers])))

    def _take_known_roles(self) -> None:
        if path := self.options.schema:
            for column in read_columns(Path(path)):
                if column.per:
                    self._assign(Guess(column, _IN_SCHEMA))
                    continue
                for name in self._matches(column.name) if column.role == "ignore" else self._resolve(column.name, path):
                    clock = self._resolve(column.clock, path)[0] if column.clock else ""
                    self._assign(Guess(dataclasses.replace(column, name=name, clock=clock), _IN_SCHEMA))
            for name in self.first.columns:
                self.chosen.setdefault(name, Guess(Column(name, "ignore"), "not in the schema"))
            return
        for column in criteo_columns()[1:] if is_criteo(self.first.columns) else ():
            (name,) = self._resolve(column.name, "Criteo's layout")
            self._assign(Guess(Column(name, column.role), "Criteo's layout"))
        # A header can say that a column holds lists, and not how long they are.
        unmeasured = [
            one for one in self.first.declared if one.role == "list" and one.form != "auto" and one.max_length == 1
        ]
        self.sample.read([column.name for column in unmeasured])
        for column in self.first.declared:
            measured = lists.list_column(self._values(column.name), column.form) if column in unmeasured else column
            self._assign(Guess(measured, _TYPED))

    def _take_flags(self) -> None:
        self.flags = flags = [
            flag._replace(name=name)
            for flag in role_flags(self.options, self.first.columns)
            for name in ([flag.name] if self._is_built(flag) else self._resolve(flag.name, f"--{flag.option}"))
        ]
        self.sample.read([flag.name for flag in flags if self._needs_values(flag)])
        given: dict[str, str] = {}
        for flag in flags:
            name, option = flag.name, flag.option
            if given.setdefault(name, option) != option:
                raise PipelineError(f"Column {name} is named by both --{given[name]} and --{option}. Keep one.")
            for other in self._having(flag.role) if flag.role in (*OUTCOME_ROLES, "weight") else ():
                if other.name != name and (other.name not in given or flag.role == "weight"):
                    self._assign(Guess(Column(other.name, "ignore"), f"--{option} names another"))
            self._assign(self._flagged(flag, f"--{option}"))
        if self.options.per and not any(map(self._is_built, flags)):
            raise PipelineError(
                "--per builds each column of --history that the input lacks, and there is none. Give --history a new "
                f"name, as in --history clicked=ITEM_COL:20, or leave out {typed('--per', self.options.per)}."
            )
        for history in (flag for flag in flags if flag.role == "history"):
            self._take_ids(history.item, "--history", given)
        if self.options.per:
            self._take_ids(self.options.per, "--per", given)

    def _is_built(self, flag: Flag) -> bool:
        return bool(flag.role == "history" and self.options.per and not self._matches(flag.name))

    def _take_ids(self, named: str, option: str, given: dict[str, str]) -> None:
        """The items and users of histories are categories, whatever they look like."""
        name = self._resolve(named, option)[0]
        if name not in given and not self._is_known(Flag(name, "categorical")):
            self._assign(Guess(Column(name, "categorical"), option))

    def _is_known(self, flag: Flag) -> bool:
        """Whether the flag only repeats the role that the column has."""
        known = self.chosen.get(flag.name)
        return bool(known and known.column.role == flag.role and flag.role not in LIST_ROLES and not flag.form)

    def _needs_values(self, flag: Flag) -> bool:
        has_forms = flag.role in ("dense", "target", "vector", "list", "history", "time")
        return has_forms and not self._is_known(flag) and not self._is_built(flag)

    def _flagged(self, flag: Flag, reason: str) -> Guess:
        if self._is_known(flag):
            return Guess(self.chosen[flag.name].column, reason)
        if flag.role == "history":
            return Guess(self._history(flag), reason)
        if not self._needs_values(flag):
            return Guess(Column(flag.name, flag.role, max_length=flag.max_length, last=flag.last), reason)
        values = self._values(flag.name)
        if flag.role == "list":
            return Guess(lists.list_column(values, flag.form, flag.max_length, flag.last), reason)
        markers = values.usual_markers()
        unmarked = values.without(markers)
        if flag.role == "time":
            column = times.flagged_time(unmarked, flag.form)
        elif flag.role == "target":
            column = dataclasses.replace(numbers.dense_column(unmarked, self.options.decimal), role="target")
        elif flag.role == "vector" or vectors.guess_vector(unmarked):
            column = vectors.vector_column(unmarked)
        else:
            column = numbers.dense_column(unmarked, self.options.decimal)
        return with_markers(Guess(column, reason, times.doubt_about(column, unmarked)), values, markers)

    def _history(self, flag: Flag) -> Column:
        item = self._resolve(flag.item, "--history")[0]
        if self._is_built(flag):
            per = self._resolve(self.options.per or "", "--per")[0]
            return Column(flag.name, "history", max_length=flag.max_length, item=item, per=per)
        listed = lists.list_column(self._values(flag.name), flag.form, flag.max_length)
        return dataclasses.replace(listed, role="history", item=item)

    def _complete_histories(self) -> None:
        """Name the columns that a flagged history depends on, now that each has its role."""
        dates = [column.name for column in self._having("time") if column.form != "clock"]
        dates = [self._resolve(name, "--time")[0] for name in named_times(self.options)[:1]] or dates
        for column in self._having("history"):
            if self.chosen[column.name].reason == "--history":
                joined = (self.chosen[name].column for name in self.first.joined_by(column.item))
                attributes = tuple(one.name for one in joined if one.role in ATTRIBUTE_ROLES)
                time = dates[0] if column.per and len(dates) == 1 else ""
                self._assign(self.chosen[column.name].with_settings(attributes=attributes, time=time))

    def _choose_outcomes(self) -> None:
        free = [name for name in self.first.columns if name not in self.chosen or self.chosen[name].reason == _TYPED]
        if not self._having("label") and not self._having("target"):
            self._assign(
                label.label_by_name(self.first, free, self.sample)
                or label.label_by_position(self.first, [one for one in free if not self._is_row_id(one)], self.sample)
            )
        elif not self._having("label"):
            for guess in label.unused_labels(free, self.sample):
                self._assign(guess)
        labels, targets, has_weight = self._in_order("label"), self._in_order("target"), bool(self._having("weight"))
        for guess in outcomes.complete(labels, targets, self.sample, self.options, has_weight):
            self._assign(guess)

    def _in_order(self, role: str) -> list[Guess]:
        """The outcomes of one role, in the order of their flag, or else of the schema file."""
        flagged = list(dict.fromkeys(flag.name for flag in self.flags if flag.role == role))
        stated = [column.name for column in sorted(self._having(role), key=lambda column: column.order)]
        return [self.chosen[name] for name in flagged or stated]

    def _is_row_id(self, name: str) -> bool:
        cells = self.sample.head[name]
        if len(set(cells)) < len(cells):
            # pandas repeats index values after a concat.
            is_index = name.startswith(("Unnamed: 0", "__index_level_"))
            return is_index and naming.matching_fraction(numbers.INTEGER, cells) == 1
        counts_rows = (
            name == self.first.columns[0]
            and len(cells) > 2
            and all(cell.isdecimal() and len(cell) < 30 for cell in cells)
        )
        counts_rows = counts_rows and all(int(cell) == row for row, cell in enumerate(cells, int(cells[0])))
        return bool(names.ROW_ID.fullmatch(name)) or (counts_rows and not names.mentions_a_code(name))

    def _infer(self, name: str) -> Guess:
        values = self._values(name)
        if self._is_row_id(name) or (not values and name.startswith("Unnamed: ")):
            return Guess(Column(name, "ignore"), "a row id or index")
        return guess_role(values, self.first)

    def _pair_dates_and_clocks(self) -> None:
        """A column of times of day completes the date next to it, or the only date."""
        position = self.first.columns.index
        for clock in [column for column in self._having("time") if column.form == "clock"]:
            free = [one for one in self._having("time") if not one.clock and self.chosen[one.name].reason != _IN_SCHEMA]
            dates = [column for column in free if times.is_date_alone(column, self._values(column.name))]
            beside = [date for date in dates if len(dates) == 1 or abs(position(date.name) - position(clock.name)) == 1]
            if beside and clock in free:
                date = min(beside, key=lambda column: position(column.name))
                self._assign(self.chosen[date.name].with_settings(clock=clock.name))
                paired = Column(clock.name, "clock", missing=clock.missing)
                self._assign(self.chosen[clock.name]._replace(column=paired, reason=f"the time of day of {date.name}"))


def _stem(name: str) -> str:
    return name.rstrip("0123456789")
