"""List-valued cells to a fixed count of keys."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.schema import FORMS

_BRACKETED = re.compile(r"\[.*\]", re.DOTALL)


def detect_separator(cells: Sequence[str]) -> str:
    """What separates the items of these cells. `auto` stands for any of the usual marks."""
    bare = [cell for cell in cells if not _BRACKETED.fullmatch(cell)]
    counts = {mark: sum(mark in cell for cell in bare) for mark in FORMS["list"][1:] if mark != " "}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else " " if any(" " in cell for cell in bare) else "auto"


def looks_like_list(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return sum("|" in cell or _BRACKETED.fullmatch(cell) is not None for cell in filled) > 0.2 * len(filled)


def longest(cells: Sequence[str], separator: str) -> int:
    import pyarrow as pa

    return int(np.bincount(_items(pa.array(cells, pa.large_string()), separator)[1], minlength=1).max())


def _items(array: Any, separator: str) -> tuple[np.ndarray, np.ndarray]:
    """The keys of all items that are not empty, and the row of each."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    if arrow.is_list(array):
        items, rows = (array.flatten(), np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0)))
    else:
        text = pc.utf8_trim_whitespace(arrow.as_text(array))
        bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
        # Python and JSON put commas between items, and NumPy spaces.
        inner = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 1, -1), r"""['"]\s+['"]""", ",")
        inner = pc.if_else(pc.match_substring_regex(inner, "[,'\"]"), inner, pc.replace_substring(inner, " ", ","))
        marks = "[|,;^]" if separator == "auto" else re.escape(separator)
        lists = pc.if_else(bracketed, pc.split_pattern(inner, ","), pc.split_pattern_regex(text, marks))
        items, rows = pc.utf8_trim(lists.flatten(), " '\""), np.asarray(pc.list_parent_indices(lists))
    keys = arrow.to_keys([items], len(items))[0][0]
    return keys[keys != 0], rows[keys != 0]


def to_keys(array: Any, separator: str, length: int) -> tuple[np.ndarray, int]:
    """uint64 [length, rows] of each list's first items, padded with 0, and the count of longer lists."""
    keys, rows = _items(array, separator)
    counts = np.bincount(rows, minlength=len(array))
    positions = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    fits = positions < length
    padded = np.zeros((length, len(array)), np.uint64)
    padded[positions[fits], rows[fits]] = keys[fits]
    return padded, int(np.count_nonzero(counts > length))
