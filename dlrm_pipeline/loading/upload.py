"""Rows from the host to a GPU. A thread reads them into pinned buffers, and a second stream copies those."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.uncached_copy import copy_uncached
from dlrm_pipeline.storage.stored_split import Split

_BUFFERS = 3
_BLOCK_BYTES = 32 << 20


def rows_within(split: Split, size: int) -> int:
    """How many of a split's rows take `size` bytes. At least 1."""
    return max(size * split.rows // max(split.nbytes, 1), 1)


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
    """Without a `stream`, the memory is ordinary and each copy is finished when it returns."""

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
