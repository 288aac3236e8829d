"""Shapley values of a model's input columns, estimated from its predictions alone.

A walk starts at a background row, and takes on the explained row's columns one at a time. Each column is credited
with the change that its step makes, so the credits of a walk sum to the difference between the two rows. The mean over
all background rows and all orders is the Shapley value. Every row takes the same walks, so its result depends on no
other row.
"""

from collections.abc import Callable, Iterator

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.columns.schema import Schema

_SCORINGS_PER_ROW, _MIN_WALKS, _MAX_WALKS = 256, 8, 64


class Explainer:
    """Divides `value`, a number for each row, among the columns. A row's shares sum to its value less `base`."""

    def __init__(
        self, schema: Schema, value: Callable[[Arrays], np.ndarray], background: Arrays, walks: int | None = None
    ) -> None:
        self._places, self._value = list(schema.places.values()), value
        self._background = {name: background[name] for name in schema.input_arrays}
        self._background_values = value(self._background)
        self.base = float(self._background_values.mean())
        walks = walks or int(np.clip(_SCORINGS_PER_ROW // len(self._places), _MIN_WALKS, _MAX_WALKS))
        self._pairs = -(-walks // 2)
        # Over the background itself, a column's exact values have a mean of 0. Whatever the walks give there is an
        # error, which comes from their few starting rows and is much the same for every row.
        self._error = self._mean_credits(self._background, self._background_values).mean(0)

    def explain(self, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The values [rows] and the shares [rows, columns]."""
        values = self._value(rows)
        return values, self._mean_credits(rows, values) - self._error

    def _mean_credits(self, rows: Arrays, values: np.ndarray) -> np.ndarray:
        credits = np.zeros((len(values), len(self._places)))
        for start, order in self._walks():
            mixed = take_rows(self._background, np.full(len(values), start))
            reached = np.full(len(values), self._background_values[start])
            for column in order[:-1]:
                if (changed := self._take_on(mixed, rows, column)).any():
                    found = self._value(take_rows(mixed, changed))
                    credits[changed, column] += found - reached[changed]
                    reached[changed] = found
            credits[:, order[-1]] += values - reached  # The last step arrives at the row itself.
        return credits / (2 * self._pairs)

    def _walks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each order is followed by its reverse from the same row, which is exact for what pairs of columns do.

        The starting rows are spread evenly over the background's values.
        """
        random, ranked = np.random.default_rng(0), np.argsort(self._background_values, kind="stable")
        for pair in range(self._pairs):
            start, order = ranked[int((pair + 0.5) * len(ranked) / self._pairs)], random.permutation(len(self._places))
            yield from ((start, order), (start, order[::-1]))

    def _take_on(self, mixed: Arrays, rows: Arrays, column: int) -> np.ndarray:
        """Copy a column of `rows` into `mixed`. Returns whether that changed each row."""
        array, slots = self._places[column]
        old, new = mixed[array][:, slots], rows[array][:, slots]
        changed = ((old != new) & ~(np.isnan(old) & np.isnan(new))).any(1)
        old[:] = new
        return np.asarray(changed)
