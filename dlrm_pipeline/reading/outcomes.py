"""The cells of the labels, targets and weight, as the arrays `labels`, `outcomes` and `weights`."""

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.reading.binding import Binding
from dlrm_pipeline.reading.conversion import Conversion, mark_bad_rows
from dlrm_pipeline.reading.source import Cells, RowProblem, Source
from dlrm_pipeline.reading.values.labels import LabelRule, is_read_as_key
from dlrm_pipeline.schema import Column, Schema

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
        arrays = {"labels": self._first_label(conversion, weights) if self.first_rule else self._amounts(conversion)}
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
        """Its values, and whether each cell is empty."""
        cells, rule = conversion.cells, self.rules[name]
        written = cells.keys[self._key_rows[name]] if name in self._key_rows else conversion.text(rule.label)
        labels, empty, unfit = rule.apply(written, weights, cells.notes)
        if unfit.any():
            mark_bad_rows(cells, unfit, RowProblem(rule.field, rule.description, rule.remedy))
        return labels, empty

    def _first_label(self, conversion: Conversion, weights: np.ndarray | None) -> np.ndarray:
        cells, name = conversion.cells, self.schema.label.name
        labels, empty = self._label(name, conversion, weights)
        if empty.any():
            _mark_blank_lines(cells, empty)
            empty[list(cells.problems)] = False
            cells.notes[_EMPTY_LABELS] += 0 if self.rules[name].empty_is_usual else int(np.count_nonzero(empty))
        return labels

    def _amounts(self, conversion: Conversion) -> np.ndarray:
        """Of a target that is the first outcome, which every row must have."""
        target = self.schema.label
        amounts = np.ascontiguousarray(conversion.numbers(target)[:, 0])
        problem = RowProblem(
            self.binding.fields[target.name], "is no amount to predict", "Fill it in, or remove the row"
        )
        mark_bad_rows(conversion.cells, np.isnan(amounts), problem)
        return amounts

    def _further(self, column: Column, conversion: Conversion) -> np.ndarray:
        """float32, with NaN for an empty cell."""
        if column.role == "target":
            return conversion.numbers(column)[:, 0]
        labels, empty = self._label(column.name, conversion, None)
        return np.where(empty, np.float32(0 if column.empty_means_no else np.nan), labels)


def _apply_condition(column: Column, values: np.ndarray, condition: np.ndarray, cells: Cells) -> None:
    """Without its condition an outcome is known to be 0, and any other value cannot be learned from."""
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
