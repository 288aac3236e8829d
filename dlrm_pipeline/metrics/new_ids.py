"""Metrics of the rows that have a new id, apart from the rest. A model knows least about those rows."""

from typing import Any

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.metrics.metrics import describe_metrics
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.schema import RARE_ID, Schema

PARTS = {"new_ids": "with a new id", "known_ids": "with no new id"}
"""The name of each part of the rows in metrics.json, and its words."""
_MIN_ROWS = 30


class NewIdAccumulator:
    """An id is new if the vocabulary lacks it: no training row had it, or too few did."""

    def __init__(self, schema: Schema) -> None:
        categories = {column.name for column in schema.having("categorical")}
        self.slots = [feature.start for feature in schema.features if feature.name in categories]
        self.parts = {name: OutcomeAccumulator(schema.outcomes) for name in PARTS}

    def add(self, scores: Scores, rows: Arrays) -> None:
        is_new = (rows["sparse"][:, self.slots] == RARE_ID).any(axis=1)
        for part, own in zip(self.parts.values(), (is_new, ~is_new), strict=True):
            part.add(scores.take(own))

    def result(self) -> dict[str, dict[str, Any]]:
        """Empty unless both parts have enough rows to tell."""
        metrics = {name: part.result() for name, part in self.parts.items()}
        return metrics if min(own["rows"] for own in metrics.values()) >= _MIN_ROWS else {}


def describe_parts(metrics: dict[str, Any]) -> list[str]:
    """A line for each part that is among `metrics`."""
    return [
        f"{metrics[name]['rows']:,} rows {words}: {describe_metrics(metrics[name])}"
        for name, words in PARTS.items()
        if name in metrics
    ]
