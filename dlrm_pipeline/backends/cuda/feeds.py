"""The feeds of a GPU. A thread reads rows into pinned buffers, and a second stream copies those to the device."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dlrm_pipeline.base.arrays import Arrays, as_bytes, count_rows
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import BYTE, INT32, element_pointer
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.collate import Tensors, cast_batch, split_batches
from dlrm_pipeline.loading.feed import FEED_IDS, Feed, Feeds
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.storage.split import Split, rows_within

_BUFFERS = 3
_BLOCK_BYTES = 32 << 20


def upload(
    chunks: Iterator[Iterable[Arrays]], split: Split, most_rows: int, device: torch.device
) -> Generator[Tensors, None, None]:
    """Each chunk's parts, end to end on the device, in their stored types. A chunk has up to `most_rows` of `split`.

    The thread advances `chunks`, so it pays for their page faults and checksums. Filling a buffer makes no CUDA call.
    """
    # A DataLoader forks its workers when it is first read, which is safe only before the thread starts.
    if (first := next(chunks, None)) is None:
        return
    chunks = itertools.chain([first], chunks)
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    previous, *others = (
        _PinnedBuffer(split.arrays, min(most_rows, split.rows), device, stream) for _ in range(_BUFFERS)
    )
    # A new thread is on the first GPU. If `chunks` entered a stream there, every rank would open a context on it.
    set_device = None if stream is None else partial(torch.cuda.set_device, stream.device)
    with ThreadPoolExecutor(1, "prefetch", set_device) as thread:
        filling = deque((buffer, thread.submit(buffer.fill, chunks)) for buffer in others)
        while rows := filling[0][1].result():
            buffer = filling.popleft()[0]
            tensors = buffer.send(rows)
            previous.wait_until_sent()
            filling.append((previous, thread.submit(previous.fill, chunks)))
            previous = buffer
            yield tensors


def upload_blocks(split: Split, block_rows: int, device: torch.device) -> Generator[Tensors, None, None]:
    """All rows in order, `block_rows` at a time."""
    return upload(([block] for block in split.blocks(block_rows)), split, block_rows, device)


def upload_whole(split: Split, device: torch.device) -> Tensors:
    whole = {name: _empty_like(array, split.rows, device) for name, array in split.arrays.items()}
    size = rows_within(split, _BLOCK_BYTES)
    with closing(upload_blocks(split, size, device)) as blocks:
        for start, block in zip(itertools.count(0, size), blocks):
            for name, tensor in block.items():
                whole[name][start : start + size] = tensor
    return whole


class _PinnedBuffer:
    """Host memory to copy from. Without a `stream` it is ordinary, and each copy is finished when it returns."""

    def __init__(self, like: Arrays, rows: int, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._sent: torch.cuda.Event | None = None
        host = torch.device("cpu")
        self._tensors = {name: _empty_like(array, rows, host, stream is not None) for name, array in like.items()}
        self._arrays = {name: tensor.numpy() for name, tensor in self._tensors.items()}

    def fill(self, chunks: Iterator[Iterable[Arrays]]) -> int:
        """Take the next chunk. Returns its count of rows, or 0 if there is none."""
        end = 0
        for part in next(chunks, ()):
            start, end = end, end + count_rows(part)
            for name, array in self._arrays.items():
                copy_uncached(array[start:end], part[name])
        return end

    def send(self, rows: int) -> Tensors:
        """Start the copy. Work that is already queued overlaps with it, and later work waits for it."""
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            copies = {
                name: tensor[:rows].to(self._device, non_blocking=self._stream is not None, copy=True)
                for name, tensor in self._tensors.items()
            }
        if self._stream is not None:
            self._sent, main = self._stream.record_event(), torch.cuda.current_stream(self._device)
            main.wait_event(self._sent)
            for tensor in copies.values():
                tensor.record_stream(main)  # Its memory must not be reused while the main stream still reads it.
        return copies

    def wait_until_sent(self) -> None:
        if self._sent is not None:
            self._sent.synchronize()


def _empty_like(array: np.ndarray, rows: int, device: torch.device, pinned: bool = False) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    return torch.empty((rows, *array.shape[1:]), dtype=dtype, device=device, pin_memory=pinned)


_LINE = 64


def copy_uncached(target: np.ndarray, source: np.ndarray) -> None:
    """`target[:] = source` for a contiguous target of the same shape and type, with non-temporal stores."""
    assert target.flags.c_contiguous and (target.shape, target.dtype) == (source.shape, source.dtype)
    values = as_bytes(source)
    values.setflags(write=False)  # So that mapped files and arrays in memory share one compiled loop.
    _copy_bytes(as_bytes(target), values)


@kernel
def _copy_bytes(out: np.ndarray, values: np.ndarray) -> None:
    start = min(-int(np.int64(out.ctypes.data)) % _LINE, len(out))
    stop = len(out) - (len(out) - start) % _LINE
    for position in range(start):
        out[position] = values[position]
    for position in range(start, stop, _LINE):
        _copy_line(out, position, values)
    for position in range(stop, len(out)):
        out[position] = values[position]
    _finish_stores()


@intrinsic
def _copy_line(_: Any, out: Any, position: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line, reading = ir.VectorType(BYTE, _LINE), types.void(values, types.int64)
        value = builder.load(element_pointer(context, builder, reading, (arguments[2], arguments[1]), line), align=1)
        store = builder.store(value, element_pointer(context, builder, signature, arguments, line), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        return context.get_dummy_value()

    return types.void(out, types.int64, values), generate


@intrinsic
def _finish_stores(_: Any) -> Any:
    """Non-temporal stores are not ordered with later ones, such as those that tell another thread to go on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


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
