"""The feeds of a GPU. Each gives the batches that the host's feed gives."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import torch

from dlrm_pipeline.backends.cuda.upload import upload, upload_whole
from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS, Feed, Feeds
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.storage.split import rows_within

_MAX_WINDOW_BYTES = 256 << 20

_DEVICE_SHARE_FOR_DATA = 0.4


@dataclass(frozen=True)
class DeviceFeeds(Feeds):
    def fastest(self, device: torch.device, workers: int = 0) -> Feed:
        stored, free_memory = self.dataset.stored, free_device_memory(device)
        if free_memory is None or workers:
            return self.gathered_on_host(device, workers)
        if stored.nbytes < _DEVICE_SHARE_FOR_DATA * free_memory:
            return self.resident(device)
        if rows_within(stored, _MAX_WINDOW_BYTES) >= order.WINDOW_ROWS:
            return self.by_window(device)
        return self.gathered_on_host(device)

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

    def _host_windows(self) -> Iterator[Iterator[Arrays]]:
        """Each run is checked only as it is copied, so that the copy finds it in the processor's cache."""
        for epoch, start in self._epochs(None):
            for number in epoch.windows(start):
                self.dataset.read_ahead(sorted(epoch.runs(number + 1)))
                yield itertools.starmap(self.dataset.stored.view, epoch.runs(number))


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
