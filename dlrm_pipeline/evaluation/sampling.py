"""What is kept of a stream of rows, in bounded memory: their metrics, and a random sample."""

from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.schema import Schema

_SAMPLED_SCORES = 1 << 20


class RowSample:
    """Holds every row up to `size`, and beyond that a uniform sample of that size, in the order of the stream.

    Each row draws a number, and the lowest are kept. So two streams of the same length keep the same rows, however
    they are cut into blocks.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._random, self._highest = np.random.default_rng(0), 1.0
        self._parts: list[Arrays] = []
        self._draws: list[np.ndarray] = []

    def add(self, rows: Arrays) -> None:
        draws = self._random.random(count_rows(rows))
        kept = np.flatnonzero(draws <= self._highest)
        self._parts.append(take_rows(rows, kept))
        self._draws.append(draws[kept])
        if sum(map(len, self._draws)) > 2 * self.size:
            self._trim()

    def _trim(self) -> None:
        rows, draws = concatenate_rows(self._parts), np.concatenate(self._draws)
        if len(draws) > self.size:
            self._highest = float(np.partition(draws, self.size - 1)[self.size - 1])
            rows, draws = take_rows(rows, draws <= self._highest), draws[draws <= self._highest]
        self._parts, self._draws = [rows], [draws]

    def rows(self) -> Arrays:
        """Some rows must have been added."""
        self._trim()
        return self._parts[0]


class ScoreCollector:
    """The metrics of labelled rows, and the scores of up to a million of them."""

    def __init__(self, schema: Schema) -> None:
        self.outcomes, self.rows = schema.outcomes, 0
        self._accumulator, self._sample = OutcomeAccumulator(schema.outcomes), RowSample(_SAMPLED_SCORES)

    def add(self, predictions: np.ndarray, rows: Arrays) -> None:
        scores = Scores.of(self.outcomes, predictions, rows)
        self.rows += scores.rows
        self._accumulator.add(scores)
        self._sample.add({"table": scores.table.T})

    def result(self) -> tuple[dict[str, Any], Scores]:
        """Some rows must have been added."""
        return self._accumulator.result(), Scores(self.outcomes, np.ascontiguousarray(self._sample.rows()["table"].T))
