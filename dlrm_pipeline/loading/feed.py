"""Endless batches on the training device, from any step on. Every feed gives the same ones."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm_pipeline.loading.collate import Batch
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.loader import EpochBatches, cycle, leave_signals_to_parent, make_loader
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.model.placement import free_device_memory

_DEVICE_SHARE_FOR_DATA = 0.4
_UPLOAD_ROWS = 1 << 20
_PINNED_SLOTS = 3
Feed = Generator[Batch, None, None]


def fits_on_device(dataset: ClickDataset, device: torch.device) -> bool:
    size = sum(array.nbytes for array in dataset.data.arrays[dataset.split].values())
    return size < _DEVICE_SHARE_FOR_DATA * (free_device_memory(device) or 0)


def host_feed(dataset: ClickDataset, batch_size: int, seed: int, first_step: int, workers: int) -> Feed:
    sampler = EpochBatches(dataset, batch_size, dataset.shuffles, seed)
    sampler.seek(first_step)
    start = leave_signals_to_parent if workers else None
    yield from cycle(make_loader(dataset, batch_sampler=sampler, num_workers=workers, worker_init_fn=start))


def resident_feed(dataset: ClickDataset, batch_size: int, seed: int, first_step: int, device: torch.device) -> Feed:
    """The arrays live on the device, and are shuffled and gathered there."""
    dense, sparse, labels = (_upload(array, device) for array in (dataset.dense, dataset.sparse, dataset.labels))
    weights = None if dataset.weights is None else _upload(dataset.weights, device)
    first_epoch, first_batch = divmod(first_step, -(-len(dataset) // batch_size))
    for epoch in itertools.count(first_epoch):
        order = EpochOrder(len(dataset), seed, epoch, dataset.shuffles, device)
        for rows in order.batches(batch_size, first_batch if epoch == first_epoch else 0):
            yield Batch(
                dense[rows], sparse[rows].long(), labels[rows].float(), None if weights is None else weights[rows]
            )


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.empty(array.shape, dtype=torch.from_numpy(array[:0].copy()).dtype, device=device)
    for start in range(0, len(array), _UPLOAD_ROWS):
        tensor[start : start + _UPLOAD_ROWS] = torch.from_numpy(array[start : start + _UPLOAD_ROWS].copy())
    return tensor


def pinned_feed(batches: Iterable[Batch], device: torch.device) -> Feed:
    """Host batches go through pinned buffers and a second stream, one ahead of the step that uses them."""
    backend = torch.get_device_module(device)
    waiting = None
    for copied in _copies(batches, device, backend):
        if waiting:
            yield waiting
        # Steps that are queued from here on wait for this copy. The one just queued overlaps with it.
        waiting, done = copied
        done.wait(backend.current_stream())


def _copies(batches: Iterable[Batch], device: torch.device, backend: Any) -> Iterator[tuple[Batch, Any]]:
    stream, is_cuda = backend.Stream(), device.type == "cuda"
    slots: list[tuple[dict[int, Tensor], Any]] = [({}, backend.Event()) for _ in range(_PINNED_SLOTS)]
    for batch, (buffers, done) in zip(batches, itertools.cycle(slots)):
        done.synchronize()  # The last copy out of these buffers must end before they are filled again.
        parts = {index: part for index, part in enumerate(batch) if part is not None}
        for index, part in parts.items():
            if index not in buffers or len(buffers[index]) < len(part):
                buffers[index] = torch.empty(part.shape, dtype=part.dtype, pin_memory=is_cuda)
            pinned = buffers[index][: len(part)].copy_(part)
            with backend.stream(stream):
                parts[index] = pinned.to(device, non_blocking=True, copy=True)
            if is_cuda:
                parts[index].record_stream(backend.current_stream())
        done.record(stream)
        yield Batch(*parts.values()), done
