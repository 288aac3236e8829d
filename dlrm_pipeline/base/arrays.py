"""NumPy arrays: groups of rows, files that are read and written by position, and a hash of positions."""

import hashlib
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError

Arrays = dict[str, np.ndarray]
"""Some rows, as an array for each name in `Schema.arrays`. Unlabelled rows have the model's inputs only."""
FLOATS_PER_LINE = 16


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32, starting on a cache line. NumPy asks for huge pages, which make random reads faster."""
    memory = np.zeros(math.prod(shape) + FLOATS_PER_LINE, np.float32)
    start = -memory.ctypes.data % (4 * FLOATS_PER_LINE) // 4
    return memory[start : start + math.prod(shape)].reshape(shape)


def count_rows(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def take_rows(arrays: Arrays, rows: Any) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def concatenate_rows(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def npy_header(dtype: Any, shape: tuple[int, ...]) -> bytes:
    """What precedes the data in an .npy file."""
    buffer = io.BytesIO()
    description = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, description)
    return buffer.getvalue()


def write_at(path: Path, offset: int, arrays: Iterable[np.ndarray]) -> None:
    """Write arrays end to end.

    Nothing is truncated, so a task that runs twice, even at once, leaves the same bytes. Writes are
    plain ones: through a mapping, a full disk would kill the process with a signal.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(offset)
        for array in arrays:
            file.write(as_bytes(array).data)


def save_array(path: Path, array: np.ndarray) -> None:
    write_at(path, 0, [np.frombuffer(npy_header(array.dtype, array.shape), np.uint8), array])


def read_into(path: Path, offset: int, out: np.ndarray) -> np.ndarray:
    rest, descriptor = out.reshape(-1).view(np.uint8), os.open(path, os.O_RDONLY)
    try:
        while len(rest):
            if not (count := os.preadv(descriptor, [rest.data], offset)):
                raise PipelineError(f"The working file {path} is truncated. Run the command again.")
            rest, offset = rest[count:], offset + count
    finally:
        os.close(descriptor)
    return out


def read_at(path: Path, offset: int, dtype: Any, *shape: int) -> np.ndarray:
    return read_into(path, offset, np.empty(shape, dtype))


def map_array(path: Path, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Map an .npy file that `npy_header` began. Raises ValueError unless it holds exactly such an array."""
    header = npy_header(dtype, shape)
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            raise ValueError(f"its header is not that of {np.dtype(dtype)} values in the shape {shape}")
        size, expected = os.fstat(file.fileno()).st_size, len(header) + np.dtype(dtype).itemsize * np.prod(shape)
        if size != expected:
            raise ValueError(f"it has {size:,} of {expected:,} bytes")
        return np.asarray(np.memmap(file, dtype, "r", len(header), shape))


_MULTIPLIERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def hashed(numbers: Any, seed: str) -> Any:
    """A new int64 array or tensor, with a hash of each of the int64 `numbers`."""
    keys = numbers ^ int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little", signed=True)
    for multiplier in _MULTIPLIERS[:-1]:
        keys *= multiplier
        keys ^= (keys >> 32) & 0xFFFFFFFF
    keys *= _MULTIPLIERS[-1]
    return keys


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
