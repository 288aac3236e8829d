"""Arrow arrays to text, numbers and keys, through the same parsers as delimited text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.base.compiled import PADDING
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.reading.values import cells

TEXT, _SHORT_TEXT = pa.large_string(), pa.string()
_FEW_ROWS = 1000


def is_list(array: Any) -> bool:
    kind = array.type
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def from_values(values: Any) -> Any:
    """An array from a Series, a list or Arrow chunks. Values of mixed types become the text that a CSV would hold."""
    try:
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        array = pa.array(list(map(_plain_text, values)), TEXT)
    if not isinstance(array, pa.ChunkedArray):
        return array
    # Joined chunks of text may be too long for 32-bit offsets.
    return (array.cast(TEXT) if array.type == _SHORT_TEXT else array).combine_chunks()


def _plain_text(value: Any) -> str | None:
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(str, value))}]"
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
    return None if is_missing else str(value)


def as_text(array: Any) -> Any:
    """The text that the values would have in a CSV file. Null stays null."""
    if array.type == TEXT:
        return array
    if pa.types.is_dictionary(array.type):
        return as_text(array.dictionary).take(array.indices)
    if is_list(array):
        items = array.cast(pa.large_list(TEXT))
        parts = [pa.scalar(text, TEXT) for text in ("[", ", ", "]", "")]
        return pc.binary_join_element_wise(parts[0], pc.binary_join(items, parts[1]), *parts[2:])
    if pa.types.is_floating(array.type):
        # Arrow writes large floats with an exponent, and the id 1e10 must equal 10000000000.
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        whole = (values == np.trunc(values)) & (np.abs(values) < 2.0**63)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64), mask=np.isnan(values)).cast(TEXT)
        return pc.if_else(pa.array(whole | np.isnan(values)), integers, array.cast(TEXT))
    return array.cast(TEXT)


def kept_text(array: Any, name: str) -> Any:
    """A column that is passed through, as text with "" for null."""
    try:
        return as_text(array).fill_null("")
    except pa.ArrowException as error:
        raise PipelineError(
            f"Column {name} has values of type {array.type}, which have no text form. Convert it, or leave it out."
        ) from error


def count_imprecise(array: Any) -> int:
    """Ids held as floats beyond the range where floats tell whole numbers apart."""
    if not pa.types.is_floating(array.type):
        return 0
    values = array.to_numpy(zero_copy_only=False)
    return int(np.count_nonzero(np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)))


def _buffers(arrays: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The cells of all arrays end to end, as padded bytes and offsets."""
    if len(arrays[0]) <= _FEW_ROWS and all(array.type == _SHORT_TEXT for array in arrays):
        arrays = [pa.concat_arrays(arrays)]  # One cast for all: for a few rows, the calls are the cost.
    text = pa.concat_arrays([as_text(array) for array in arrays])
    if text.null_count:
        text = text.fill_null("")
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1].copy()
    data = np.empty(offsets[-1] + PADDING, np.uint8)
    data[: offsets[-1]] = np.frombuffer(data_buffer or b"", np.uint8)[: offsets[-1]]
    return data, offsets


def to_keys(arrays: Sequence[Any], rows: int, decimal: str = ".") -> tuple[np.ndarray, int]:
    """uint64 [arrays, rows], and the count of ids that a spreadsheet rounded."""
    keys = np.empty((len(arrays), rows), np.uint64)
    return keys, cells.parse_keys(*_buffers(arrays), ord(decimal), keys.ravel()) if keys.size else 0


def to_numbers(array: Any, decimal: str = ".", grouping: bool = False) -> np.ndarray:
    """float64, with NaN where a value is missing and infinity where it is no number."""
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False) + 0.0  # The sum turns -0.0 into 0.0, as parsing does.
    if pa.types.is_boolean(kind):
        return to_numbers(array.cast(pa.int8()))
    numbers = np.empty(len(array), np.float64)
    group_mark = ord(".,".replace(decimal, "")) if grouping else -1
    cells.parse_numbers(*_buffers([array]), ord(decimal), group_mark, numbers)
    return numbers
