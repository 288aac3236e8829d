"""One rank's part of each batch.

A batch holds the same rows for any count of ranks. They are handed out by their place in the unshuffled window, so a
rank's rows all come from one part of the window, and it never touches the pages of the other parts.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from dlrm_pipeline.backends.cuda.feeds import upload
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors, cast_batch, to_device, to_tensors
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import FEED_IDS, Feed, Feeds
from dlrm_pipeline.loading.order import EpochOrder, as_array, sort
from dlrm_pipeline.training.validation import local_rows


class LocalRows(NamedTuple):
    """Which rows of a batch one rank takes."""

    positions: np.ndarray
    """Their numbers within the batch. There may be none."""
    batch_rows: int
    """The rows of all ranks together."""


class LocalBatch(Tensors):
    """A rank's own rows, then copies of a row as padding, so that the tensors of all ranks have the same shape."""

    def __init__(self, tensors: Tensors, local: LocalRows) -> None:
        super().__init__(tensors)
        self.local = local


OwnRows = tuple[np.ndarray, LocalRows]
"""The stored rows that a rank gathers for a batch, padding included, and where they are in the batch."""


def epoch_local_rows(
    dataset: ClickDataset, epoch: EpochOrder, batch_size: int, start: int, rank: int, ranks: int
) -> Iterator[OwnRows]:
    """For each batch from the position `start` on. The sorting is done on the epoch's device, if it has one.

    They are worked out a window ahead, so that the system can read their blocks in the meantime.
    """
    current: list[OwnRows] = []
    for chunk in epoch.unshuffled_positions(max(order.WINDOW_ROWS // batch_size, 1) * batch_size, start):
        whole = len(chunk) // batch_size * batch_size
        following = _local_rows_of(chunk[:whole].reshape(-1, batch_size), epoch, rank, ranks) if whole else []
        following += _local_rows_of(chunk[None, whole:], epoch, rank, ranks) if whole < len(chunk) else []
        if epoch.rows > order.WINDOW_ROWS:
            blocks = np.flatnonzero(np.bincount(np.concatenate([rows for rows, _ in following]) // order.BLOCK_ROWS))
            firsts = (blocks * order.BLOCK_ROWS).tolist()
            dataset.read_ahead([(first, min(first + order.BLOCK_ROWS, epoch.rows)) for first in firsts])
        yield from current
        current = following
    yield from current


def _local_rows_of(batches: Any, epoch: EpochOrder, rank: int, ranks: int) -> list[OwnRows]:
    """`batches` holds unshuffled positions [batches, rows]."""
    count, rows = batches.shape
    size = local_rows(rows, ranks)
    # With each row's number in the low bits a plain sort will do, which is several times faster than argsort.
    by_place = sort(batches % order.WINDOW_ROWS << 32 | epoch.arange(0, rows))
    padded = by_place[:, epoch.arange(rank * size, (rank + 1) * size).clip(max=rows - 1)] & 0xFFFFFFFF
    stored = epoch.rows_at(as_array(batches[epoch.arange(0, count)[:, None], padded]))
    positions = as_array(padded)[:, : max(rows - rank * size, 0)]
    return [(own, LocalRows(numbers, rows)) for own, numbers in zip(stored, positions, strict=True)]


@dataclass(frozen=True)
class RankFeeds(Feeds):
    rank: int = 0
    ranks: int = 1

    def example(self, device: torch.device) -> Tensors:
        rows = min(self.batch_size, len(self.dataset))
        in_order = EpochOrder(rows, self.seed, 0, shuffle=False)
        own, local = next(epoch_local_rows(self.dataset, in_order, rows, 0, self.rank, self.ranks))
        return LocalBatch(to_device(to_tensors(self.dataset.stored.take(own), FEED_IDS), device), local)

    def fastest(self, device: torch.device, workers: int = 0) -> Feed:
        """One rank's part of each batch. It is gathered on the host, so no other row is read or sent to the device."""
        pending: deque[LocalRows] = deque()

        def own_rows() -> Iterator[np.ndarray]:
            for rows, local in _on_side_stream(self._own_rows(device if device.type == "cuda" else None), device):
                pending.append(local)
                yield rows

        gathered, most = self._gathered(own_rows(), workers), local_rows(self.batch_size, self.ranks)
        if device.type == "cpu":
            yield from (LocalBatch(to_tensors(arrays, FEED_IDS), pending.popleft()) for arrays in gathered)
        else:
            with closing(upload(([arrays] for arrays in gathered), self.dataset.stored, most, device)) as uploaded:
                yield from (LocalBatch(cast_batch(batch, FEED_IDS), pending.popleft()) for batch in uploaded)

    def _own_rows(self, device: torch.device | None) -> Iterator[OwnRows]:
        """Every rank must put all rows in order. On the host, that would soon cost more than gathering its own."""
        for epoch, start in self._epochs(device):
            yield from epoch_local_rows(self.dataset, epoch, self.batch_size, start, self.rank, self.ranks)


def _on_side_stream(items: Iterator[OwnRows], device: torch.device) -> Iterator[OwnRows]:
    """Endless items, made on a stream of their own, so that reading them from a GPU does not wait for the steps."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    while True:
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            item = next(items)
        yield item
