"""Numbers that are written with a currency sign, a unit or spaces between their thousands, and durations."""

import re
from typing import Any

import numpy as np

SPACES = " \u00a0\u202f"
DURATION = r"(?:(?P<hours>\d{1,6}):)?(?P<minutes>\d{1,6}):(?P<seconds>[0-5]\d(?:\.\d+)?)"
GROUP_MARKS = SPACES + "'\u2019"


def bare_text(array: Any, unit: str) -> Any:
    """The text without this unit, spaces or apostrophes. An accountant's (4.50) becomes -4.50."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    edits = [("\u2212", "-"), (r"^\((.+)\)$", r"-\1"), (rf"[{GROUP_MARKS}](\d{{3}})", r"\1")]
    if unit:
        edits += [
            (rf"^([-+]?){re.escape(unit)}[{SPACES}]*([-+]?[\d.,])", r"\1\2"),
            (rf"(\d)[{SPACES}]*{re.escape(unit)}s?$", r"\1"),
        ]
    text = pc.utf8_trim_whitespace(arrow.as_text(array))
    for pattern, replacement in edits:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def duration_seconds(array: Any) -> np.ndarray:
    """Of h:mm:ss, m:ss or a plain number of seconds. Missing and bad values are as in `to_numbers`."""
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    text = pc.utf8_trim_whitespace(arrow.as_text(array))
    found = pc.extract_regex(text, f"^{DURATION}$")
    hours, minutes, seconds = (np.nan_to_num(arrow.to_numbers(part)) for part in found.flatten())
    return np.where(np.asarray(found.is_valid()), 3600 * hours + 60 * minutes + seconds, arrow.to_numbers(text))


def to_numbers(array: Any, unit: str, decimal: str) -> np.ndarray:
    """float64, with NaN where a value is missing and infinity where it is no amount in this unit."""
    import pyarrow as pa

    from dlrm_pipeline.reading.values import arrow

    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        return arrow.to_numbers(array)
    return arrow.to_numbers(bare_text(array, unit), decimal, grouping=True)
