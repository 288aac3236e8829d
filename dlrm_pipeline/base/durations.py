"""Durations as users write them, such as 30s, 10m, 1h30m and 7d, and times as they read them."""

import re
import time
from datetime import timedelta
from typing import Any

from dlrm_pipeline.errors import PipelineError

MINUTE, HOUR, DAY = 60, 3600, 86_400
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "min": MINUTE, "s": 1}
_PART = r"(\d{1,6}(?:\.\d+)?) ?(w|d|h|min|m|s) ?"


def parse_duration(given: Any, flag: str) -> int:
    """The whole seconds of a text or a timedelta. A bare number has no unit, so only 0 is taken."""
    if isinstance(given, timedelta) and given >= timedelta(0):
        return round(given.total_seconds())
    if not re.fullmatch(f"0|({_PART})+", text := str(given).strip()):
        raise PipelineError(f"{flag} takes a duration with its unit, as in 30s, 10m, 2h or 1d, and not {given!r}.")
    return round(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text)))


def format_duration(seconds: int) -> str:
    """The text that `parse_duration` reads as these seconds."""
    parts = []
    for unit in "dhms":
        count, seconds = divmod(seconds, _UNITS[unit])
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts) or "0s"


def format_time(second: float) -> str:
    """A time in seconds since 1970, as a date and a time of day in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(second))
