"""Finding when each row of a log happened, and which of its numbers grow as the log goes on."""

import re
from collections.abc import Callable

import numpy as np

from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.preprocessing.cut.groups import Grouping, RowSample, combined, value_counts
from dlrm_pipeline.reading.reader import Reader

_NEARLY_ALL, _MIN_FILLED_SHARE, _MAX_SHARE_OF_ONE_TIME = 0.99, 0.9, 0.6
_MIN_ROWS, _MIN_SHARE_BEYOND = 200, 0.05
# Of the time that a log goes on, the share that most rows of a visit lie within.
_MAX_SHARE_FOR_A_VISIT = 0.05
_EVENT_NAME = re.compile(
    r"((event|log|request|impression)[ _-]?)?(date|day|hour|dt|ts|(date)?time(stamp)?)(_ms)?", re.I
)
_ATTRIBUTE_NAME = re.compile(
    r"birth|(?<![a-z])dob|sign(ed)?[ _-]?up|regist|joined|join[ _-]?date|releas|publish|launch|install|expir|since"
    r"|(?<![a-z])(last|first|prev)",
    re.IGNORECASE,
)


def likeliest_time(names: list[str], open_reader: Callable[[str], Reader]) -> str | None:
    """Choose among time columns: by a plain name, then by being sorted, then by having the most values."""

    def likelihood(name: str) -> tuple[bool, bool, int]:
        block = open_reader(name).first_block()
        seconds = np.empty(0) if block is None or block.seconds is None else block.seconds
        times = len(np.unique(seconds))
        return bool(_EVENT_NAME.fullmatch(name)), times > 1 and _is_sorted(seconds), times

    return max(names, key=likelihood) if len(names) > 1 else next(iter(names), None)


def is_named_as_attribute(name: str) -> bool:
    """Whether a date is named as that of a user or an item, and not of an event."""
    return bool(_ATTRIBUTE_NAME.search(name))


def reason_against_time(name: str, sample: RowSample, schema: Schema, grouping: Grouping | None) -> str | None:
    """Why the sample's seconds, which are of the column `name`, cannot be when its rows happened."""
    seconds = sample.seconds
    if np.mean(~np.isnan(seconds)) < _MIN_FILLED_SHARE:
        return "many rows have none"
    if np.unique(seconds, return_counts=True)[1].max() > _MAX_SHARE_OF_ONE_TIME * len(seconds):
        return "most rows have the same"
    if _EVENT_NAME.fullmatch(name) or _is_sorted(seconds) or _is_sorted(-seconds):
        return None
    # All rows of one visit may have the time at which it began.
    visits = len(value_counts(grouping.keys(sample))) if grouping else 0
    for column in schema.having("categorical"):
        keys = sample.keys[column.name]
        rows = value_counts(keys)
        repeated, pairs = np.count_nonzero(rows > 1), value_counts(combined([keys, seconds.view(np.uint64)])[keys != 0])
        has_one_each = len(pairs) - len(rows) < (1 - _NEARLY_ALL) * repeated
        if has_one_each and len(rows) != visits and rows[rows > 1].sum() > len(keys) / 10:
            return f"each {column.name} has just one"
    return None


def are_brief(sample: RowSample, grouping: Grouping) -> bool:
    """Whether the rows of a group are close in time, as those of a visit are and those of a user are not."""
    keys = grouping.keys(sample)
    is_placed = (keys != 0) & ~np.isnan(sample.seconds)
    if not is_placed.any():
        return True
    numbers, seconds = np.unique(keys[is_placed], return_inverse=True)[1], sample.seconds[is_placed]
    began = np.full(numbers.max() + 1, np.inf)
    np.minimum.at(began, numbers, seconds)
    span = np.quantile(seconds, 0.95) - np.quantile(seconds, 0.05)
    return bool(np.quantile(seconds - began[numbers], 0.9) <= _MAX_SHARE_FOR_A_VISIT * span)


def mostly_follow(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether the later seconds come after the earlier ones, but for a few stray ones."""
    if np.isnan(earlier).all() or np.isnan(later).all():
        return True
    return bool(np.nanquantile(later, 0.1) >= np.nanquantile(earlier, 0.9))


def running_counts(sample: RowSample, schema: Schema, is_timed: bool) -> tuple[str, ...]:
    """The numbers that never fall for one id, and that outgrow their earlier range, as an ad's views so far do."""
    order = np.argsort(sample.seconds, kind="stable") if is_timed else np.arange(len(sample.rows))
    categories = [sample.keys[column.name][order] for column in schema.having("categorical")]

    def counts_for_each_id(values: np.ndarray, keys: np.ndarray) -> bool:
        by_id = np.argsort(keys, kind="stable")
        steps = np.diff(values[by_id])[np.diff(keys[by_id]) == 0]
        return bool(np.count_nonzero(steps < 0) < (1 - _NEARLY_ALL) * np.count_nonzero(steps > 0))

    return tuple(
        name
        for name, values in zip(schema.scalars, np.nan_to_num(sample.dense[order].T), strict=False)
        if _outgrows_its_range(values) and any(counts_for_each_id(values, keys) for keys in categories)
    )


def _outgrows_its_range(values: np.ndarray) -> bool:
    """A file that is sorted by the number does not count."""
    if len(values) < _MIN_ROWS or _is_sorted(values):
        return False
    earlier, latest = values[: len(values) // 2], values[-len(values) // 8 :]
    return bool(np.mean(latest > np.quantile(earlier, _NEARLY_ALL)) > _MIN_SHARE_BEYOND)


def _is_sorted(values: np.ndarray) -> bool:
    """Several sorted files, one after the other, count as sorted."""
    steps = np.diff(values)
    return bool(np.count_nonzero(steps < 0) <= (1 - _NEARLY_ALL) * np.count_nonzero(steps > 0))
