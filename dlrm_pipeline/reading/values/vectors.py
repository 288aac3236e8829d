"""Cells that hold a fixed count of numbers."""

from typing import Any

import numpy as np

from dlrm_pipeline.reading.values.cells import MAX_FLOAT32

ENCLOSING, SEPARATOR = "[]{}() \t\r\n", r"\s*[,;|]\s*|\s+"


def to_numbers(array: Any, width: int) -> np.ndarray:
    """float64 [rows, width]. An empty cell gives NaN, and one that is not `width` numbers has an infinity."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    if not arrow.is_list(array):
        array = pc.split_pattern_regex(pc.utf8_trim(arrow.as_text(array), ENCLOSING), SEPARATOR)
    lengths = np.asarray(pc.list_value_length(array).fill_null(0))
    items = arrow.to_numbers(array.flatten())
    rows = np.repeat(np.arange(len(array)), lengths)
    is_empty = np.bincount(rows, ~np.isnan(items), len(array)) == 0
    numbers = np.full((len(array), width), np.nan)
    numbers[lengths == width] = items[(lengths == width)[rows]].reshape(-1, width)
    numbers[(lengths != width) & ~is_empty, 0] = np.inf
    return np.where(np.abs(numbers) > MAX_FLOAT32, np.inf, numbers)
