"""Metrics with their intervals, for rows that arrive in blocks and whose count is not known beforehand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlrm_pipeline.metrics.intervals import task_margins
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores, nest
from dlrm_pipeline.metrics.sampling import RandomSample
from dlrm_pipeline.schema import Outcome

_ROWS_FOR_INTERVALS = 1 << 19


class Measured(NamedTuple):
    metrics: dict[str, Any]
    """Laid out as a split's are in metrics.json."""
    margins: dict[str, Any]
    """Half the width of each metric's 95% interval, in the same layout."""


class IntervalAccumulator:
    """The metrics are of all rows, and the intervals are worked out from a sample."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes, self.rows = tuple(outcomes), 0
        self._accumulator, self._sample = OutcomeAccumulator(outcomes), RandomSample(_ROWS_FOR_INTERVALS)

    def add(self, scores: Scores) -> None:
        self.rows += scores.rows
        self._accumulator.add(scores)
        self._sample.add({"scores": scores.table.T})

    def result(self) -> Measured:
        metrics, sampled = self._accumulator.result(), self._sample.rows()
        sample = Scores.join(self.outcomes, [Scores(self.outcomes, table.T) for table in sampled.values()])
        return Measured(metrics, nest(task_margins(sample, metrics)))
