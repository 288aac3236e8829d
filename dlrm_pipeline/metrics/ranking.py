"""How well the rows are ordered within each group, such as a user or a request: AUC, NDCG@k, recall@k and MRR.

Tied rows count as the mean over all their orders, so the order of the input never matters.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.metrics.definitions import Predictions
from dlrm_pipeline.metrics.intervals import NORMAL_QUANTILE


def group_aucs(predictions: Predictions, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's AUC, or NaN, and the weight of its clicked and of its other rows. `groups` numbers them from 0."""
    keys, levels = np.unique(
        groups.astype(np.int64) << 32 | predictions.probabilities.view(np.uint32), return_inverse=True
    )
    owner, clicked_weight = keys >> 32, predictions.weights * predictions.labels
    clicked = np.bincount(levels, clicked_weight)
    unclicked = np.bincount(levels, predictions.weights - clicked_weight)
    clicks, others = np.bincount(owner, clicked), np.bincount(owner, unclicked)
    below = np.cumsum(unclicked) - unclicked / 2 - (np.cumsum(others) - others)[owner]
    pairs = np.where((clicks > 0) & (others > 0), clicks * others, np.nan)
    return np.bincount(owner, clicked * below) / pairs, clicks, others


def ranking_metrics(
    scores: np.ndarray, gains: np.ndarray, groups: np.ndarray, cutoffs: Sequence[int]
) -> dict[str, np.ndarray]:
    """Each metric of each group. `groups` numbers them from 0, and each has a positive gain and no negative one."""
    best_gains = gains[np.lexsort((-gains, groups))]
    order = np.lexsort((-scores, groups))
    scores, gains, groups = scores[order], gains[order], groups[order]
    first_rows = np.flatnonzero(np.diff(groups, prepend=-1))
    ranks = np.arange(len(groups)) - first_rows[groups] + 1
    ties = np.cumsum((ranks == 1) | (scores != np.roll(scores, 1))) - 1
    mean_gains = (np.bincount(ties, gains) / np.bincount(ties))[ties]
    found = {}
    for k in cutoffs:
        discounts = (ranks <= k) / np.log2(ranks + 1)
        found[f"ndcg@{k}"] = np.bincount(groups, mean_gains * discounts) / np.bincount(groups, best_gains * discounts)
        found[f"recall@{k}"] = np.bincount(groups, mean_gains * (ranks <= k)) / np.bincount(groups, gains)
    chances = _chance_of_first_hit(gains == best_gains[first_rows][groups], groups, ties)
    return found | {"mrr": np.bincount(groups, chances / ranks)}


def _chance_of_first_hit(hits: np.ndarray, groups: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """For each place in the sorted rows, the chance that its group's first hit lands there."""
    sizes, counts = np.bincount(ties), np.bincount(ties[hits], minlength=ties[-1] + 1)
    first_tie = ties[hits][np.unique(groups[hits], return_index=True)[1]]
    after = np.cumsum(sizes)[ties] - 1 - np.arange(len(ties))
    possible = (ties == first_tie[groups]) & (after >= counts[ties] - 1)
    size, count, after = sizes[ties[possible]], counts[ties[possible]], after[possible]
    log_factorials = np.append(0, np.cumsum(np.log(np.arange(1, sizes.max() + 1))))

    def log_choices(total: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.asarray(log_factorials[total] - log_factorials[chosen] - log_factorials[total - chosen])

    # Of all ways to place the tie's hits, these put one here and the others after it.
    chances = np.zeros(len(ties))
    chances[possible] = np.exp(log_choices(after, count - 1) - log_choices(size, count))
    return chances


class _Mean:
    """A weighted mean over groups, with its interval."""

    def __init__(self) -> None:
        self.count, self.sums = 0, np.zeros(5)

    def add(self, values: np.ndarray, weights: Any = 1.0) -> None:
        weights = np.broadcast_to(weights, values.shape)
        weighted = weights * values
        self.count += len(values)
        self.sums += [weights.sum(), weighted.sum(), weights @ weights, weights @ weighted, weighted @ weighted]

    @property
    def value(self) -> float | None:
        return float(self.sums[1] / self.sums[0]) if self.count else None

    @property
    def margin(self) -> float | None:
        if self.count < 2:
            return None
        total, mean = self.sums[0], self.sums[1] / self.sums[0]
        variance = max(self.sums[2:] @ [mean**2, -2 * mean, 1], 0) * self.count / (self.count - 1)
        return float(NORMAL_QUANTILE * np.sqrt(variance) / total)


class GroupAccumulator:
    """One outcome's means over groups. All the rows of a group must be added in one call."""

    def __init__(self, is_regression: bool, cutoffs: Sequence[int]) -> None:
        """With no `cutoffs`, only the AUC is measured."""
        ranking = [f"{name}@{k}" for name in ("ndcg", "recall") for k in cutoffs] + (["mrr"] if cutoffs else [])
        self.is_regression, self.cutoffs = is_regression, cutoffs
        self._means = {name: _Mean() for name in ([] if is_regression else ["auc"]) + ranking}
        self._by_chance: dict[str, _Mean] = defaultdict(_Mean)
        self._counts = Counter[str]()

    def add(self, predictions: Predictions, keys: np.ndarray) -> None:
        """`keys` are equal for the rows of one group."""
        groups = np.unique(keys, return_inverse=True)[1]
        self._counts["all"] += int(groups.max(initial=-1)) + 1
        if not self.is_regression:
            aucs, clicks, others = group_aucs(predictions, groups)
            mixed = ~np.isnan(aucs)
            self._means["auc"].add(aucs[mixed], (clicks + others)[mixed])
        gains = predictions.labels.clip(0).astype(np.float64)
        ranked = (predictions.weights > 0) & (np.bincount(groups, gains * predictions.weights) > 0)[groups]
        if self.cutoffs and ranked.any():
            scores, groups = predictions.probabilities[ranked], np.unique(groups[ranked], return_inverse=True)[1]
            for means, order in ((self._means, scores), (self._by_chance, np.zeros_like(scores))):
                for name, values in ranking_metrics(order, gains[ranked], groups, self.cutoffs).items():
                    means[name].add(values)

    def result(self) -> dict[str, Any]:
        found: dict[str, Any] = {name: mean.value for name, mean in self._means.items()}
        if not self.is_regression:
            mixed = self._means["auc"].count
            found |= {"groups": mixed, "one_class_groups": self._counts["all"] - mixed}
            found |= {} if mixed else {"undefined": "every group has one class only"}
        if self.cutoffs:
            ranked = self._means["mrr"].count
            found |= {"ranked_groups": ranked, "groups_without_positive": self._counts["all"] - ranked}
        return found

    def margins(self) -> dict[str, float]:
        """Half the width of each mean's interval, with each group as one draw."""
        return {name: margin for name, mean in self._means.items() if (margin := mean.margin) is not None}

    def by_chance(self) -> dict[str, float | None]:
        """What a random order would score."""
        ranking = {name: self._by_chance[name].value for name in self._means if name != "auc"}
        return ({} if self.is_regression else {"auc": 0.5}) | ranking
