"""Scoring the validation and test rows during a run, and the one loss by which the best weights are chosen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.metrics.collector import ScoreCollector, Scored
from dlrm_pipeline.metrics.definitions import describe_metrics, measure
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.split import Split
from dlrm_pipeline.training.world import World

_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class ModelScorer:
    """Gives float32 predictions [rows, K]. All ranks must call it together, with equally many rows."""

    model: ClickModel
    lookups: Sequence[Lookup]

    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        with inference.evaluating(self.model):
            return inference.predictions(self.model, arrays, self.lookups)

    def score_tensors(self, batch: Tensors) -> Tensor:
        with inference.evaluating(self.model):
            return inference.predictions_on_device(self.model, batch, self.lookups)


class LocalSplit(Split):
    """One rank's stretch of a split. All ranks have equally many rows, so the last ones begin with `repeated` rows
    that belong to the rank before."""

    def __init__(self, whole: Split, rank: int, ranks: int) -> None:
        size = local_rows(whole.rows, ranks)
        self.whole, self.start = whole, min(rank * size, whole.rows - size)
        self.repeated = min(rank * size - self.start, size)
        super().__init__(take_rows(whole.arrays, slice(self.start, self.start + size)))

    def take(self, rows: np.ndarray) -> Arrays:
        return self.whole.take(rows + self.start)

    def view(self, start: int, stop: int) -> Arrays:
        return self.whole.view(start + self.start, stop + self.start)


def local_rows(rows: int, ranks: int) -> int:
    """The most rows that a rank takes."""
    return -(-rows // ranks)


class HeldOutRows:
    """Each rank reads and scores a stretch of its own."""

    def __init__(self, data: Data, world: World) -> None:
        self.data, self.world, self.outcomes = data, world, data.schema.outcomes

    def score(self, scorer: ModelScorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        """`before_block` may raise, to abandon the scoring."""
        own = LocalSplit(self.data.splits[split], self.world.rank, self.world.size)
        collector = ScoreCollector(self.outcomes, own.whole.rows, own.start + own.repeated)
        for block, counted in self._walk(own, own.blocks(_BLOCK_ROWS), before_block):
            collector.add(Scores.of(self.outcomes, scorer.score_arrays(block)[counted], take_rows(block, counted)))
        return self._merged(collector)

    def some_scores(self, scorer: ModelScorer) -> np.ndarray:
        """Those of a few training rows."""
        return scorer.score_arrays(self.data.splits["train"].view(0, min(self.data.rows["train"], 1024)))

    def objective(self, recipe: Recipe) -> "Objective":
        return Objective(recipe.task_weights)

    def _walk(
        self, own: LocalSplit, blocks: Iterator[Any], before_block: Callable[[], None] | None
    ) -> Iterator[tuple[Any, slice]]:
        """Each block, and the rows of it that no other rank counts."""
        done = 0
        for block in blocks:
            if before_block:
                before_block()
            yield block, slice(max(own.repeated - done, 0), None)
            done += count_rows(block)

    def _merged(self, collector: ScoreCollector) -> Scored:
        """Every rank adds the same parts in the same order, and so takes the same decisions."""
        merged, *others = self.world.all_gather_object(collector)
        for other in others:
            merged.merge(other)
        scored: Scored = merged.result()
        return scored


@dataclass(frozen=True)
class Objective:
    """The weighted sum of each label's log loss and of half of each target's unexplained share of variance.

    As in training, an outcome counts in proportion to the rows that have it. One that is given another is judged on
    the rows where that holds, where its empty cells do not favour low predictions. For one label, this is its log loss.
    """

    task_weights: Sequence[float]
    """Empty for all 1."""
    further_metrics: ClassVar[tuple[str, ...]] = ()
    """Those that a run's history holds, beside the usual ones."""

    def describe(self, metrics: dict[str, Any]) -> str:
        return describe_metrics(metrics)

    def loss(self, metrics: dict[str, Any]) -> float | None:
        """The loss for the metrics of a split, or None if it has no rows."""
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
            loss = _loss_of(measure(found)) if task.is_regression else found.mean_loss()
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
