"""Arrays in files, read and written by position."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError


def header(dtype: Any, shape: tuple[int, ...]) -> bytes:
    """What precedes the data in an .npy file."""
    buffer = io.BytesIO()
    description = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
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
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def save_array(path: Path, array: np.ndarray) -> None:
    write_at(path, 0, [np.frombuffer(header(array.dtype, array.shape), np.uint8), array])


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


def map_array(path: Path, rows: int | None = None) -> np.ndarray:
    """Map an .npy file for reading. Only its header is read."""
    remedy = "Copy the folder again, or make it anew with --overwrite."
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise PipelineError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, EOFError) as error:
        raise PipelineError(f"{path} is truncated or damaged. {remedy}") from error
    if rows is not None and len(array) != rows:
        raise PipelineError(f"{path} is truncated or damaged: it has {len(array):,} of {rows:,} rows. {remedy}")
    return np.asarray(array)
