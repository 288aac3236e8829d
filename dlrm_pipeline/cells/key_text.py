"""The text behind keys. A key holds a value of up to 8 bytes itself, and only a hash of a longer one.

Nothing is copied until it is asked for, so scoring pays nothing for this.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dlrm_pipeline.cells.parsing import ZERO, integer_end, trim
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import prefetch

KEY_BYTES = 8
_LOOKAHEAD = 16


class KeyText(Protocol):
    """The values of one column in one block of rows."""

    def keys(self) -> np.ndarray:
        """The keys of all values that are over 8 bytes long, and perhaps of others."""

    def spans(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bytes, and int64 [chosen, 2]: where the text of each of these values is. It is empty for a short one."""


@dataclass(frozen=True)
class KeyTextInBuffer:
    data: np.ndarray
    cells: np.ndarray
    """uint64 [cells, 3]: the key, start and end of each long cell."""
    decimal: int

    def keys(self) -> np.ndarray:
        return np.ascontiguousarray(self.cells[:, 0])

    def spans(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spans = np.ascontiguousarray(self.cells.take(chosen, axis=0)[:, 1:]).view(np.int64)
        _narrow_to_hashed(self.data, spans, self.decimal)
        return self.data, spans


@dataclass(frozen=True)
class KeyTextInArrow:
    array: Any
    array_keys: np.ndarray
    decimal: str = "."

    def keys(self) -> np.ndarray:
        return self.array_keys if _may_be_long(self.array) else self.array_keys[:0]

    def spans(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import pyarrow as pa

        from dlrm_pipeline.cells import arrow
        from dlrm_pipeline.cells.arrow import is_text, text_buffers

        array = self.array
        if not is_text(array):
            # Arrow cannot take from every type, and the text of all rows would cost more than that of the chosen.
            can_take = pa.types.is_primitive(array.type) or pa.types.is_dictionary(array.type)
            array = arrow.as_text(array.take(chosen) if can_take else array)
            chosen = np.arange(len(chosen)) if can_take else chosen
        data, offsets = text_buffers(array)
        spans = np.column_stack([offsets[chosen], offsets[chosen + 1]])
        _narrow_to_hashed(data, spans, ord(self.decimal))
        return data, spans


def _may_be_long(array: Any) -> bool:
    import pyarrow as pa

    from dlrm_pipeline.cells.arrow import is_text, whole_numbers

    if not len(array) or pa.types.is_boolean(array.type):
        return False
    if pa.types.is_dictionary(array.type) and len(array.dictionary) <= len(array):
        return _may_be_long(array.dictionary)
    if (values := whole_numbers(array)) is not None:
        return int(values.max()) >= 10**KEY_BYTES or int(values.min()) <= -(10 ** (KEY_BYTES - 1))
    if is_text(array):
        kind = np.int32 if pa.types.is_string(array.type) else np.int64
        offsets = np.frombuffer(array.buffers()[1], kind, array.offset + len(array) + 1)[array.offset :]
        return bool(np.diff(offsets).max() > KEY_BYTES)
    return True


@kernel
def _narrow_to_hashed(data: np.ndarray, spans: np.ndarray, decimal: int) -> None:
    """To the very bytes that `parse_key` hashes, so that a key has one text however it was written."""
    for index in range(len(spans)):
        prefetch(data, spans[min(index + _LOOKAHEAD, len(spans) - 1), 0])
        start, end = trim(data, spans[index, 0], spans[index, 1])
        if end > start and data[end - 1] == ZERO:
            end = integer_end(data, start, end, decimal)
        spans[index, 0], spans[index, 1] = start, end if end - start > KEY_BYTES else start
