"""Filling in a row's history: its items from among sorted events, and their attributes from the side tables."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.cells.key_text import KeyText
from dlrm_pipeline.columns.schema import Schema, schema_of_inputs
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.events.retention import RETAINED_SECONDS, latest_second
from dlrm_pipeline.features.events.sorting import as_events, as_words
from dlrm_pipeline.features.histories.column import HistoryFeatures, histories_of
from dlrm_pipeline.features.joins.joined_source import JoinedKeyText
from dlrm_pipeline.features.joins.joins import Joins
from dlrm_pipeline.features.joins.side_table import SideTable
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import mix, mix_array
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.reader import RowBlock


class ItemAttributes:
    def __init__(self, schema: Schema, joins: Joins | None) -> None:
        self.schema, self.joins = schema, joins or Joins((), schema, True)
        self.histories = [
            history._replace(attributes=attributes)
            for history in histories_of(schema)
            if (attributes := tuple(pair for pair in history.attributes if pair[0].name not in self.joins.ignored))
        ]
        for history in self.histories:
            column, reached = schema.column(history.items.name), self.joins.columns_reached([history.candidate.name])
            if lacking := [own.name for _, own in history.attributes if own.name not in reached]:
                raise PipelineError(
                    f"The items of the history {column.name} bring along {listing(lacking)}, which no table that is "
                    f"joined on {column.item} has. Pass --join FILE:{column.item}."
                )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_parsed"}

    @cached_property
    def _parsed(self) -> dict[str, tuple[SideTable, np.ndarray]]:
        """For each attribute's column: its table, and the keys [slots, rows + 1] of that table's rows."""
        found = {}
        for name in (candidate.name for history in self.histories for _, candidate in history.attributes):
            table = self.joins.table_with(name)
            found[name] = table, self.joins.parsed(table, schema_of_inputs([self.schema.column(name)])).keys
        return found

    def fill(self, keys: np.ndarray) -> dict[str, KeyText]:
        """Fill in the attributes' slots of the uint64 keys [S, rows]. Returns the text behind them."""
        texts: dict[str, KeyText] = {}
        for history in self.histories:
            items, table_rows = keys[history.items.slots], {}
            if (items == items[:, :1]).all():  # The rows of a request share their history, so it is looked up once.
                items = items[:, :1]
            for feature, candidate in history.attributes:
                (table, values), length = self._parsed[candidate.name], feature.length // history.items.length
                if table not in table_rows:
                    table_rows[table] = self.joins.follow(history.candidate.name, items.ravel(), table)
                rows = table_rows[table].reshape(items.shape)
                for slot in range(length):
                    keys[feature.start + slot : feature.slots.stop : length] = values[slot, rows]
                column = self.schema.column(candidate.name)
                texts[feature.name] = JoinedKeyText(None, table, column, rows, self.joins.compose_accents)
        return texts

    def fill_block(self, block: RowBlock) -> None:
        block.key_text |= self.fill(block.keys)


EVENT = np.dtype([("key", np.uint64), ("seconds", np.float64), ("item", np.uint64)])
"""A positive row. `key` is `mix` of the user's key, so that equal ranges of it hold about as many users.

An array of events is sorted by user, then by time, then in the order of the input.
"""


def positive_events(schema: Schema, history: HistoryFeatures, block: RowBlock) -> np.ndarray:
    """Those of the rows that have a user, an item and a time, in the order of the rows."""
    assert block.seconds is not None
    users, items = block.keys[schema.feature(history.per).start], block.keys[history.candidate.start]
    rows = np.flatnonzero((users != 0) & (items != 0) & ~np.isnan(block.seconds) & (block.arrays["labels"] > 0))
    events = np.empty(len(rows), EVENT)
    events["key"], events["seconds"], events["item"] = mix_array(users[rows]), block.seconds[rows], items[rows]
    return events


def merged(saved: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Put new events among the sorted `saved` ones. An event that is given twice counts once."""
    events = events[np.lexsort((events["seconds"], events["key"]))]
    by_item = np.lexsort((events["item"], events["seconds"], events["key"]))
    is_known, places = np.empty(len(events), np.bool_), np.empty(len(events), np.int64)
    find_events(saved, events, is_known, places)
    is_known[by_item[1:]] |= events[by_item[1:]] == events[by_item[:-1]]
    return np.insert(saved, places[~is_known], events[~is_known])


def latest_events(events: np.ndarray, history: HistoryFeatures, exact_from: float) -> np.ndarray:
    """Each user's events from a time on, and as many before it as fill the history."""
    if history.keeps_all:
        return events
    is_kept, length = np.ones(len(events), np.bool_), history.items.length
    is_kept[:-length] = (events["key"][:-length] != events["key"][length:]) | (events["seconds"][length:] >= exact_from)
    return events[is_kept]


def saved_file(schema: Schema, history: HistoryFeatures) -> str:
    """The file of the encoder that holds each user's latest events."""
    return f"history-{histories_of(schema).index(history)}.npy"


@inline
def _first_from(events: np.ndarray, user: np.uint64, seconds: float) -> int:
    low, high = 0, len(events)
    while low < high:
        middle = (low + high) >> 1
        event = events[middle]
        if event.key < user or (event.key == user and event.seconds < seconds):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find_events(events: np.ndarray, others: np.ndarray, known: np.ndarray, places: np.ndarray) -> None:
    """Whether each of `others` is among the events, and where it would go: after all those of its user and time."""
    for index in range(len(others)):
        other, known[index] = others[index], False
        place = _first_from(events, other.key, other.seconds)
        while place < len(events) and events[place].key == other.key and events[place].seconds == other.seconds:
            known[index] |= events[place].item == other.item
            place += 1
        places[index] = place


@kernel
def find_earlier(events: np.ndarray, users: np.ndarray, seconds: np.ndarray, spans: np.ndarray) -> None:
    """For the key of each user, where their events before a time start and stop: `spans` is [2, users]."""
    for row in range(len(users)):
        spans[0, row] = _first_from(events, mix(users[row]), -np.inf)
        spans[1, row] = _first_from(events, mix(users[row]), seconds[row])


@kernel
def _fill(events: np.ndarray, users: np.ndarray, seconds: np.ndarray, items: np.ndarray) -> int:
    length, cut_short = len(items), 0
    for row in range(len(users)):
        if users[row] == 0 or items[0, row] != 0 or np.isnan(seconds[row]):
            continue
        user = mix(users[row])
        start = end = _first_from(events, user, seconds[row])
        while start > max(end - length, 0) and events[start - 1].key == user:
            start -= 1
        for place in range(start, end):
            items[place - start, row] = events[place].item
        cut_short += end < start + length <= len(events) and events[start + length - 1].key == user
    return cut_short


def fill_history(
    schema: Schema, history: HistoryFeatures, events: np.ndarray, keys: np.ndarray, seconds: np.ndarray
) -> int:
    """Fill each empty history in `keys` [S, rows] with its user's last items that are older than the delay.

    Returns the count of rows that got less than a full history although their user has enough events for one.
    """
    return _fill(events, keys[schema.feature(history.per).start], seconds - history.delay, keys[history.items.slots])


class SavedHistories(Enricher):
    """Each user's latest events, with their times: a row from the past then sees none that came at or after its own."""

    name = "history"

    def __init__(self, schema: Schema, events: dict[HistoryFeatures, np.ndarray], joins: Any) -> None:
        self.schema, self.events, self.attributes = schema, events, ItemAttributes(schema, joins)
        self.follows_events = bool(events and schema.event_time)

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        built = (history for history in histories_of(encoder.schema) if history.per)
        events = {history: as_events(encoder.array(saved_file(encoder.schema, history)), EVENT) for history in built}
        return cls(encoder.schema, events, earlier.get("join"))

    def with_options(self, options: ReadOptions, keep: Collection[str], earlier: Mapping[str, Any]) -> Enricher:
        return SavedHistories(self.schema, self.events, earlier.get("join"))

    def fill(self, keys: np.ndarray, dense: np.ndarray, seconds: np.ndarray | None, labelled: bool) -> Counter[str]:
        """Fill in the empty histories of `keys` [S, rows]. Then fill in the attributes of their items.

        A row without a time is taken to be from now, unless it has a label: the saved items may then include its own.
        """
        notes = Counter[str]()
        seconds = np.full(keys.shape[1], np.nan) if seconds is None else seconds
        untimed = np.isnan(seconds)
        for history, events in self.events.items():
            name = history.items.name
            if labelled:
                lacking = np.count_nonzero(untimed & (keys[history.items.start] == 0))
                notes[f"labelled rows have no time, so their {name} is left empty"] = int(lacking)
            times = seconds if labelled else np.where(untimed, np.inf, seconds)
            words = (
                f"rows are older than their user's last saved items, and see only the earlier of those in {name}. For "
                "the whole history of past rows, use the dataset's own splits"
            )
            notes[words] = fill_history(self.schema, history, events, keys, times)
        self.attributes.fill(keys)
        return notes

    @cached_property
    def latest_second(self) -> float:
        return max(latest_second(events["seconds"]) for events in self.events.values())

    def with_events(self, blocks: Sequence[RowBlock], notes: Counter[str]) -> "SavedHistories":
        events = {}
        for history, saved in self.events.items():
            added = np.concatenate([positive_events(self.schema, history, block) for block in blocks])
            exact_from = self.latest_second - RETAINED_SECONDS - history.delay
            events[history] = latest_events(merged(saved, added), history, exact_from)
        return SavedHistories(self.schema, events, self.attributes.joins)

    def with_state_of(self, other: "SavedHistories") -> "SavedHistories | None":
        theirs = {other.schema.column(history.items.name): events for history, events in other.events.items()}
        events = {history: theirs.get(self.schema.column(history.items.name)) for history in self.events}
        fitting = {history: own for history, own in events.items() if own is not None}
        return SavedHistories(self.schema, fitting, self.attributes.joins) if len(fitting) == len(events) else None

    def save_changes(self, path_of: Callable[[str], Path]) -> list[str]:
        for history, events in self.events.items():
            save_array(path_of(saved_file(self.schema, history)), as_words(events))
        return []
