"""Finding when each row of a log happened, and which of its numbers grow as the log goes on."""

from collections.abc import Callable

import numpy as np

from dlrm_pipeline.preprocessing.cut.groups import Grouping
from dlrm_pipeline.preprocessing.cut.sample import RowSample, combined, value_counts
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.schema import Schema

_NEARLY_ALL = 0.99
_MIN_TIMES = 5
_MIN_ROWS, _MIN_SHARE_BEYOND = 200, 0.05


def likeliest_time(names: list[str], open_reader: Callable[[str], Reader]) -> str | None:
    """Of several time columns, the one with the most values in the first rows, among any that those are sorted by."""

    def likelihood(name: str) -> tuple[bool, int]:
        block = open_reader(name).first_block()
        seconds = np.empty(0) if block is None or block.seconds is None else block.seconds
        times = len(np.unique(seconds))
        return times > 1 and _is_sorted(seconds), times

    return max(names, key=likelihood) if len(names) > 1 else next(iter(names), None)


def is_event_time(sample: RowSample, schema: Schema, grouping: Grouping | None) -> bool:
    """False for a time that many rows lack, or that belongs to one of their ids, as a user's date of birth does."""
    seconds = sample.seconds
    if np.mean(~np.isnan(seconds)) < _NEARLY_ALL or len(np.unique(seconds)) < _MIN_TIMES:
        return False
    if _is_sorted(seconds) or _is_sorted(-seconds):
        return True
    # All rows of one visit may have the time at which it began.
    visits = len(value_counts(combined([sample.keys[name] for name in grouping.columns]))) if grouping else 0
    for keys in (sample.keys[column.name] for column in schema.having("categorical")):
        values = len(value_counts(keys))
        repeats = np.count_nonzero(keys) - values
        further_times = len(value_counts(combined([keys, seconds.view(np.uint64)])[keys != 0])) - values
        if values != visits and repeats > len(keys) / 10 and further_times < (1 - _NEARLY_ALL) * repeats:
            return False
    return True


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
