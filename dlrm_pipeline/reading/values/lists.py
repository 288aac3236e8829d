"""Cells that hold a list or words, to a fixed count of keys."""

import re
from typing import Any

import numpy as np

from dlrm_pipeline.reading.values import accents, markers
from dlrm_pipeline.reading.values.written import ValuesInArrow
from dlrm_pipeline.schema import Column

# Chinese and Japanese put no space between words, so each of their characters counts as one.
_ONE_CHARACTER_WORD = r"([\p{Han}\p{Hiragana}\p{Katakana}])"
_BETWEEN_WORDS = r"[^\pL\pM\pN]+"


def _split_words(text: Any) -> Any:
    import pyarrow.compute as pc

    spaced = pc.replace_substring_regex(pc.utf8_lower(accents.compose(text)), _ONE_CHARACTER_WORD, r" \1 ")
    return pc.split_pattern_regex(spaced, _BETWEEN_WORDS)


def _split_items(text: Any, column: Column) -> Any:
    import pyarrow.compute as pc

    text = pc.utf8_trim_whitespace(text)
    bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
    if column.brackets != "[]":
        opening, closing = column.brackets[0], column.brackets[1]
        bracketed = pc.or_(bracketed, pc.and_(pc.starts_with(text, opening), pc.ends_with(text, closing)))
    # Python and JSON put commas between items, and NumPy spaces.
    inner = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 1, -1), r"""['"]\s+['"]""", ",")
    inner = pc.if_else(pc.match_substring_regex(inner, "[,'\"]"), inner, pc.replace_substring(inner, " ", ","))
    marks = "[|,;^]" if column.form == "auto" else re.escape(column.form)
    return pc.if_else(bracketed, pc.split_pattern(inner, ","), pc.split_pattern_regex(text, marks))


def _item_keys(array: Any, column: Column, compose_accents: bool) -> tuple[np.ndarray, np.ndarray, ValuesInArrow]:
    """The keys of all items that are neither empty nor markers, the row of each, and the items as written."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    is_split = arrow.is_list(array) and column.role != "text"
    if not is_split:
        text = arrow.as_text(markers.with_nulls(array, column.missing))
        array = _split_words(text) if column.role == "text" else _split_items(text, column)
    items = array.flatten() if is_split else pc.utf8_trim(array.flatten(), " '\"")
    rows = np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0))
    items = accents.compose(items) if compose_accents else items
    keys = arrow.to_keys([items], len(items))[0][0]
    wanted = (keys != 0) & ~np.isin(keys, markers.keys_of(column.missing)) if column.missing else keys != 0
    return keys[wanted], rows[wanted], ValuesInArrow(items, keys)


def lengths(cells: Any, column: Column) -> np.ndarray:
    """The count of items in each cell of a list or an Arrow array of text."""
    import pyarrow as pa

    return np.bincount(_item_keys(pa.array(cells, pa.large_string()), column, False)[1], minlength=len(cells))


def to_keys(array: Any, column: Column, compose_accents: bool) -> tuple[np.ndarray, int, ValuesInArrow]:
    """uint64 [max_length, rows] of the items that each list keeps, padded with 0.

    Also returns the count of longer lists, and the items as written.
    """
    from dlrm_pipeline.reading.values import arrow

    array, by_row = arrow.values_and_rows(array)
    keys, rows, written = _item_keys(array, column, compose_accents)
    counts, length = np.bincount(rows, minlength=len(array)), column.max_length
    left_out = np.maximum(counts - length, 0) if column.last else 0
    positions = np.arange(len(rows)) - (np.cumsum(counts) - counts + left_out)[rows]
    fits = (positions >= 0) & (positions < length)
    padded = np.zeros((length, len(array)), np.uint64)
    padded[positions[fits], rows[fits]] = keys[fits]
    return np.ascontiguousarray(padded[:, by_row]), int(np.count_nonzero(counts[by_row] > length)), written
