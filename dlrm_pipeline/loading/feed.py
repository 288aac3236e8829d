"""Endless batches on the training device, from any step on. Every feed gives the same ones, with int32 ids.

Rows are gathered a chunk of several batches at a time, and a batch is a view of its chunk. A small batch thus costs
a few microseconds.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.loading.collate import Tensors, split_batches, to_device, to_tensors
from dlrm_pipeline.loading.dataset import ClickDataset, GatheredRows
from dlrm_pipeline.loading.loader import EpochBatches, cycle, ignore_signals_in_worker, make_loader
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.storage.split import rows_within

Feed = Generator[Tensors, None, None]
FEED_IDS = torch.int32
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Feeds:
    """The ways to get one sequence of batches."""

    dataset: ClickDataset
    batch_size: int
    seed: int
    first_step: int = 0

    def example(self, device: torch.device) -> Tensors:
        """A batch of the usual size, to try steps on."""
        rows = np.arange(min(self.batch_size, len(self.dataset)))
        return to_device(to_tensors(self.dataset.stored.take(rows), FEED_IDS), device)

    def fastest(self, device: torch.device, workers: int = 0) -> Feed:
        """The feed that suits the device. A back end's subclass has more to choose from."""
        with closing(self.on_host(workers)) as batches:
            yield from batches if device.type == "cpu" else (to_device(batch, device) for batch in batches)

    def on_host(self, workers: int = 0) -> Feed:
        """Batches in host memory. This starts no thread, which would take a core from the step."""
        yield from self._from_chunks(to_tensors(arrays, FEED_IDS) for arrays in self._host_chunks(workers))

    @property
    def _chunk_rows(self) -> int:
        return max(rows_within(self.dataset.stored, _CHUNK_BYTES) // self.batch_size, 1) * self.batch_size

    @property
    def _position(self) -> tuple[int, int]:
        """The first epoch, and how many of its rows are already done."""
        epoch, batches = divmod(self.first_step, -(-len(self.dataset) // self.batch_size))
        return epoch, batches * self.batch_size

    def _epochs(self, device: torch.device | None) -> Iterator[tuple[EpochOrder, int]]:
        """For the back ends' feeds: each epoch's order, and the position in it to start from."""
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

    def _from_chunks(self, chunks: Iterable[Tensors]) -> Iterator[Tensors]:
        """`chunks` begin with the one that holds the first step's batch."""
        batches = (batch for chunk in chunks for batch in split_batches(chunk, self.batch_size))
        batches_done = self._position[1] % self._chunk_rows // self.batch_size
        return itertools.islice(batches, batches_done, None)


def _for_sharing(rows: GatheredRows) -> Tensors:
    """A worker hands tensors over in shared memory, where it would pickle arrays."""
    return {name: torch.from_numpy(array) for name, array in rows.arrays.items()}
