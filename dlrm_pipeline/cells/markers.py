"""The further spellings of a missing value that a column declares."""

import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np

from dlrm_pipeline.cells.parsing import MAX_FLOAT32, parse_keys, parse_numbers
from dlrm_pipeline.jit.intrinsics import PADDING


def _as_cell(text: str) -> tuple[np.ndarray, np.ndarray]:
    encoded = text.encode()
    return np.frombuffer(bytearray(encoded + bytes(PADDING)), np.uint8), np.array([0, len(encoded)])


def key_of(text: str, decimal: str = ".") -> int:
    key = np.empty(1, np.uint64)
    parse_keys(*_as_cell(text), ord(decimal), key)
    return int(key[0])


def composed_key(text: str) -> int:
    return key_of(unicodedata.normalize("NFC", text))


@lru_cache(maxsize=1024)
def keys_of(markers: tuple[str, ...]) -> np.ndarray:
    """Each as it is written and with its accents composed, since encoders differ in that."""
    return np.array(sorted({key(marker) for marker in markers for key in (key_of, composed_key)}), np.uint64)


@lru_cache(maxsize=1024)
def numbers_of(markers: tuple[str, ...]) -> np.ndarray:
    """float32, with infinity for a marker that is no number."""
    numbers = np.empty(len(markers))
    for index, marker in enumerate(markers):
        parse_numbers(*_as_cell(marker), ord("."), -1, numbers[index : index + 1])
    return np.where(np.abs(numbers) > MAX_FLOAT32, np.inf, numbers).astype(np.float32)


def with_nulls(array: Any, markers: tuple[str, ...]) -> Any:
    """An Arrow array with null in place of the markers. They are compared as categories are."""
    import pyarrow as pa

    from dlrm_pipeline.cells import arrow

    if not markers or arrow.is_list(array):
        return array
    marked = np.isin(arrow.to_keys([array], len(array))[0][0], keys_of(markers))
    return array.take(pa.array(np.arange(len(array)), mask=marked)) if marked.any() else array
