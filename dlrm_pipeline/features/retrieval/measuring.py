"""Recall and NDCG at 10 over the whole catalogue. Each held-out row is one question, asked just before its time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlrm_pipeline.features.retrieval.catalogue import Catalogue, Pasts
from dlrm_pipeline.features.retrieval.preprocessing import held_out_events
from dlrm_pipeline.features.retrieval.recommender import Recommender
from dlrm_pipeline.features.retrieval.search import USERS_AT_ONCE
from dlrm_pipeline.metrics.collector import Scored
from dlrm_pipeline.metrics.definitions import format_metric
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.validation import HeldOutRows, ModelScorer, Objective
from dlrm_pipeline.training.world import World

K = 10
RECALL, NDCG = f"recall_at_{K}", f"ndcg_at_{K}"
Method = Callable[[Pasts], np.ndarray]
"""Gives the numbers [users, up to K] of the items to recommend, with 0 for none."""
_VALIDATION_ROWS, _MAX_VALIDATION_SCORES = 10_000, 1 << 29
# With fewer hits than this, the best of several validations is a matter of luck, so the last weights are kept.
_MIN_HITS = 100


def sampled_events(data: Data, split: str, most: int) -> np.ndarray:
    events = held_out_events(data.encoder, split)
    return np.asarray(events[np.sort(np.random.default_rng(0).permutation(len(events))[:most])])


def ranks_of(method: Method, catalogue: Catalogue, events: np.ndarray) -> np.ndarray:
    """The place of each event's item from 1, or infinity for a miss. An item that its user had already gets NaN."""
    ranks = np.full(len(events), np.inf)
    for start in range(0, len(events), USERS_AT_ONCE):
        block, own = events[start : start + USERS_AT_ONCE], ranks[start : start + USERS_AT_ONCE]
        pasts, items = catalogue.pasts(block["user"], block["seconds"]), catalogue.numbers(block["item"])
        rows, places = np.nonzero((method(pasts) == items[:, None]) & (items[:, None] > 0))
        own[rows] = places + 1
        own[pasts.users[pasts.items == items[pasts.users]]] = np.nan
    return ranks


def measure(ranks: np.ndarray) -> dict[str, Any]:
    """Recommendations leave out what a user has, so the rows that repeat an item are only counted."""
    known = ranks[~np.isnan(ranks)]
    gains = {RECALL: known <= K, NDCG: 1 / np.log2(1 + known)}
    means = {name: float(values.mean()) if len(known) else None for name, values in gains.items()}
    return {"rows": len(known), "repeats": len(ranks) - len(known), **means}


class RankingObjective(Objective):
    further_metrics = (RECALL, NDCG)

    def describe(self, metrics: dict[str, Any]) -> str:
        return f"recall@{K} {format_metric(metrics[RECALL])}, NDCG@{K} {format_metric(metrics[NDCG])}"

    def loss(self, metrics: dict[str, Any]) -> float | None:
        return 1 - metrics[NDCG] if metrics["rows"] else None

    def can_judge(self, metrics: dict[str, Any]) -> bool:
        return bool(metrics["rows"] * metrics[RECALL] >= _MIN_HITS)


class HeldOutEvents(HeldOutRows):
    """It searches for a sample of the events, so that a validation takes a small part of an epoch."""

    def __init__(self, data: Data, world: World, catalogue: Catalogue) -> None:
        super().__init__(data, world)
        self.catalogue = catalogue

    def score(self, scorer: ModelScorer, split: str, before_block: Callable[[], None] | None = None) -> Scored:
        def recommended(pasts: Pasts) -> np.ndarray:
            if before_block:
                before_block()
            return recommender.best(pasts, K)[1]

        events = sampled_events(self.data, split, min(_VALIDATION_ROWS, _MAX_VALIDATION_SCORES // len(self.catalogue)))
        recommender = Recommender(scorer.model, self.catalogue)
        no_scores = Scores(self.outcomes, np.empty((3, 0), np.float32))
        return Scored(measure(ranks_of(recommended, self.catalogue, events)), no_scores)

    def some_scores(self, scorer: ModelScorer) -> np.ndarray:
        return Recommender(scorer.model, self.catalogue).items[:, 0].cpu().numpy()

    def objective(self, recipe: Recipe) -> Objective:
        return RankingObjective(())
