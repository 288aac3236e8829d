"""Rows from the host to a GPU. A thread reads them into pinned buffers, and a second stream copies those."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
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
from dlrm_pipeline.loading.collate import Tensors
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
