"""Timestamps to seconds since 1970, in UTC."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.reading import naming

_CLOCK = (
    r"(?:[T ] ?(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AP]M)?"
    r" ?(?:Z|UTC|(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_MONTH, _DAY = r"(?P<month>0?[1-9]|1[0-2])", r"(?P<day>0?[1-9]|[12]\d|3[01])"
_PADDED_DATE = r"(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"
_PATTERNS = {
    "iso": rf"(?P<year>\d{{4}})[-/]{_MONTH}[-/]{_DAY}{_CLOCK}",
    "day-first": rf"{_DAY}[-/.]{_MONTH}[-/.](?P<year>\d{{4}}){_CLOCK}",
    "month-first": rf"{_MONTH}[-/]{_DAY}[-/](?P<year>\d{{4}}){_CLOCK}",
    "yyyymmdd": rf"(?P<year>(?:19|20)\d\d){_PADDED_DATE}(?:\.0)?",
    "yymmddhh": rf"(?P<year>\d\d){_PADDED_DATE}(?P<hour>[01]\d|2[0-3])(?:\.0)?",
}
_EPOCH = re.compile(r"[12]\d{9}(\d{3}){0,3}(\.\d+)?")
_DIGITS_ONLY = ("yyyymmdd", "yymmddhh", "epoch")


def detect_form(name: str, cells: Sequence[str], digits_too: bool) -> str | None:
    """How these timestamps are written. Bare digits count only where something else suggests a time."""
    cells = naming.present(cells)
    patterns = {form: re.compile(pattern) for form, pattern in _PATTERNS.items()} | {"epoch": _EPOCH}
    shares = {
        form: naming.matching_fraction(pattern, cells)
        for form, pattern in patterns.items()
        if digits_too or form not in _DIGITS_ONLY
    }
    best = max(shares, key=shares.__getitem__)
    if shares[best] < 0.9:
        return None
    if best == "day-first" and shares["month-first"] == shares[best]:
        raise PipelineError(
            f"Column {name}: {cells[0]!r} may have the day or the month first. Pass --time {name}:day-first "
            f"or --time {name}:month-first."
        )
    return best


def to_seconds(array: Any, form: str) -> np.ndarray:
    """float64, with NaN where a value is missing and infinity where it is no time of this form."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        moments = array.to_numpy(zero_copy_only=False).astype("datetime64[s]")
        return np.where(np.isnat(moments), np.nan, moments.astype(np.int64))
    numbers = arrow.to_numbers(array)
    if form == "epoch":
        for _ in range(3):  # Milliseconds, microseconds and nanoseconds show by their size.
            numbers = np.where(numbers >= 1e11, numbers / 1000, numbers)
        return np.where(np.abs(numbers) >= 1e11, np.inf, np.floor(numbers))
    text = pc.utf8_trim_whitespace(arrow.as_text(array))
    seconds = _parse(text, form)
    if form != "iso":  # ISO dates are never ambiguous, and are how other tools hand any date back.
        seconds = np.where(np.isinf(seconds), _parse(text, "iso"), seconds)
    return np.where(np.isnan(numbers), np.nan, seconds)


def _parse(text: Any, form: str) -> np.ndarray:
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    found = pc.extract_regex(text, f"^(?:{_PATTERNS[form]})$")
    groups = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def number(name: str) -> np.ndarray:
        values = arrow.to_numbers(groups[name]) if name in groups else np.zeros(len(text))
        return np.nan_to_num(values).astype(np.int64)

    def says(name: str, word: str) -> np.ndarray:
        matches = pc.equal(groups[name], word).fill_null(False) if name in groups else [False] * len(text)
        return np.asarray(matches)

    year = number("year") + (2000 if form == "yymmddhh" else 0)
    month = ((year - 1970) * 12 + number("month") - 1).astype("datetime64[M]")
    date = month.astype("datetime64[D]") + (number("day") - 1)
    hour, minute, second = number("hour"), number("minute"), number("second")
    valid = np.asarray(found.is_valid()) & (date.astype("datetime64[M]") == month)
    valid &= (hour < 24) & (minute < 60) & (second <= 60)
    afternoon = says("half", "PM")
    hour = np.where(afternoon | says("half", "AM"), hour % 12 + 12 * afternoon, hour)
    zone = (number("zone_hour") * 60 + number("zone_minute")) * np.where(says("sign", "-"), -60, 60)
    return np.where(valid, date.astype(np.int64) * 86400 + hour * 3600 + minute * 60 + second - zone, np.inf)


_NUMBER_KEYS = np.array([int.from_bytes(str(number).encode(), "little") for number in range(24)], np.uint64)


def hour_and_weekday(seconds: np.ndarray) -> np.ndarray:
    """uint64 [2, rows]: the keys of the hour (0 to 23) and the weekday (0 is Monday)."""
    known = np.isfinite(seconds)
    hours = np.where(known, seconds, 0).astype(np.int64) // 3600
    return _NUMBER_KEYS[np.stack([hours % 24, (hours // 24 + 3) % 7])] * known
