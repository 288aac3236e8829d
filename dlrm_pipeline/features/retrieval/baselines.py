"""What a two-tower model has to beat: the most popular items, and item-to-item neighbours."""

import numpy as np
import scipy.sparse

from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.features.retrieval.catalogue import Catalogue, Pasts
from dlrm_pipeline.storage.dataset import Data

# The neighbours are counted in at most so many training rows, each with so many of the items before it.
_MAX_ROWS, _WINDOW = 1_000_000, 20
_SHRINKAGE = 50
"""Added to each count. Without it, rare items that met by chance lead the lists, which costs much recall."""


def popular_items(catalogue: Catalogue, pasts: Pasts, k: int) -> np.ndarray:
    """[users, k], padded with 0."""
    popular = catalogue.by_popularity[: k + np.bincount(pasts.users).max(initial=0)]
    users, items = np.repeat(np.arange(len(pasts.histories)), len(popular)), np.tile(popular, len(pasts.histories))
    return _best_unseen(_matrix(catalogue.counts[items], users, items, len(pasts.histories), catalogue), pasts, k)


class Neighbours:
    """An item scores the sum of its cosines with a user's last items, of which the later count for more.

    The cosine of two items is how often they are near each other in a history, over the root of their counts' product.
    """

    def __init__(self, catalogue: Catalogue, data: Data) -> None:
        self.catalogue, history = catalogue, catalogue.history
        sparse = data.splits["train"].sample(_MAX_ROWS, in_runs=True)["sparse"]
        rows, earlier, _ = _last_items(sparse[:, history.items.slots])
        pairs = _matrix(np.ones(len(rows)), sparse[rows, history.candidate.start], earlier, len(catalogue), catalogue)
        scales = scipy.sparse.diags_array(catalogue.is_item / np.sqrt(catalogue.counts + _SHRINKAGE))
        self.cosines = (scales @ (pairs + pairs.T) @ scales).tocsr()

    def best(self, pasts: Pasts, k: int) -> np.ndarray:
        """[users, k]. Popular items follow where a user's items have too few neighbours."""
        users, items, ages = _last_items(pasts.histories)
        scores = _matrix((1.0 + ages) ** -0.5, users, items, len(pasts.histories), self.catalogue) @ self.cosines
        popular = popular_items(self.catalogue, pasts, k)
        users, places = np.nonzero(popular)
        fallback = _matrix(1e-12 / (1 + places), users, popular[users, places], len(popular), self.catalogue)
        return _best_unseen(scores + fallback, pasts, k)


def _last_items(histories: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the item and the age of each entry of the histories that is within the window."""
    is_item = histories >= FIRST_ID
    ages = is_item.sum(1, keepdims=True, dtype=np.int16) - is_item.cumsum(1, dtype=np.int16)
    rows, places = np.nonzero(is_item & (ages < _WINDOW))
    return rows, histories[rows, places], ages[rows, places]


def _matrix(
    values: np.ndarray, rows: np.ndarray, items: np.ndarray, height: int, catalogue: Catalogue
) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((values, (rows, items)), (height, len(catalogue)))


def _best_unseen(scores: scipy.sparse.csr_array, pasts: Pasts, k: int) -> np.ndarray:
    best = np.zeros((scores.shape[0], k), np.int64)
    seen = np.split(pasts.items, np.searchsorted(pasts.users, np.arange(1, len(best))))
    for user, own in enumerate(seen):
        span = slice(*scores.indptr[user : user + 2])
        values, most = -scores.data[span], min(k + len(own), span.stop - span.start)
        places = np.argpartition(values, most - 1)[:most] if most else np.empty(0, np.int64)
        ranked = scores.indices[span][places[np.argsort(values[places])]]
        items = ranked[~np.isin(ranked, own, kind="sort")][:k]
        best[user, : len(items)] = items
    return best
