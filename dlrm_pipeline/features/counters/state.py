"""The counts that travel with an encoder: scoring reads them, and `refresh` adds to them."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from dlrm_pipeline.base import records
from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.base.files import write_json
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.features.counters.events import (
    cancel,
    counter_events,
    counter_slots,
    find_copies,
    row_events,
    without_counted,
)
from dlrm_pipeline.features.counters.tables import ENTRY, Tables, compacted, events_in, table_of
from dlrm_pipeline.features.events.retention import RETAINED_SECONDS
from dlrm_pipeline.features.events.sorting import as_events, as_words
from dlrm_pipeline.reading.reader import RowBlock

RECORD_FILE = "counter-0.json"
# A refresh adds a table, and merges it with those before it that are not so many times as large. There are thus few
# tables, and each event is rewritten only a few times.
_GROWTH = 4
UNFILLED_NOTES = (
    "rows have no time, so they are scored without counters",
    "rows are later than the events that the counters hold, so they are scored without counters. Bring those up to "
    "date with refresh: a row reads only the events before it, so they may include its own",
    "rows are older than the single events that the counters keep, so they get no counters",
)


def table_file(number: int) -> str:
    return f"counter-{number}.npy"


@dataclass(frozen=True)
class CounterRecord:
    tables: int
    exact_from: int
    """Up to this second or any later one, the tables give exact counts, and tell which rows they hold."""
    latest_second: int

    def save(self, path_of: Callable[[str], Path]) -> None:
        write_json(path_of(RECORD_FILE), records.to_json(self))


def read_record(encoder: Encoder) -> CounterRecord:
    with encoder.files.reading(RECORD_FILE) as path:
        return records.from_json(CounterRecord, json.loads(path.read_bytes()))


class CounterLayout:
    """Where a schema's counters take their values from, and where their numbers go."""

    def __init__(self, schema: Schema) -> None:
        columns = schema.having("counter")
        self.timing, self.counts_copies = columns[0].timing, columns[0].counts_copies
        self.slots = counter_slots(schema, [column.of for column in columns])
        places = [schema.array_slices[column.name][1] for column in columns]
        self.numbers = slice(places[0].start, places[-1].stop)

    def fill(self, tables: Tables, keys: np.ndarray, dense: np.ndarray, seconds: np.ndarray) -> list[int]:
        return tables.fill(self.slots, np.ascontiguousarray(keys), seconds, dense, self.numbers.start)


class SavedCounters(Enricher):
    name, follows_events = "counter", True

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.layout, self.record = encoder, CounterLayout(encoder.schema), read_record(encoder)
        words = (encoder.array(table_file(number), verify=False) for number in range(self.record.tables))
        self.tables = Tables([as_events(one, ENTRY) for one in words], self.layout.timing, self.record.exact_from)
        self._saved_tables = self.record.tables
        """How many of the first tables are still those of the encoder's files."""
        self._checked_tables = 0

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        return cls(encoder)

    def load(self) -> None:
        """Check the files. That takes time in step with their size, so a refresh checks only those that it rewrites."""
        while self._checked_tables < self._saved_tables:
            self.encoder.array(table_file(number := self._checked_tables))
            self._checked_tables = number + 1

    def fill(self, keys: np.ndarray, dense: np.ndarray, seconds: np.ndarray | None, labelled: bool) -> Counter[str]:
        assert seconds is not None
        self.load()
        unfilled = self.layout.fill(self.tables, keys, dense, seconds)
        return Counter(dict(zip(UNFILLED_NOTES, unfilled, strict=True)) if any(unfilled) else None)

    @property
    def latest_second(self) -> float:
        return self.record.latest_second

    def with_events(self, blocks: Sequence[RowBlock], notes: Counter[str]) -> "SavedCounters":
        schema, log, old = self.encoder.schema, self.encoder.record.log, self.tables
        assert log is not None
        rows = np.concatenate([row_events(schema, block, log.identities(schema, block)) for block in blocks])
        if not self.layout.counts_copies:
            cancel(rows, find_copies(rows["key"], rows["clicks"]))
        keys = np.concatenate([block.keys for block in blocks], axis=1)
        tables, added = list(old.tables), counter_events(without_counted(rows, old, notes), keys, self.layout.slots)
        if not len(added):
            return self
        while tables and len(tables[-1]) < _GROWTH * len(added):
            if len(tables) <= self._saved_tables:
                self.encoder.array(table_file(len(tables) - 1))
            added = np.concatenate([events_in(tables.pop()), added])
        table, exact_from = table_of(added), old.exact_from
        if not tables:
            exact_from = max(exact_from, self.record.latest_second - RETAINED_SECONDS - old.timing.delay)
            table = compacted(table, exact_from, old.timing)
        new = copy.copy(self)
        new.tables = Tables([*tables, table], old.timing, exact_from)
        new.record = CounterRecord(len(tables) + 1, exact_from, new.tables.latest_second)
        new._saved_tables = min(len(tables), self._saved_tables)
        return new

    def with_state_of(self, other: "SavedCounters") -> "SavedCounters | None":
        """A key depends on its counter's columns and place alone, so another model's tables may serve as well."""
        ours, theirs = ([column.of for column in one.encoder.schema.having("counter")] for one in (self, other))
        if ours != theirs[: len(ours)] or self.layout.timing != other.layout.timing:
            return None
        new = copy.copy(other)
        new.layout = self.layout
        return new

    def save_changes(self, path_of: Callable[[str], Path]) -> list[str]:
        self.record.save(path_of)
        for number in range(self._saved_tables, self.record.tables):
            save_array(path_of(table_file(number)), as_words(self.tables.tables[number]))
        return list(map(table_file, range(self._saved_tables)))
