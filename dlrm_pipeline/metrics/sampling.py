"""A seeded random sample of rows that arrive in blocks."""

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows


class RandomSample:
    """At most `most` rows, in their order. Which ones does not depend on how the rows were cut into blocks."""

    def __init__(self, most: int) -> None:
        self.most, self._random = most, np.random.default_rng(0)
        self._parts: list[Arrays] = []
        # Each row draws a number, and those with the lowest are kept.
        self._draws, self._limit = [np.zeros(0)], 1.0

    def add(self, rows: Arrays) -> None:
        draws = self._random.random(count_rows(rows))
        if (kept := draws < self._limit).any():
            self._parts.append(take_rows(rows, kept))
            self._draws.append(draws[kept])
            if sum(map(len, self._draws)) > 2 * self.most:
                self._trim()

    def rows(self) -> Arrays:
        """Empty if none were added."""
        self._trim()
        return self._parts[0] if self._parts else {}

    def _trim(self) -> None:
        draws = np.concatenate(self._draws)
        if len(draws) > self.most:
            self._limit = np.partition(draws, self.most)[self.most]
        if self._parts:
            kept = draws < self._limit
            self._parts, self._draws = [take_rows(concatenate_rows(self._parts), kept)], [draws[kept]]
