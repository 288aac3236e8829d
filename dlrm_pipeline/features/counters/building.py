"""Counters in preprocessing: choosing them, counting all rows, and writing each row again with its numbers.

That happens before the rows are split or down-sampled, so every row of every input is counted.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.durations import DAY, parse_duration
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.log_record import LogRecord
from dlrm_pipeline.errors import PipelineError, listing, typed
from dlrm_pipeline.features.counters.choice import (
    MAX_COUNTERS,
    MAX_NUMBERS,
    choose_counters,
    choose_timing,
    make_counter,
)
from dlrm_pipeline.features.counters.events import cancel, counter_events, find_copies, row_events, without_counted
from dlrm_pipeline.features.counters.state import (
    UNFILLED_NOTES,
    CounterLayout,
    CounterRecord,
    SavedCounters,
    table_file,
)
from dlrm_pipeline.features.counters.tables import (
    ENTRY,
    NEVER,
    TOO_OLD,
    Tables,
    compacted,
    events_in,
    summed,
    table_of,
    without_idle_keys,
)
from dlrm_pipeline.features.events import sorting
from dlrm_pipeline.features.events.retention import retained_from
from dlrm_pipeline.features.events.sorting import EventSort, map_events, sort_events
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk, rewrite_chunk
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature, Work
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.reading.binding import ColumnRequest, find_column
from dlrm_pipeline.reading.reader import report_notes
from dlrm_pipeline.storage.encoder_files import encoder_file


class CounterPreprocessing(PreprocessingFeature):
    follows_time = True

    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        super().__init__(options, earlier, known)
        self.named = [tuple(name.strip() for name in entry.split("+")) for entry in options.counters]
        self.named_columns = [name for names in self.named for name in names]
        self.saved: SavedCounters | None = earlier.enrichers.get("counter") if earlier else None
        self.added_cells = 0 if self.saved else MAX_NUMBERS * (len(self.named) or MAX_COUNTERS)

    def take_flags(self, roles: Roles) -> None:
        for name in self.named_columns:
            roles.take_as_category(name, "--counters")

    def start(self, wanted: ColumnRequest, features: Sequence[PreprocessingFeature]) -> None:
        schema, delay = wanted.schema, self.options.event_delay
        known, categories = schema.having("counter"), [column.name for column in schema.having("categorical")]
        if not (known or delay):
            raise PipelineError("--counters needs --event-delay: how soon an event reaches the scorer, as in 10m.")
        if known and delay and parse_duration(delay, "--event-delay") != known[0].timing.delay:
            raise PipelineError(
                f"The counters of {self.options.extend or self.options.schema} have a delay of {known[0].delay}. Leave "
                "out --event-delay, or preprocess all the rows anew."
            )
        if not wanted.time or schema.label.role != "label" or not categories:
            raise PipelineError(
                "--event-delay counts the earlier clicks of each id, so it needs a label, a time column and a "
                "categorical one. Name them with --label, --time and --categorical."
            )
        places = {name: find_column(name, categories) for name in self.named_columns}
        if unfit := [name for name, place in places.items() if place is None]:
            raise PipelineError(f"--counters takes categorical columns, unlike {listing(unfit)}. Leave that out.")
        named = (tuple(categories[places[name] or 0] for name in names) for names in self.named)
        counted = {frozenset(column.of) for column in known}
        self.added = list({frozenset(one): one for one in named if frozenset(one) not in counted}.values())
        self.time = wanted.time

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        executor, schema = work.executor, self._choose(chunks, work)
        layout, folder = CounterLayout(schema), executor.files.folder
        copies, counts = folder / "counter-copies.npy", folder / "counter-counts.npy"
        if not layout.counts_copies:
            sort_events(_Copies(work.log), "copies", chunks, executor, [copies])

        earliest = self.saved.record.exact_from if self.saved else NEVER
        (retained,) = executor.run("counters-retain", [partial(retained_from, chunks, work.splitter)])
        exact_from = int(max(retained - layout.timing.delay, earliest))
        idle_since = exact_from - self.options.forget_after * DAY if self.options.forget_after else NEVER
        earlier = self.earlier if self.saved else None
        sort = _Counts(layout, work.log, None if layout.counts_copies else copies, earlier, exact_from, idle_since)
        saved_table = encoder_file(work.out, table_file(0))
        sort_events(sort, "counters", chunks, executor, [counts, saved_table], len(layout.slots) + 2)
        latest = Tables([map_events(saved_table, ENTRY)], layout.timing).latest_second
        CounterRecord(1, exact_from, latest).save(partial(encoder_file, work.out))

        tasks = [partial(_fill_chunk, chunk, schema, counts, earliest) for chunk in chunks]
        results = executor.run("counters", tasks, after=lambda number: chunks[number].remove_rows())
        report_notes(collections.Counter({UNFILLED_NOTES[TOO_OLD]: sum(too_old for _, too_old in results)}))
        for path in (copies, counts):
            path.unlink(missing_ok=True)
        changed = zip(chunks, results, strict=True)
        return [dataclasses.replace(chunk, **changes, schema=schema) for chunk, (changes, _) in changed]

    def _choose(self, chunks: list[Chunk], work: Work) -> Schema:
        """The chunks' schema, with the counters that this job adds."""
        schema, added, executor = chunks[0].schema, self.added, work.executor
        if known := schema.having("counter"):
            settings = known[0].settings()
        else:
            task = partial(choose_timing, chunks, work.splitter, self.time, self.options.event_delay or "")
            (settings,) = executor.run("counters-time", [task])
            if not added:
                (added,) = executor.run("counters-choose", [partial(choose_counters, chunks, work.splitter, settings)])
        schema = Schema((*schema.columns, *(make_counter(tuple(columns), settings) for columns in added)))
        executor.console.say(
            f"Counting the events that are over {settings.get('delay', '0s')} old, in the last "
            f"{listing(settings.get('spans', ()))} and in all time: "
            f"{typed('--counters', *('+'.join(column.of) for column in schema.having('counter')))}"
        )
        return schema


_ROW = np.dtype([("key", np.uint64), ("row", np.int64), ("clicks", np.int64)])


@dataclass(frozen=True)
class _Copies(EventSort):
    """Finds the rows that repeat another."""

    log: LogRecord
    dtype = _ROW

    def events_of(self, chunk: Chunk, notes: collections.Counter[str]) -> np.ndarray:
        rows = np.empty(chunk.rows, _ROW)
        rows["key"] = self.log.identities(chunk.schema, chunk.block())
        rows["row"], rows["clicks"] = chunk.raw_rows(), chunk.clicked()
        return rows

    def arrange(self, saved: list[np.ndarray], spilled: Iterator[np.ndarray]) -> tuple[np.ndarray]:
        events = np.concatenate(list(spilled))
        return (events[find_copies(events["key"], events["clicks"])],)


@dataclass(frozen=True)
class _Counts(EventSort):
    """Gives the table that the rows read, and the smaller one that is saved."""

    layout: CounterLayout
    log: LogRecord
    copies: Path | None
    earlier: Encoder | None
    exact_from: int
    idle_since: int
    dtype = ENTRY

    def saved(self) -> list[np.ndarray]:
        return list(self.earlier.enrichers["counter"].tables.tables) if self.earlier else []

    def events_of(self, chunk: Chunk, notes: collections.Counter[str]) -> np.ndarray:
        events = row_events(chunk.schema, block := chunk.block(), self.log.identities(chunk.schema, block))
        notes["rows have no time, so they get no counters and add to none"] += int(np.isnan(chunk.seconds()).sum())
        if self.copies:
            cancel(events, np.isin(chunk.raw_rows(), map_events(self.copies, _ROW)["row"]))
        if not self.earlier:
            return counter_events(events, block.keys, self.layout.slots)
        # A counter that is added today has counted none of the rows that the others hold already.
        saved, slots = self.earlier.enrichers["counter"], self.layout.slots
        new_events, kept = without_counted(events, saved.tables, notes), len(saved.layout.slots)
        added = [counter_events(events, block.keys, slots, only_from=kept)] if kept < len(slots) else []
        return np.concatenate([counter_events(new_events, block.keys, slots[:kept]), *added])

    def arrange(self, saved: list[np.ndarray], spilled: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        parts, room = list(map(events_in, saved)), 2 * sorting.PARTITION_EVENTS
        for events in spilled:
            parts.append(events)
            # One key may have events in every spill file. Summed, it has at most one for each second.
            if sum(map(len, parts)) > room:
                parts = [summed(np.concatenate(parts))]
                room = max(room, 2 * len(parts[0]))
        table = table_of(np.concatenate(parts))
        kept = without_idle_keys(compacted(table, self.exact_from, self.layout.timing), self.idle_since)
        return table[table["key"] & np.uint64(1) == 0], kept


def _fill_chunk(chunk: Chunk, schema: Schema, counts: Path, exact_from: int) -> tuple[dict[str, Any], int]:
    """Task: write a chunk again, in the new schema. Returns its fields that change, and its rows that are too old."""
    block, layout = chunk.block(), CounterLayout(schema)
    dense = np.full((chunk.rows, len(schema.dense)), np.nan, np.float32)
    for name, places in chunk.schema.arrays["dense"].columns.items():
        dense[:, schema.array_slices[name][1]] = block.arrays["dense"][:, places]
    block.arrays["dense"] = dense
    tables = Tables([map_events(counts, ENTRY)], layout.timing, exact_from)
    too_old = layout.fill(tables, block.keys, dense, chunk.seconds())[TOO_OLD]
    return rewrite_chunk(chunk, block), too_old
