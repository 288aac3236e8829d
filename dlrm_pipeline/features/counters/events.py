"""From rows to the events that they add to the counts. Preprocessing and `refresh` both count by these rules."""

from collections import Counter

import numpy as np

from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.features.counters.tables import ENTRY, Tables, summed, write_counter_keys
from dlrm_pipeline.reading.reader import RowBlock


def counter_slots(schema: Schema, counted: list[tuple[str, ...]]) -> np.ndarray:
    """For each tuple of columns, their slots, padded with -1."""
    slots = np.full((len(counted), max(map(len, counted))), -1, np.int64)
    for own, names in zip(slots, counted, strict=True):
        own[: len(names)] = [schema.feature(name).start for name in names]
    return slots


def row_events(schema: Schema, block: RowBlock, identities: np.ndarray) -> np.ndarray:
    """An event for each row, under its identity. That of a row with no time has no views."""
    assert block.seconds is not None
    events = np.empty(len(block), ENTRY)
    events["key"], events["second"] = identities | np.uint64(1), np.nan_to_num(block.seconds)
    events["views"] = ~np.isnan(block.seconds) * (block.arrays["weights"].round() if schema.counts_clicks else 1)
    events["clicks"] = events["views"] * block.arrays["labels"]
    return events


def find_copies(keys: np.ndarray, clicks: np.ndarray) -> np.ndarray:
    """The positions of all rows but one of each identity. That one is the first clicked row, or else the first."""
    order = np.lexsort((clicks == 0, keys))
    return order[1:][keys[order[1:]] == keys[order[:-1]]]


def cancel(events: np.ndarray, rows: np.ndarray) -> None:
    events["views"][rows] = events["clicks"][rows] = 0


def without_counted(events: np.ndarray, counted: Tables, notes: Counter[str]) -> np.ndarray:
    """The rows' events, with 0 for what the tables hold already. A click may come after its view was counted."""
    events = events.copy()
    is_too_old = (events["second"] < counted.exact_from) & (events["views"] > 0)
    notes["rows are too old to tell whether the counters hold them already, and are not counted"] += int(
        is_too_old.sum()
    )
    views, clicks = counted.totals(np.ascontiguousarray(events["key"]))
    events["views"][is_too_old | (views > 0)] = 0
    events["clicks"][is_too_old | (clicks > 0)] = 0
    return events


def counter_events(events: np.ndarray, keys: np.ndarray, slots: np.ndarray, only_from: int | None = None) -> np.ndarray:
    """The rows' own events, those of the whole log and those of each counter. `keys` [S, rows] are the rows' values.

    With `only_from`, just those of the counters from that number on.
    """
    counter_keys = np.zeros((1 + len(slots), len(events)), np.uint64)
    write_counter_keys(np.ascontiguousarray(keys), slots, counter_keys[1:])
    is_counted = (events["views"] > 0) | (events["clicks"] > 0)
    parts = [events[is_counted]]
    for own in counter_keys:
        part = parts[0].copy()
        part["key"] = own[is_counted]
        parts.append(summed(part))
    return np.concatenate(parts if only_from is None else [events[:0], *parts[2 + only_from :]])
