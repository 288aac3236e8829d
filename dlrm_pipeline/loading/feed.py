"""Endless batches on the training device, from any step on. Every feed gives the same ones."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch

from dlrm_pipeline.loading.collate import Tensors, collate_by_name, tensor_dtype
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.loader import EpochBatches, cycle, ignore_signals_in_worker, make_loader
from dlrm_pipeline.loading.order import EpochOrder

_UPLOAD_ROWS = 1 << 20
_PINNED_SLOTS = 3
Feed = Generator[Tensors, None, None]


def host_feed(dataset: ClickDataset, batch_size: int, seed: int, first_step: int, workers: int) -> Feed:
    sampler = EpochBatches(dataset, batch_size, dataset.shuffles, seed)
    sampler.seek(first_step)
    start = ignore_signals_in_worker if workers else None
    yield from cycle(
        make_loader(
            dataset, batch_sampler=sampler, collate_fn=collate_by_name, num_workers=workers, worker_init_fn=start
        )
    )


def resident_feed(dataset: ClickDataset, batch_size: int, seed: int, first_step: int, device: torch.device) -> Feed:
    """The arrays live on the device, and are shuffled and gathered there."""
    stored = _upload(dataset, device)
    dtypes = {name: tensor_dtype(array.dtype) for name, array in dataset.stored.arrays.items()}
    first_epoch, first_batch = divmod(first_step, -(-len(dataset) // batch_size))
    for epoch in itertools.count(first_epoch):
        order = EpochOrder(len(dataset), seed, epoch, dataset.shuffles, device)
        for rows in order.batches(batch_size, first_batch if epoch == first_epoch else 0):
            yield {name: tensor[rows].to(dtypes[name]) for name, tensor in stored.items()}


def _upload(dataset: ClickDataset, device: torch.device) -> Tensors:
    tensors = {
        name: torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
        for name, array in dataset.stored.arrays.items()
    }
    for start, block in zip(itertools.count(0, _UPLOAD_ROWS), dataset.stored.blocks(_UPLOAD_ROWS)):
        for name, array in block.items():
            tensors[name][start : start + _UPLOAD_ROWS] = torch.from_numpy(array.copy())
    return tensors


def pinned_feed(batches: Iterable[Tensors], device: torch.device) -> Feed:
    """Host batches go through pinned buffers and a second stream, one ahead of the step that uses them."""
    backend = torch.get_device_module(device)
    waiting = None
    for copied in _copies(batches, device, backend):
        if waiting:
            yield waiting
        # Steps that are queued from here on wait for this copy. The one just queued overlaps with it.
        waiting, done = copied
        done.wait(backend.current_stream())


def _copies(batches: Iterable[Tensors], device: torch.device, backend: Any) -> Iterator[tuple[Tensors, Any]]:
    stream, is_cuda = backend.Stream(), device.type == "cuda"
    slots: list[tuple[Tensors, Any]] = [({}, backend.Event()) for _ in range(_PINNED_SLOTS)]
    for batch, (buffers, done) in zip(batches, itertools.cycle(slots)):
        done.synchronize()  # The last copy out of these buffers must end before they are filled again.
        copies = {}
        for name, tensor in batch.items():
            if name not in buffers or len(buffers[name]) < len(tensor):
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=is_cuda)
            pinned = buffers[name][: len(tensor)].copy_(tensor)
            with backend.stream(stream):
                copies[name] = pinned.to(device, non_blocking=True, copy=True)
            if is_cuda:
                copies[name].record_stream(backend.current_stream())
        done.record(stream)
        yield copies, done
