"""What is kept of a stream of rows, in bounded memory: their metrics, and a random sample."""

from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.metrics.sampling import RandomSample
from dlrm_pipeline.schema import Schema

_SAMPLED_SCORES = 1 << 20


class ScoreCollector:
    """The metrics of labelled rows, and the scores of up to a million of them."""

    def __init__(self, schema: Schema) -> None:
        self.outcomes, self.rows = schema.outcomes, 0
        self._accumulator, self._sample = OutcomeAccumulator(schema.outcomes), RandomSample(_SAMPLED_SCORES)

    def add(self, predictions: np.ndarray, rows: Arrays) -> None:
        scores = Scores.of(self.outcomes, predictions, rows)
        self.rows += scores.rows
        self._accumulator.add(scores)
        self._sample.add({"table": scores.table.T})

    def result(self) -> tuple[dict[str, Any], Scores]:
        """Some rows must have been added."""
        return self._accumulator.result(), Scores(self.outcomes, np.ascontiguousarray(self._sample.rows()["table"].T))
