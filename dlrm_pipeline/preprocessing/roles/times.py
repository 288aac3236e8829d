"""Telling how a column writes its times, and pairing a date with the clock beside it."""

import re
from collections.abc import Callable
from typing import Any

from dlrm_pipeline.errors import PipelineError, listing, typed
from dlrm_pipeline.preprocessing.roles import names
from dlrm_pipeline.preprocessing.roles.values import Guess, Values
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.values.amounts import DURATION
from dlrm_pipeline.reading.values.times import PATTERNS
from dlrm_pipeline.schema import FORMS, Column

_OFFSETS = "For offsets from the start of the log, the form is epoch. "
_DIGITS_ONLY = ("yyyymmdd", "compact", "yymmddhh", "short-compact", "epoch", "excel")
_EPOCH = re.compile(r"([12]\d{9}|[3-9]\d{8})(\d{3}){0,3}(\.\d+)?")
_RECENT_EPOCH = re.compile(r"(1[0-8]\d{8}|9\d{8})(\d{3})?")
# The days of the years 1982 to 2064.
_EXCEL_DAY = re.compile(r"[3-5]\d{4}([.,]\d+)?")
_LIKE_A_VERSION = re.compile(r"(?!\d\d[-.]\d\d[-.](\d\d){1,2}$)\d{1,4}([-.])\d\d?\2\d\d?")
_TIME_OF_DAY = re.compile(r"[T ]\s?(?!0?0:00(:00(\.0+)?)?(Z|\+00:?00)?$)\d\d?:\d\d|[-/]\d\d[T ](?!00)\d\d$")
_TIME_ON_A_CLOCK = re.compile(r"([01]?\d|2[0-3]):")
_DURATION_NAME = re.compile(r"time[ _-]?(on|in|to|since)(?-i:(?![a-z]))|spent|elapsed|watch|play", re.IGNORECASE)
_REASON = "timestamps, used as hour and weekday"


def _test(form: str) -> Callable[[str], Any]:
    if form in PATTERNS:
        patterns = list(map(re.compile, PATTERNS[form]))
        return lambda cell: any(pattern.fullmatch(cell) for pattern in patterns)
    return (_EPOCH if form == "epoch" else _EXCEL_DAY).fullmatch


def _fits(values: Values, form: str) -> bool:
    if not values.mostly(_test(form)):
        return False
    if form == "short-compact" and values.mostly(_RECENT_EPOCH.fullmatch):
        # A few seconds since 1970 can pass for yymmddHHMM by chance. Many, over several days, cannot.
        return len(values.counts) >= 50 and len({cell[:6] for cell in values.counts}) > 1
    return form != "excel" or _has_excel_days(values)


def _detect_form(values: Values, digits_too: bool) -> str | None:
    forms = [form for form in FORMS["time"] if form not in _DIGITS_ONLY] + list(_DIGITS_ONLY if digits_too else ())
    shares = {form: values.share(_test(form)) for form in forms if _fits(values, form)}
    best = [form for form in shares if shares[form] == max(shares.values())]
    if "year-first" in best and len(best) > 1:
        # Of a date's first and last number, the year is the one that changes less.
        parts = [re.split(r"\D", cell) for cell in filter(_test("year-first"), values.counts)]
        is_year_first = len({part[0] for part in parts}) < len({part[2] for part in parts})
        best = ["year-first"] if is_year_first else [form for form in best if form != "year-first"]
    if best[:2] == ["day-first", "month-first"]:
        raise PipelineError(
            f"Column {values.name}: {values.example!r} may have the day or the month first. Pass "
            + " or ".join(typed("--time", f"{values.name}:{form}") for form in best[:2])
            + "."
        )
    return next(iter(best), None)


def guess_time(values: Values) -> Guess | None:
    name, hinted = values.name, names.hints_at_time(values.name)
    if not hinted and values.mostly(_LIKE_A_VERSION.fullmatch) and not values.mostly(re.compile(r"\d{4}-").match):
        return None
    if values.mostly(re.compile(DURATION).fullmatch, 0.95) and (
        _is_named_like_a_duration(name) or not values.mostly(_TIME_ON_A_CLOCK.match)
    ):
        return Guess(Column(name, "dense", "duration"), "durations, as seconds")
    form = _detect_form(values, digits_too=hinted)
    if form == "clock":
        return Guess(Column(name, "time", form), "times of day, used as the hour")
    if form:
        return Guess(Column(name, "time", form), _REASON)
    if hinted or names.hinted_role(name) or len(values.counts) < max(20, values.total / 2):
        return None
    if values.mostly(_test("compact"), 1):
        return Guess(Column(name, "time", "compact"), _REASON)
    if values.mostly(_RECENT_EPOCH.fullmatch, 1) and _spans_like_a_log(values):
        doubt = (
            f"Column {name} is read as times, as values such as {values.example} look like a count from 1970. If they "
            f"are not, pass {typed('--dense', name)} or {typed('--categorical', name)}."
        )
        return Guess(Column(name, "time", "epoch"), _REASON, doubt)
    return None


def _has_excel_days(values: Values) -> bool:
    """Durations can be of the same size, but are not within a few years' worth of each other."""
    days = [naming.as_number(cell) for cell in filter(_EXCEL_DAY.fullmatch, values.counts)]
    return "date" in values.name.lower() or (
        max(days) - min(days) < 4000 and not _is_named_like_a_duration(values.name)
    )


def _is_named_like_a_duration(name: str) -> bool:
    return bool(_DURATION_NAME.search(name)) or names.hinted_role(re.sub("(?i)time|bid", "", name)) == "dense"


def _spans_like_a_log(values: Values) -> bool:
    seconds = [int(cell[:-3] if len(cell) > 10 else cell) for cell in values.counts]
    return max(3600, 2 * len(seconds)) < max(seconds) - min(seconds) < 20 * 365 * 86_400


def flagged_time(values: Values, form: str) -> Column:
    """The column for --time, with the form that the flag gives or else the one that fits."""
    name = values.name
    if others := [other for other in _DIGITS_ONLY if form == "epoch" and other != form and _fits(values, other)]:
        raise PipelineError(
            f"Column {name} holds values such as {values.example}, which are not a count from 1970 but dates of "
            f"the form {others[0]}. Pass {typed('--time', name + ':' + others[0])}."
        )
    if not (found := form or _detect_form(values, digits_too=True)):
        raise PipelineError(
            f"Column {name} holds values such as {listing(map(repr, list(values.counts)[:2])) or 'none'}, which are "
            f"not times of a known form. {_OFFSETS if values.mostly(str.isdecimal) else ''}Pass "
            f"{typed('--time', f'{name}:FORM')} with one of {', '.join(FORMS['time'])}."
        )
    return Column(name, "time", found)


def doubt_about(column: Column, values: Values) -> str:
    """Seconds from the start of a log are no epoch, but are allowed, as they can still order its rows."""
    if column.form != "epoch" or not values.mostly(lambda cell: abs(naming.as_number(cell)) < 1e8):
        return ""
    return (
        f"Column {column.name} is read as seconds since 1970, and values such as {values.example} fall before 1974. "
        "Offsets in any unit order the rows rightly, but give true hours only if they are seconds, and not "
        f"milliseconds. If it is an amount, pass {typed('--dense', column.name)}."
    )


def is_date_alone(column: Column, values: Values) -> bool:
    if column.form == "excel":
        return values.mostly(re.compile(r"\d+([.,]0+)?").fullmatch, 1)
    return column.form not in (
        "clock",
        "compact",
        "short-compact",
        "epoch",
        "yymmddhh",
        "web-server",
    ) and not values.share(_TIME_OF_DAY.search)
