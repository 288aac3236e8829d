"""Cells that hold a fixed count of numbers."""

from typing import Any

import numpy as np

from dlrm_pipeline.reading.values.cells import MAX_FLOAT32

ENCLOSING, SEPARATOR = "[]{}() \t\r\n", r"\s*[,;|]\s*|\s+"
SPARK_SPARSE = r"^\s*\((?P<width>\d{1,9}), ?\[(?P<indices>[^\]]*)\], ?\[(?P<values>[^\]]*)\]\)\s*$"
"""How Spark writes a vector that is mostly 0: (20,[2,10],[1.0,0.82])."""


def to_numbers(array: Any, width: int) -> np.ndarray:
    """float64 [rows, width]. An empty cell gives NaN, and one that is not `width` numbers has an infinity."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    if arrow.is_list(array):
        numbers = _from_lists(array, width)
    else:
        text = arrow.as_text(array)
        numbers = _from_lists(pc.split_pattern_regex(pc.utf8_trim(text, ENCLOSING), SEPARATOR), width)
        is_sparse = np.asarray(pc.match_substring_regex(text, SPARK_SPARSE).fill_null(False))
        if is_sparse.any():
            numbers[is_sparse] = _from_sparse(text.filter(is_sparse), width)
    return np.where(np.abs(numbers) > MAX_FLOAT32, np.inf, numbers)


def _from_sparse(text: Any, width: int) -> np.ndarray:
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    widths, *parts = pc.extract_regex(text, SPARK_SPARSE).flatten()
    indices, values = (pc.split_pattern(part, ",") for part in parts)
    fits = (arrow.to_numbers(widths) == width) & np.equal(*map(pc.list_value_length, (indices, values)))
    rows = np.flatnonzero(fits)[np.asarray(pc.list_parent_indices(indices.filter(fits)))]
    places, items = (arrow.to_numbers(part.filter(fits).flatten()) for part in (indices, values))
    numbers, known = np.zeros((len(text), width)), np.isin(places, np.arange(width))
    numbers[rows[known], places[known].astype(np.int64)] = items[known]
    fits[rows[~known & ~np.isnan(places)]] = False
    numbers[~fits, 0] = np.inf
    return numbers


def _from_lists(array: Any, width: int) -> np.ndarray:
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    lengths = np.asarray(pc.list_value_length(array).fill_null(0))
    items = arrow.to_numbers(array.flatten())
    rows = np.repeat(np.arange(len(array)), lengths)
    is_empty = np.bincount(rows, ~np.isnan(items), len(array)) == 0
    numbers = np.full((len(array), width), np.nan)
    numbers[lengths == width] = items[(lengths == width)[rows]].reshape(-1, width)
    numbers[(lengths != width) & ~is_empty, 0] = np.inf
    return numbers
