"""Endless batches on the training device, from any step on. Every feed gives the same ones, with int32 ids.

Rows are gathered a chunk of several batches at a time, and a batch is a view of its chunk. A small batch thus costs
a few microseconds.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches, to_device, to_tensors
from dlrm_pipeline.loading.dataset import ClickDataset, GatheredRows
from dlrm_pipeline.loading.loader import EpochBatches, cycle, ignore_signals_in_worker, make_loader
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.loading.shares import LocalBatch, OwnRows, Share, epoch_shares, local_rows
from dlrm_pipeline.loading.upload import rows_within, upload, upload_whole

Feed = Generator[Tensors, None, None]
FEED_IDS = torch.int32
_CHUNK_BYTES = 1 << 20
_MAX_WINDOW_BYTES = 256 << 20
_DEVICE_SHARE_FOR_DATA = 0.4


@dataclass(frozen=True)
class Feeds:
    """The ways to get one sequence of batches."""

    dataset: ClickDataset
    batch_size: int
    seed: int
    first_step: int = 0
    rank: int = 0
    ranks: int = 1

    def example(self, device: torch.device) -> Tensors:
        """A batch of the usual size, to try steps on."""
        stored, rows = self.dataset.stored, min(self.batch_size, len(self.dataset))
        if self.ranks == 1:
            return to_device(to_tensors(stored.take(np.arange(rows)), FEED_IDS), device)
        in_order = EpochOrder(rows, self.seed, 0, shuffle=False)
        own, share = next(epoch_shares(self.dataset, in_order, rows, 0, self.rank, self.ranks))
        return LocalBatch(to_device(to_tensors(stored.take(own), FEED_IDS), device), share)

    def fastest(self, device: torch.device, free_memory: int | None, workers: int = 0) -> Feed:
        """`free_memory` is that of a GPU which has its own."""
        if self.ranks > 1:
            return self.local_batches(device, workers)
        if device.type == "cpu":
            return self.on_host(workers)
        if free_memory is None or workers:
            return self.gathered_on_host(device, workers)
        stored = self.dataset.stored
        if stored.nbytes < _DEVICE_SHARE_FOR_DATA * free_memory:
            return self.resident(device)
        if rows_within(stored, _MAX_WINDOW_BYTES) >= order.WINDOW_ROWS:
            return self.by_window(device)
        return self.gathered_on_host(device)

    def on_host(self, workers: int = 0) -> Feed:
        """It starts no thread, which would take a core from the step."""
        yield from self._from_chunks(to_tensors(arrays, FEED_IDS) for arrays in self._host_chunks(workers))

    def gathered_on_host(self, device: torch.device, workers: int = 0) -> Feed:
        chunks = ([arrays] for arrays in self._host_chunks(workers))
        with closing(upload(chunks, self.dataset.stored, self._chunk_rows, device)) as uploaded:
            yield from self._from_chunks(cast_batch(chunk, FEED_IDS) for chunk in uploaded)

    def resident(self, device: torch.device) -> Feed:
        """The arrays live on the device, and are shuffled and gathered there."""
        stored, size = upload_whole(self.dataset.stored, device), self._chunk_rows
        chunks = (rows for epoch, start in self._epochs(device) for rows in epoch.batches(size, start // size))
        yield from self._from_chunks(cast_batch(_take(stored, rows), FEED_IDS) for rows in chunks)

    def by_window(self, device: torch.device) -> Feed:
        """The host only copies each window's blocks, in order. The device shuffles and gathers the window's rows."""
        with closing(upload(self._host_windows(), self.dataset.stored, order.WINDOW_ROWS, device)) as uploaded:
            for epoch, start in self._epochs(device):
                shuffled = (
                    _take(next(uploaded), epoch.permutation(number)[max(start - number * order.WINDOW_ROWS, 0) :])
                    for number in epoch.windows(start)
                )
                yield from _regrouped((cast_batch(window, FEED_IDS) for window in shuffled), self.batch_size)

    def local_batches(self, device: torch.device, workers: int = 0) -> Feed:
        """One rank's share of each batch. It is gathered on the host, so no other row is read or sent to the device."""
        shares: deque[Share] = deque()

        def own_rows() -> Iterator[np.ndarray]:
            for rows, share in _on_side_stream(self._own_rows(device if device.type == "cuda" else None), device):
                shares.append(share)
                yield rows

        gathered, most = self._gathered(own_rows(), workers), local_rows(self.batch_size, self.ranks)
        if device.type == "cpu":
            yield from (LocalBatch(to_tensors(arrays, FEED_IDS), shares.popleft()) for arrays in gathered)
        else:
            with closing(upload(([arrays] for arrays in gathered), self.dataset.stored, most, device)) as uploaded:
                yield from (LocalBatch(cast_batch(batch, FEED_IDS), shares.popleft()) for batch in uploaded)

    def _own_rows(self, device: torch.device | None) -> Iterator[OwnRows]:
        """Every rank must put all rows in order. On the host, that would soon cost more than gathering its own."""
        for epoch, start in self._epochs(device):
            yield from epoch_shares(self.dataset, epoch, self.batch_size, start, self.rank, self.ranks)

    @property
    def _chunk_rows(self) -> int:
        return max(rows_within(self.dataset.stored, _CHUNK_BYTES) // self.batch_size, 1) * self.batch_size

    @property
    def _position(self) -> tuple[int, int]:
        """The first epoch, and how many of its rows are already done."""
        epoch, batches = divmod(self.first_step, -(-len(self.dataset) // self.batch_size))
        return epoch, batches * self.batch_size

    def _epochs(self, device: torch.device | None) -> Iterator[tuple[EpochOrder, int]]:
        """Each epoch's order, and the position in it to start from."""
        first, start = self._position
        for epoch in itertools.count(first):
            rows, shuffle = len(self.dataset), self.dataset.shuffles
            yield EpochOrder(rows, self.seed, epoch, shuffle, device), start if epoch == first else 0

    def _host_chunks(self, workers: int) -> Iterator[Arrays]:
        sampler = EpochBatches(self.dataset, self._chunk_rows, self.dataset.shuffles, self.seed)
        epoch, start = self._position
        sampler.seek(epoch * len(sampler) + start // self._chunk_rows)
        return self._gathered(sampler, workers)

    def _gathered(self, sampler: Iterable[np.ndarray], workers: int) -> Iterator[Arrays]:
        if not workers:
            return map(self.dataset.stored.take, cycle(sampler))
        loader = make_loader(
            self.dataset,
            batch_sampler=sampler,
            collate_fn=_for_sharing,
            num_workers=workers,
            worker_init_fn=ignore_signals_in_worker,
        )
        return ({name: tensor.numpy() for name, tensor in chunk.items()} for chunk in cycle(loader))

    def _host_windows(self) -> Iterator[Iterator[Arrays]]:
        """Each run is checked only as it is copied, so that the copy finds it in the processor's cache."""
        for epoch, start in self._epochs(None):
            for number in epoch.windows(start):
                self.dataset.read_ahead(sorted(epoch.runs(number + 1)))
                yield itertools.starmap(self.dataset.stored.view, epoch.runs(number))

    def _from_chunks(self, chunks: Iterable[Tensors]) -> Iterator[Tensors]:
        """`chunks` begin with the one that holds the first step's batch."""
        batches = (batch for chunk in chunks for batch in split_batches(chunk, self.batch_size))
        return itertools.islice(batches, self._position[1] % self._chunk_rows // self.batch_size, None)


def _on_side_stream(items: Iterator[OwnRows], device: torch.device) -> Iterator[OwnRows]:
    """Endless items, made on a stream of their own, so that reading them from a GPU does not wait for the steps."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    while True:
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            item = next(items)
        yield item


def _regrouped(windows: Iterable[Tensors], size: int) -> Iterator[Tensors]:
    """The rows of one epoch's windows, in batches. A batch may span windows."""
    rest: Tensors = {}
    for window in windows:
        joined = {name: torch.cat([rest[name], tensor]) for name, tensor in window.items()} if rest else window
        batches = split_batches(joined, size)
        rest = batches.pop() if len(batches[-1]["labels"]) < size else {}
        yield from batches
    if rest:
        yield rest


def _take(tensors: Tensors, rows: torch.Tensor) -> Tensors:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def _for_sharing(rows: GatheredRows) -> Tensors:
    """A worker hands tensors over in shared memory, where it would pickle arrays."""
    return {name: torch.from_numpy(array) for name, array in rows.arrays.items()}
