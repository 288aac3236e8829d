"""One rank's share of each batch, and of the held-out rows.

A batch holds the same rows for any count of ranks. They are handed out by their place in the unshuffled window, so a
rank's rows all come from one part of the window, and it never touches the pages of the other parts.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.order import EpochOrder, as_array, sort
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


OwnRows = tuple[np.ndarray, Share]
"""The stored rows that a rank gathers for a batch, padding included, and its share."""


def epoch_shares(
    dataset: ClickDataset, epoch: EpochOrder, batch_size: int, start: int, rank: int, ranks: int
) -> Iterator[OwnRows]:
    """For each batch from the position `start` on. The sorting is done on the epoch's device, if it has one.

    They are worked out a window ahead, so that the system can read their blocks in the meantime.
    """
    current: list[OwnRows] = []
    for chunk in epoch.unshuffled_positions(max(order.WINDOW_ROWS // batch_size, 1) * batch_size, start):
        whole = len(chunk) // batch_size * batch_size
        following = _shares_of(chunk[:whole].reshape(-1, batch_size), epoch, rank, ranks) if whole else []
        following += _shares_of(chunk[None, whole:], epoch, rank, ranks) if whole < len(chunk) else []
        if epoch.rows > order.WINDOW_ROWS:
            blocks = np.flatnonzero(np.bincount(np.concatenate([rows for rows, _ in following]) // order.BLOCK_ROWS))
            firsts = (blocks * order.BLOCK_ROWS).tolist()
            dataset.read_ahead([(first, min(first + order.BLOCK_ROWS, epoch.rows)) for first in firsts])
        yield from current
        current = following
    yield from current


def _shares_of(batches: Any, epoch: EpochOrder, rank: int, ranks: int) -> list[OwnRows]:
    """`batches` holds unshuffled positions [batches, rows]."""
    count, rows = batches.shape
    size = local_rows(rows, ranks)
    # With each row's number in the low bits a plain sort will do, which is several times faster than argsort.
    by_place = sort(batches % order.WINDOW_ROWS << 32 | epoch.arange(0, rows))
    padded = by_place[:, epoch.arange(rank * size, (rank + 1) * size).clip(max=rows - 1)] & 0xFFFFFFFF
    stored = epoch.rows_at(as_array(batches[epoch.arange(0, count)[:, None], padded]))
    positions = as_array(padded)[:, : max(rows - rank * size, 0)]
    return [(own, Share(numbers, rows)) for own, numbers in zip(stored, positions, strict=True)]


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
