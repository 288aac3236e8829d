"""safetensors files that may be larger than the memory.

The library writes only tensors that are whole in memory. For torch it maps a file writable, which the system refuses if
there is not enough memory to copy it.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from dlrm_pipeline.base.arrays import Arrays, write_at

_TYPES = {"F32": np.dtype("<f4"), "I32": np.dtype("<i4")}
_LENGTH_BYTES, _CACHE_LINE = 8, 64
_SPLIT = {"trained": "split by rows"}


def write_header(path: Path, tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]], is_split: bool) -> dict[str, int]:
    """Begin the file of a table, for tensors of these types and shapes. Returns where each is to be written."""
    codes, starts, end = {dtype: code for code, dtype in _TYPES.items()}, {}, 0
    entries: dict[str, object] = {"__metadata__": _SPLIT} if is_split else {}
    for name, (dtype, shape) in tensors.items():
        starts[name], end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [starts[name], end]}
    header = json.dumps(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _CACHE_LINE)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    path.unlink(missing_ok=True)  # A save that was killed may have left one.
    write_at(path, 0, [np.frombuffer(header, np.uint8)])
    return {name: len(header) + start for name, start in starts.items()}


def was_split(path: Path) -> bool:
    """Whether ranks wrote this table's file together. An unreadable file gives False, and loading reports it."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return bool(file.metadata() == _SPLIT)
    return False


def map_tensors(path: Path, writable: bool = False) -> Arrays:
    """Each tensor as an array that is read from the file as it is used. Writing to one never changes the file."""
    with safe_open(path, "numpy") as checked:  # It refuses a header that does not fit the file.
        names = checked.keys()
    content = np.asarray(np.memmap(path, np.uint8, "c" if writable else "r"))
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    entries, data = json.loads(content[_LENGTH_BYTES:data_start].tobytes()), content[data_start:]
    return {
        name: data[slice(*entries[name]["data_offsets"])]
        .view(_TYPES[entries[name]["dtype"]])
        .reshape(entries[name]["shape"])
        for name in names
    }
