"""The buffers of Arrow arrays as NumPy arrays. Nothing here imports pandas or Arrow's slow-loading compute module."""

from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.base.compiled import PADDING


def is_text(array: Any) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def nulls(array: Any) -> np.ndarray:
    """The positions of the nulls."""
    if not array.null_count:
        return np.empty(0, np.intp)
    first_byte, first_bit = divmod(array.offset, 8)
    valid = np.frombuffer(array.buffers()[0], np.uint8)[first_byte:]
    return np.flatnonzero(np.unpackbits(valid, count=first_bit + len(array), bitorder="little")[first_bit:] == 0)


def values(array: Any) -> np.ndarray:
    """A view of integers or floats. A null has any value."""
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    data = array.buffers()[1] or b""
    return np.frombuffer(data, f"{kind}{array.type.byte_width}", array.offset + len(array) if len(array) else 0)[
        array.offset :
    ]


def text(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The cells of text end to end, as padded bytes and their offsets. A null has any bytes."""
    if not len(array):
        return np.empty(PADDING, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data_buffer = array.buffers()
    offset_type = np.int32 if pa.types.is_string(array.type) else np.int64
    offsets = np.frombuffer(offset_buffer, offset_type, array.offset + len(array) + 1)[array.offset :]
    start, stop = int(offsets[0]), int(offsets[-1])
    data = np.empty(stop - start + PADDING, np.uint8)
    data[: stop - start] = np.frombuffer(data_buffer or b"", np.uint8)[start:stop]
    return data, np.subtract(offsets, start, dtype=np.int64)
