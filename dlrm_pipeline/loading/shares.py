"""One rank's share of each batch, and of the held-out rows.

A batch holds the same rows for any count of ranks. They are handed out by their place in the unshuffled window, so a
rank's rows all come from one part of the window, and it never touches the pages of the other parts.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.storage.stored_split import Split


class Share(NamedTuple):
    """Which rows of a batch one rank takes."""

    positions: np.ndarray
    """Their numbers within the batch. There may be none."""
    batch_rows: int
    """The rows of all ranks together."""


class LocalBatch(Tensors):
    """A rank's own rows, then copies of a row as padding, so that the tensors of all ranks have the same shape."""

    def __init__(self, tensors: Tensors, share: Share) -> None:
        super().__init__(tensors)
        self.share = share


def local_rows(rows: int, ranks: int) -> int:
    """The most rows that a rank takes."""
    return -(-rows // ranks)


def epoch_shares(
    dataset: ClickDataset, epoch: EpochOrder, batch_size: int, first_batch: int, rank: int, ranks: int
) -> Iterator[tuple[np.ndarray, Share]]:
    """For each batch, the stored rows that a rank gathers, padding included, and its share.

    They are worked out a window ahead, so that the system can read their blocks in the meantime.
    """
    shares = (_share_of(batch, epoch, rank, ranks) for batch in epoch.unshuffled_positions(batch_size, first_batch))
    current: list[tuple[np.ndarray, Share]] = []
    while following := list(itertools.islice(shares, max(order.WINDOW_ROWS // batch_size, 1))):
        if epoch.rows > order.WINDOW_ROWS:
            blocks = np.flatnonzero(np.bincount(np.concatenate([rows for rows, _ in following]) // order.BLOCK_ROWS))
            starts = (blocks * order.BLOCK_ROWS).tolist()
            dataset.read_ahead([(start, min(start + order.BLOCK_ROWS, epoch.rows)) for start in starts])
        yield from current
        current = following
    yield from current


def _share_of(batch: np.ndarray, epoch: EpochOrder, rank: int, ranks: int) -> tuple[np.ndarray, Share]:
    size = local_rows(len(batch), ranks)
    # With each row's number in the low bits a plain sort will do, which is several times faster than argsort.
    by_place = np.sort(batch % order.WINDOW_ROWS << 32 | np.arange(len(batch)))
    padded = by_place.take(np.arange(rank * size, (rank + 1) * size), mode="clip") & 0xFFFFFFFF
    return epoch.rows_at(batch[padded]), Share(padded[: max(len(batch) - rank * size, 0)], len(batch))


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
