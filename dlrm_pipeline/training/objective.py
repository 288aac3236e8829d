"""The validation loss: the one number for all outcomes that early stopping, the search and ensembles go by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.metrics.metrics import measure
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores


@dataclass(frozen=True)
class Objective:
    """The weighted sum of each label's log loss and of half of each amount's unexplained share of variance.

    As in training, an outcome counts in proportion to the rows that have it. One that is given another is judged on
    the rows where that holds, where its empty cells do not favour low predictions. For one label, this is its log loss.
    """

    task_weights: Sequence[float]
    """Empty for all 1."""

    def loss(self, metrics: dict[str, Any]) -> float | None:
        """From the metrics of a split. None if there are no rows."""
        terms = [
            weight * (own["rows"] / metrics["rows"]) * loss
            for weight, own in self._weighted(metrics)
            if (loss := _loss_of(own)) is not None
        ]
        return sum(terms) if terms else None

    def can_judge(self, metrics: dict[str, Any]) -> bool:
        """Where no outcome varies, the loss would favour whichever weights are most biased towards the one value."""
        return any(weight and own.get("auc", own.get("r2")) is not None for weight, own in self._weighted(metrics))

    def loss_of_scores(self, scores: Scores) -> float:
        """As `loss`, without the ranking that a label's other metrics need."""
        total = 0.0
        for task in (task for task in scores.tasks if task.is_conditional or task.condition is None):
            found = scores.predictions(task)
            loss = _loss_of(measure(found)) if task.is_amount else found.mean_loss()
            total += self._weight(task.index) * (len(found.labels) / scores.rows) * (loss or 0.0)
        return total

    def _weight(self, number: int) -> float:
        return self.task_weights[number] if self.task_weights else 1.0

    def _weighted(self, metrics: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
        each = [metrics, *metrics.get("outcomes", {}).values()]
        return [(self._weight(number), own.get("given", own)) for number, own in enumerate(each)]


def _loss_of(own: dict[str, Any]) -> float | None:
    if "r2" in own:
        return None if own["r2"] is None else float(1 - own["r2"]) / 2
    return None if own["logloss"] is None else float(own["logloss"])


def measure_scores(scores: Scores) -> dict[str, Any]:
    accumulator = OutcomeAccumulator(scores.outcomes)
    accumulator.add(scores)
    return accumulator.result()
