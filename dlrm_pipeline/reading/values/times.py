"""Timestamps to seconds since 1970, in UTC."""

from typing import Any

import numpy as np

DAY_SECONDS = 86_400
EXCEL_DAYS_TO_1970 = 25_569
_MAX_EXCEL_DAY = 2_958_466
# As in C's strptime, the years 69 to 99 are those of the 1900s.
_FIRST_OLD_YEAR = 69
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_ZONE = r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_CLOCK = rf"(?P<hour>\d{{1,2}}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AaPp][Mm])?{_ZONE}"
_THEN_CLOCK = rf"(?:(?:T|,? ) ?(?:at )?{_CLOCK})?"
_YEAR, _LONG_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>\d{4})"
_MONTH, _DAY = r"(?P<month>0?[1-9]|1[0-2])", r"(?P<day>0?[1-9]|[12]\d|3[01])"
_MONTH_NAME = rf"(?P<month_name>(?i:{'|'.join(_MONTH_NAMES)}))(?i:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY, _ORDINAL = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[A-Za-z]*,? )?", r"(?:st|nd|rd|th|\.)?"
_PADDED_DATE = r"(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"
_COMPACT_DATE, _HOUR = rf"(?P<year>(?:19|20)\d\d){_PADDED_DATE}", r"(?P<hour>[01]\d|2[0-3])"
# These must mean the same to Python's `re` and to Arrow's RE2.
PATTERNS = {
    "iso": [rf"{_LONG_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_THEN_CLOCK}", rf"{_LONG_YEAR}-{_MONTH}-{_DAY}[T ]{_HOUR}"],
    "day-first": [rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}{_THEN_CLOCK}"],
    "month-first": [rf"{_MONTH}[-/]{_DAY}[-/]{_YEAR}{_THEN_CLOCK}"],
    "year-first": [rf"(?P<year>\d\d)[-/.]{_MONTH}[-/.]{_DAY}{_THEN_CLOCK}"],
    "month-name": [
        rf"{_WEEKDAY}{_DAY}{_ORDINAL}[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}(?:(?:[T:]|,? ) ?(?:at )?{_CLOCK})?",
        rf"{_WEEKDAY}{_MONTH_NAME}[-/ ] ?{_DAY}{_ORDINAL},?[-/ ]{_YEAR}{_THEN_CLOCK}",
        rf"{_WEEKDAY}{_MONTH_NAME}  ?{_DAY} {_CLOCK} {_LONG_YEAR}",
        rf"{_LONG_YEAR}[-/ ]{_MONTH_NAME}[-/ ]{_DAY}{_THEN_CLOCK}",
    ],
    "web-server": [rf"\[{_DAY}/{_MONTH_NAME}/{_LONG_YEAR}:{_CLOCK}\]"],
    "yyyymmdd": [rf"{_COMPACT_DATE}(?:\.0)?"],
    "yymmddhh": [rf"(?P<year>\d\d){_PADDED_DATE}{_HOUR}(?:\.0)?"],
    "compact": [
        rf"{_COMPACT_DATE}[-T _]?{_HOUR}(?::?(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d)(?:\d{{3}})?)?)?"
        rf"(?:\.\d+)?{_ZONE}"
    ],
    "short-compact": [rf"(?P<year>\d\d){_PADDED_DATE}{_HOUR}(?P<minute>[0-5]\d)(?P<second>[0-5]\d)?(?:\.0)?"],
    "clock": [_CLOCK],
}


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
        return epoch_seconds(numbers)
    seconds = np.where(np.isnan(numbers), np.nan, np.inf)
    if form == "excel":
        days = np.where(np.isinf(numbers), arrow.to_numbers(array, decimal=","), numbers)
        valid = (days >= 0) & (days < _MAX_EXCEL_DAY)
        seconds[valid] = np.round((days[valid] - EXCEL_DAYS_TO_1970) * DAY_SECONDS)
    text = pc.utf8_trim_whitespace(arrow.as_text(array))
    # ISO dates are never ambiguous, and are how other tools hand any date back.
    for pattern in dict.fromkeys([*PATTERNS.get(form, ()), *PATTERNS["iso"]]):
        if (unread := np.isinf(seconds)).any():
            seconds[unread] = _parse(text.filter(unread), pattern, always_2000s=form == "yymmddhh")
    return seconds


def epoch_seconds(numbers: np.ndarray) -> np.ndarray:
    for _ in range(3):  # Milliseconds, microseconds and nanoseconds show by their size.
        numbers = np.where(numbers >= 1e11, numbers / 1000, numbers)
    return np.where(np.abs(numbers) >= 1e11, np.inf, np.floor(numbers))


def _parse(text: Any, pattern: str, always_2000s: bool) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    from dlrm_pipeline.reading.values import arrow

    found = pc.extract_regex(text, f"^(?:{pattern})$")
    groups = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def number(name: str, absent: int = 0) -> np.ndarray:
        values = arrow.to_numbers(groups[name]) if name in groups else np.full(len(text), absent)
        return np.nan_to_num(values).astype(np.int64)

    def position(name: str, words: tuple[str, ...]) -> np.ndarray:
        """From 1, and 0 for none of the words."""
        if name not in groups:
            return np.zeros(len(text), np.int64)
        return np.asarray(pc.index_in(pc.utf8_lower(groups[name]), pa.array(words)).fill_null(-1)) + 1

    year = number("year", 1970)
    year += np.where(year >= 100, 0, np.where(always_2000s | (year < _FIRST_OLD_YEAR), 2000, 1900))
    months = position("month_name", _MONTH_NAMES) if "month_name" in groups else number("month", 1)
    month = ((year - 1970) * 12 + months - 1).astype("datetime64[M]")
    date = month.astype("datetime64[D]") + (number("day", 1) - 1)
    hour, minute, second = number("hour"), number("minute"), number("second")
    valid = np.asarray(found.is_valid()) & (date.astype("datetime64[M]") == month)
    valid &= (hour < 24) & (minute < 60) & (second <= 60)
    half = position("half", ("am", "pm"))
    hour = np.where(half > 0, hour % 12 + 12 * (half - 1), hour)
    zone = (number("zone_hour") * 60 + number("zone_minute")) * np.where(position("sign", ("-",)), -60, 60)
    return np.where(valid, date.astype(np.int64) * DAY_SECONDS + hour * 3600 + minute * 60 + second - zone, np.inf)


_NUMBER_KEYS = np.array([int.from_bytes(str(number).encode(), "little") for number in range(24)], np.uint64)


def hour_and_weekday(seconds: np.ndarray) -> np.ndarray:
    """uint64 [2, rows]: the keys of the hour (0 to 23) and the weekday (0 is Monday)."""
    known = np.isfinite(seconds)
    hours = np.where(known, seconds, 0).astype(np.int64) // 3600
    return _NUMBER_KEYS[np.stack([hours % 24, (hours // 24 + 3) % 7])] * known
