"""The columns that need more than the scanner gives: markers, amounts, vectors, lists, words and times."""

from typing import Any

import numpy as np

from dlrm_pipeline.errors import typed
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.binding import Binding, ColumnRequest
from dlrm_pipeline.reading.source import NOT_A_NUMBER, Cells, RowProblem, Source
from dlrm_pipeline.reading.values import amounts, lists, markers, times, vectors
from dlrm_pipeline.reading.values.cells import MAX_FLOAT32
from dlrm_pipeline.reading.values.written import WrittenValues
from dlrm_pipeline.schema import Column


def mark_bad_rows(cells: Cells, bad: np.ndarray, problem: RowProblem) -> None:
    for row in np.flatnonzero(bad).tolist():
        cells.problems.setdefault(row, problem)


class Conversion:
    """One block of cells, as the schema's `dense` array and its keys. Cells that do not fit become its problems."""

    def __init__(self, cells: Cells, source: Source, wanted: ColumnRequest, binding: Binding) -> None:
        self.cells, self.source, self.wanted, self.binding = cells, source, wanted, binding
        self.schema = wanted.schema
        self.texts = {column.name: text for column, text in zip(binding.derived, cells.texts, strict=False)}
        self.seconds: dict[str, np.ndarray] = {}
        """Of each time column."""
        self.written: dict[str, WrittenValues] = {}
        """The text behind the keys of each column."""

    def dense(self) -> np.ndarray:
        """float32 [rows, N]"""
        columns = self.schema.having("dense") + self.schema.having("vector") if self.texts else []
        if any(column.name in self.texts for column in columns):
            direct = iter(self.cells.numbers.T)
            parts = [self.numbers(column) if column.name in self.texts else next(direct) for column in columns]
            dense = np.column_stack(parts)
        else:
            dense = np.ascontiguousarray(self.cells.numbers[:, : len(self.schema.dense)])
        for column in (column for column in self.binding.adjusted if column.role == "dense"):
            values = dense[:, self.schema.scalars.index(column.name)]
            values[np.isin(values, markers.numbers_of(column.missing))] = np.nan
            if column.form == "clipped":
                np.fmax(values, 0, out=values)
        return dense

    def keys(self) -> np.ndarray:
        """uint64 [S, rows]"""
        categories = self.schema.having("categorical")
        keys = self.cells.keys[: len(categories)]
        self.written |= {
            column.name: text for column, text in zip(categories, self.cells.written, strict=False) if text
        }
        for column in (column for column in self.binding.adjusted if column.role == "categorical"):
            own = keys[categories.index(column)]
            own[np.isin(own, markers.keys_of(column.missing))] = 0
            if column.form == "hex" and not self.source.hex_keys:
                own[:] = peers.hex_keys(own, column.modulo)
        if len(keys) == self.schema.slot_count:
            return keys
        direct, convert = iter(keys), {"list": self._list_keys, "text": self._list_keys, "time": self._time_keys}
        convert["history"] = self._history_keys
        return np.concatenate(
            [
                next(direct)[None] if column.role == "categorical" else convert[column.role](column)
                for column in self.schema.having("categorical", *convert)
            ]
        )

    def group_keys(self) -> np.ndarray:
        """uint64 [rows]"""
        from dlrm_pipeline.reading.values import arrow

        text = arrow.kept_text(self.cells.texts[len(self.binding.derived)], str(self.wanted.group))
        return np.asarray(arrow.to_keys([text], len(text))[0][0])

    def text(self, column: Column) -> Any:
        return markers.with_nulls(self.texts[column.name], column.missing)

    def _values(self, column: Column) -> tuple[Any, Any]:
        from dlrm_pipeline.reading.values import arrow

        values, by_row = arrow.values_and_rows(self.texts[column.name])
        return markers.with_nulls(values, column.missing), by_row

    def _reject(self, column: Column, bad: np.ndarray, description: str, remedy: str) -> None:
        mark_bad_rows(self.cells, bad, RowProblem(self.binding.fields[column.name], description, remedy))

    def numbers(self, column: Column) -> np.ndarray:
        """float32 [rows, width] of a column that is read as text."""
        from dlrm_pipeline.reading.values import arrow

        source, description = self.source, NOT_A_NUMBER
        values, by_row = self._values(column)
        decimal, grouping = source.marks_of(self.binding.fields[column.name])
        if column.role == "vector":
            numbers = vectors.to_numbers(values, column.width)
            description = f"is not a vector of {column.width} numbers"
        elif column.form == "duration":
            numbers, description = (amounts.duration_seconds(values)[:, None], "is not a duration like 1:09:55")
        elif column.form.startswith("amount"):
            decimal = decimal if source.options.decimal else "," if column.form == "amount-comma" else "."
            numbers = amounts.to_numbers(values, column.unit, decimal)[:, None]
            description = f"is not an amount in {column.unit}" if column.unit else description
        else:
            numbers = arrow.to_numbers(values, decimal, grouping)[:, None]
        bad = np.abs(numbers) > MAX_FLOAT32
        self._reject(
            column, bad.any(axis=1)[by_row], description, "Correct it, or name it with --missing when preprocessing"
        )
        result = np.where(bad, 0, numbers).astype(np.float32)
        result[np.isin(result, markers.numbers_of(() if column.role == "vector" else column.missing))] = np.nan
        return np.asarray(result[by_row])

    def _items(self, column: Column) -> tuple[np.ndarray, int]:
        keys, longer, written = lists.to_keys(self.texts[column.name], column, self.wanted.compose_accents)
        self.written[column.name] = written
        return keys, longer

    def _list_keys(self, column: Column) -> np.ndarray:
        keys, longer = self._items(column)
        cells, items = ("lists", "items") if column.role == "list" else ("texts", "words")
        end, other_end = ("last", "first") if column.last else ("first", "last")
        more, others = (typed(f"--{column.role}", f"{column.name}:MAX{end}") for end in ("", f":{other_end}"))
        self.cells.notes[
            f"{cells} in column {column.name} are longer than {column.max_length}, and keep their {end} {items}. When "
            f"preprocessing, {more} keeps more, and {others} the {other_end}"
        ] += longer
        return keys

    def _history_keys(self, column: Column) -> np.ndarray:
        """The slots of the items' attributes stay empty here, as do those of a history that is not given."""
        slots = sum(feature.length for feature in self.schema.features if feature.history == column.name)
        keys = np.zeros((slots, len(self.cells.numbers)), np.uint64)
        if column.name in self.texts:
            keys[: column.max_length] = self._items(column)[0]
        return keys

    def _seconds(self, column: Column, form: str) -> np.ndarray:
        values, by_row = self._values(column)
        seconds = times.to_seconds(values, form)[by_row]
        remedy = "Correct it, or name it with --missing when preprocessing"
        self._reject(column, np.isinf(seconds), f"is not a time of the form {form}", remedy)
        return np.where(np.isinf(seconds), np.nan, seconds)

    def _time_keys(self, column: Column) -> np.ndarray:
        seconds, has_hour = self._seconds(column, column.form), np.True_
        if column.clock:
            clock = self._seconds(self.schema.column(column.clock), "clock")
            # A clock cell may also hold a whole timestamp, as pandas and Excel make of one.
            clock = np.where(np.abs(clock) < 2 * times.DAY_SECONDS, clock, clock % times.DAY_SECONDS)
            seconds, has_hour = seconds - seconds % times.DAY_SECONDS + np.nan_to_num(clock), ~np.isnan(clock)
        self.seconds[column.name] = seconds
        keys = times.hour_and_weekday(seconds)
        keys[0] *= has_hour
        return keys[: len(column.feature_names)]
