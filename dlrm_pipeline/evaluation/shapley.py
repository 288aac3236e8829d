"""Shapley values of a model's input columns, estimated from its predictions alone.

A walk starts at a background row, and takes on the explained row's columns one at a time. Each column is credited
with the change that its step makes, so the credits of a walk sum to the difference between the two rows. The mean over
all background rows and all orders is the Shapley value. Every row takes the same walks, so its result depends on no
other row.
"""

from collections.abc import Callable, Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.schema import Schema

_SCORINGS_PER_ROW, _MIN_WALKS, _MAX_WALKS = 256, 8, 64
_MAX_CELLS = 1 << 21


def column_owners(schema: Schema) -> tuple[list[str], dict[str, np.ndarray]]:
    """The names of the user's columns, and for each input array, the column that each of its own columns came from."""
    columns = [column for column in schema.inputs if column.role != "clock"]  # A time of day is part of its date.
    owner = {name: index for index, one in enumerate(columns) for name in one.feature_names or [one.name]}
    owners = {name: np.zeros(schema.arrays[name].width, np.intp) for name in schema.input_arrays}
    for array, indices in owners.items():
        for name, slots in (schema.arrays[array].columns or {}).items():
            indices[slots] = owner[name]
    return [column.name for column in columns], owners


class Explainer:
    """Divides `value`, a number for each row, among the columns. A row's shares sum to its value less `base`."""

    def __init__(
        self, schema: Schema, value: Callable[[Arrays], np.ndarray], background: Arrays, walks: int | None = None
    ) -> None:
        self.columns, self._owners = column_owners(schema)
        self._value, self._background = value, {name: background[name] for name in self._owners}
        width = sum(map(len, self._owners.values()))
        self._rows_per_call = max(_MAX_CELLS // width, 1)
        self.block_rows = int(np.clip(self._rows_per_call // len(self.columns), 1, 512))
        walks = walks or int(np.clip(_SCORINGS_PER_ROW // len(self.columns), _MIN_WALKS, _MAX_WALKS))
        self.walks = walks + walks % 2
        self._background_values = value(self._background)
        self.base = float(self._background_values.mean())
        # Over the background itself, a column's exact values have a mean of 0. Whatever the walks give there is an
        # error, which comes from their few starting rows and is much the same for every row.
        self._error = self._mean_credits(self._background)[1].mean(0)

    def explain(self, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The values [rows] and the shares [rows, columns]."""
        values, credits = self._mean_credits({name: rows[name] for name in self._owners})
        return values, credits - self._error

    def _mean_credits(self, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        values, credits = self._value(rows), np.zeros((count_rows(rows), len(self.columns)))
        for first in range(0, len(values), self.block_rows):
            block = slice(first, first + self.block_rows)
            for start, order in self._walks():
                credits[block, order] += self._walk(take_rows(rows, block), values[block], start, order)
        return values, credits / self.walks

    def _walks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each order is followed by its reverse from the same row, which is exact for what pairs of columns do.

        The starting rows are spread evenly over the background's values.
        """
        random, pairs = np.random.default_rng(0), self.walks // 2
        ranked = np.argsort(self._background_values, kind="stable")
        for pair in range(pairs):
            start, order = int(ranked[int((pair + 0.5) * len(ranked) / pairs)]), random.permutation(len(self.columns))
            yield from ((start, order), (start, order[::-1]))

    def _walk(self, rows: Arrays, values: np.ndarray, start: int, order: np.ndarray) -> np.ndarray:
        """The change at each step [rows, steps]. A step that changes no input is not scored."""
        origin, steps = take_rows(self._background, start), np.argsort(order)
        step_of = {name: steps[owners] for name, owners in self._owners.items()}
        changes = np.zeros((len(values), len(order)), bool)
        for name, array in rows.items():
            row, slot = np.nonzero((array != origin[name]) & ~(np.isnan(array) & np.isnan(origin[name])))
            changes[row, step_of[name][slot]] = True
        done = changes.cumsum(1)
        # The value after each count of changes. The last change arrives at the row itself.
        reached = np.repeat(values[:, None], len(order) + 1, 1)
        reached[:, 0] = self._background_values[start]
        row, step = np.nonzero(changes & (done < done[:, -1:]))
        for first in range(0, len(row), self._rows_per_call):
            which, until = (part[first : first + self._rows_per_call] for part in (row, step))
            mixed = {name: np.where(step_of[name] <= until[:, None], rows[name][which], origin[name]) for name in rows}
            reached[which, done[which, until]] = self._value(mixed)
        return np.diff(np.take_along_axis(reached, done, 1), axis=1, prepend=reached[:, :1])
