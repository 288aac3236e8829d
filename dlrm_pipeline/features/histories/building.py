"""Histories in preprocessing: taking --history and --per, and building a history from the earlier rows.

They are built between reading and splitting, so that every row of every input takes part. The positive rows are sorted
by user and time into one file, in two passes like those of the shuffle. Each chunk then looks its rows up in a mapping
of that file, and is written again with their histories.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import npy_header, write_at
from dlrm_pipeline.base.files import replacing
from dlrm_pipeline.columns.column import Column, Flag, Guess
from dlrm_pipeline.columns.lists import list_column, list_flag
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.errors import PipelineError, typed, warn
from dlrm_pipeline.features.histories.column import ATTRIBUTE_ROLES, History, HistoryFeatures, histories_of
from dlrm_pipeline.features.histories.events import (
    EVENT,
    WORDS_PER_EVENT,
    ItemAttributes,
    as_events,
    fill_history,
    first_of_user,
    make_events,
    mark_known,
    saved_file,
)
from dlrm_pipeline.features.joins.joins import JoinPreprocessing
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk, rewrite_chunk
from dlrm_pipeline.preprocessing.executor import Executor, WorkingFiles
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature
from dlrm_pipeline.preprocessing.frequency_filter import VocabularyState
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.roles.flags import named_times
from dlrm_pipeline.reading.binding import ColumnRequest, spelled_as
from dlrm_pipeline.storage.encoder_files import encoder_file

PARTITION_ROWS = 1 << 20
# Each partition reads from each spill file. To keep so many rows in a read, partitions grow as the root of the data.
MIN_READ_ROWS = 1 << 12


_NO_EVENTS = np.empty(0, EVENT)


class HistoryPreprocessing(PreprocessingFeature):
    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        super().__init__(options, earlier, known)
        self.flags = [_parse_flag(entry) for entry in options.history]
        """For each history, its name, and the flag of its item column."""
        self.named_columns = [name for name, _ in self.flags]

    def take_flags(self, roles: Roles) -> None:
        per, is_any_built = self.options.per, False
        for name, item in self.flags:
            is_built = bool(per and not roles.matches(name))
            is_any_built |= is_built
            for column in [name] if is_built else roles.resolve(name, "--history"):
                roles.claim(column, "history")
                if not self._repeats_earlier(column, item):
                    roles.assign(Guess(self._column(roles, column, item, is_built), "--history"))
            roles.take_as_category(item.name, "--history")
        if per and not is_any_built:
            raise PipelineError(
                "--per builds each column of --history that the input lacks, and there is none. Give --history a new "
                f"name, as in --history clicked=ITEM_COL:20, or leave out {typed('--per', per)}."
            )
        if per:
            roles.take_as_category(per, "--per")

    def _repeats_earlier(self, name: str, item: Flag) -> bool:
        """With --extend, the flags that added a history can stay on later days."""
        for old in self.earlier.schema.having("history") if self.earlier and not self.options.schema else ():
            per = self.options.per if old.per and self.options.per else old.per
            pairs = (name, old.name), (item.name, old.item), (per, old.per)
            if all(spelled_as(new, [known]) == known for new, known in pairs):
                return item.max_length == old.max_length and not item.form
        return False

    def _column(self, roles: Roles, name: str, item: Flag, is_built: bool) -> History:
        settings: dict[str, Any] = {"max_length": item.max_length, "item": roles.resolve(item.name, "--history")[0]}
        if is_built:
            return History(name, per=roles.resolve(self.options.per or "", "--per")[0], **settings)
        listed = list_column(roles.values(name), item.form, item.max_length)
        return History(name, listed.form, listed.missing, brackets=listed.brackets, **settings)

    def complete_roles(self, roles: Roles) -> None:
        dates = [column.name for column in roles.having("time") if column.form != "clock"]
        dates = [roles.resolve(name, "--time")[0] for name in named_times(self.options)[:1]] or dates
        for column in roles.having("history"):
            if (guess := roles.chosen[column.name]).reason == "--history":
                joined = (roles.chosen[name].column for name in roles.first.joined_by(column.item))
                attributes = tuple(one.name for one in joined if one.role in ATTRIBUTE_ROLES)
                time = dates[0] if column.per and len(dates) == 1 else ""
                roles.assign(guess.with_settings(attributes=attributes, time=time))

    def start(self, wanted: ColumnRequest, features: Sequence[PreprocessingFeature]) -> None:
        joins = next((feature.joins for feature in features if isinstance(feature, JoinPreprocessing)), None)
        self.schema, self.attributes = wanted.schema, ItemAttributes(wanted.schema, joins)
        self.fill_block = None if self.schema.event_time else self.attributes.fill_block

    def build(self, chunks: list[Chunk], executor: Executor, out: Path) -> list[Chunk]:
        """Write the chunks again with their histories, and save each user's latest events."""
        built = [
            _EventSort(self.schema, one, executor.files, self.earlier) for one in histories_of(self.schema) if one.per
        ]
        if not (sorts := [_sort_events(sort, chunks, executor, out) for sort in built]):
            return chunks
        tasks = [partial(_fill_chunk, chunk, sorts, self.attributes) for chunk in chunks]
        results = executor.run("histories", tasks, after=lambda number: chunks[number].remove_rows())
        for sort in sorts:
            sort.sorted_path.unlink(missing_ok=True)
        return [dataclasses.replace(chunk, **changes) for chunk, changes in zip(chunks, results, strict=True)]

    def finish(self, encoder: Encoder, out: Path) -> None:
        if self.earlier and self.options.forget_after:
            _forget_users(encoder, self.earlier, out)


def _parse_flag(entry: str) -> tuple[str, Flag]:
    name, _, rest = entry.partition("=")
    if not name or not (item := list_flag(rest, "history")) or re.search(r":(first|last)(:|$)", rest[len(item.name) :]):
        raise PipelineError(
            "--history takes the column, the column of its items and its maximum length, as in viewed=item_id:20 or "
            f"viewed=item_id:20:space, not {entry!r}."
        )
    return name.strip(), item._replace(name=item.name.strip())


@dataclass(frozen=True)
class _EventSort:
    """What the tasks for one history share. A partition is a range of users."""

    schema: Schema
    history: HistoryFeatures
    files: WorkingFiles
    earlier: Encoder | None
    """The encoder whose saved events --extend continues."""
    partitions: int = 1

    @property
    def name(self) -> str:
        return f"history-{histories_of(self.schema).index(self.history)}"

    @property
    def sorted_path(self) -> Path:
        return self.files.folder / f"{self.name}.events"

    def spill_file(self, number: int) -> str:
        return f"{self.name}-{number}.spill"

    def latest_file(self, partition: int) -> str:
        return f"{self.name}-{partition}.latest"

    def saved_events(self) -> np.ndarray:
        return _saved_events(self.earlier, self.history)

    def sorted_events(self) -> np.ndarray:
        return np.asarray(np.memmap(self.sorted_path, EVENT, "r")) if self.sorted_path.stat().st_size else _NO_EVENTS

    def bounds(self, events: np.ndarray) -> list[int]:
        """Where each partition begins among events that are sorted by user, and then their count."""
        users = (np.uint64(partition * 2**64 // self.partitions) for partition in range(self.partitions))
        return [*(first_of_user(events, user) for user in users), len(events)]


def _saved_events(encoder: Encoder | None, history: HistoryFeatures) -> np.ndarray:
    for earlier in histories_of(encoder.schema) if encoder else ():
        if encoder and earlier.per and earlier.items.name == history.items.name:
            return as_events(encoder.array(saved_file(encoder.schema, earlier)))
    return _NO_EVENTS


def _forget_users(encoder: Encoder, earlier: Encoder, out: Path) -> None:
    """For --forget-after: keep the saved events of users who have an id, are candidates or have a new event."""
    for history in (one for one in histories_of(encoder.schema) if one.per):
        name = saved_file(encoder.schema, history)
        events, state = as_events(encoder.array(name)), VocabularyState.read(encoder, history.per)
        blocks = [events[start : start + PARTITION_ROWS] for start in range(0, len(events), PARTITION_ROWS)]
        saved, users = _saved_events(earlier, history), Dictionary()
        users.add(mix_array(np.concatenate([state.keys, state.candidates["key"]])))
        for block in blocks:
            mark_known(saved, block, is_old := np.empty(len(block), np.bool_))
            users.add(block["user"][~is_old])
        stays = [users.find(block["user"].copy()) > 0 for block in blocks]
        header = npy_header(np.uint64, (sum(int(mask.sum()) for mask in stays), WORDS_PER_EVENT))
        kept = (block[mask] for block, mask in zip(blocks, stays, strict=True))
        with replacing(encoder_file(out, name)) as path:
            write_at(path, 0, chain([np.frombuffer(header, np.uint8)], kept))


def _sort_events(sort: _EventSort, chunks: list[Chunk], executor: Executor, out: Path) -> _EventSort:
    saved = sort.saved_events()
    rows = len(saved) + sum(chunk.rows for chunk in chunks)
    partition_rows = max(PARTITION_ROWS, math.isqrt(rows * MIN_READ_ROWS))
    sort = dataclasses.replace(sort, partitions=math.ceil(rows / partition_rows))
    groups: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        groups.setdefault(chunk.first_row // partition_rows, []).append(chunk)
    tasks = [partial(_spill_events, sort, group, number) for number, group in enumerate(groups.values())]
    spills = executor.run(f"{sort.name}-gather", tasks)
    _report(sort.history, spills)

    bounds = np.array([spill["bounds"] for spill in spills])
    starts = (bounds.sum(axis=0) + sort.bounds(saved)).tolist()
    sorts = [partial(_sort_partition, sort, at, bounds[:, at : at + 2], starts[at]) for at in range(sort.partitions)]
    latest = executor.run(f"{sort.name}-sort", sorts)
    path = encoder_file(out, saved_file(sort.schema, sort.history))
    executor.run(f"{sort.name}-save", [partial(_save_latest, sort, latest, path)])
    for name in (*map(sort.spill_file, range(len(spills))), *map(sort.latest_file, range(sort.partitions))):
        sort.files.remove(name)
    return sort


def _spill_events(sort: _EventSort, chunks: list[Chunk], number: int) -> dict[str, Any]:
    """Task: write the events of some chunks, sorted by user."""
    parts, unplaced = [], 0
    for chunk in chunks:
        users, items = (chunk.slot_keys(name)[0] for name in (sort.history.per, sort.history.candidate.name))
        seconds = chunk.seconds()
        is_placed = (users != 0) & ~np.isnan(seconds)
        rows = np.flatnonzero(is_placed & (items != 0) & (chunk.array("labels") > 0))
        parts.append(make_events(users[rows], seconds[rows], items[rows]))
        unplaced += chunk.rows - int(np.count_nonzero(is_placed))
    events = np.concatenate(parts)
    events = events[np.argsort(events["user"], kind="stable")]
    # Yesterday's held-out rows may be today's input, and must not enter the histories twice.
    saved, known = sort.saved_events(), np.empty(len(events), np.bool_)
    mark_known(saved, events, known)
    events = events[~known]
    sort.files.write(sort.spill_file(number), 0, [events])
    return {"bounds": sort.bounds(events), "unplaced": unplaced, "known": int(known.sum())}


def _report(history: HistoryFeatures, spills: list[dict[str, Any]]) -> None:
    name = history.items.name
    if unplaced := sum(spill["unplaced"] for spill in spills):
        warn(f"{unplaced:,} rows lack their {history.per} or their time, so they get no {name} and add to none.")
    if known := sum(spill["known"] for spill in spills):
        warn(
            f"{known:,} positive rows are in the saved {name} already, and count once. Only each user's last "
            f"{history.items.length} items were saved, so rows from that time may get a shorter {name}."
        )


def _sort_partition(sort: _EventSort, partition: int, spilled: np.ndarray, start: int) -> int:
    """Task: write a partition's events in order, and apart from them each user's latest. Returns the count of those.

    `spilled` [spill files, 2] bounds the partition in each file, and `start` is its place among all events.
    """
    saved = sort.saved_events()
    parts = [saved[slice(*sort.bounds(saved)[partition : partition + 2])]]
    for number, (first, end) in enumerate(spilled.tolist()):
        if end > first:
            parts.append(sort.files.read(sort.spill_file(number), first * EVENT.itemsize, EVENT, end - first))
    events = np.concatenate(parts)
    events = events[np.lexsort((events["seconds"], events["user"]))]
    write_at(sort.sorted_path, start * EVENT.itemsize, [events])
    length, is_latest = sort.history.items.length, np.ones(len(events), np.bool_)
    is_latest[:-length] = events["user"][:-length] != events["user"][length:]
    sort.files.write(sort.latest_file(partition), 0, [events[is_latest]])
    return int(is_latest.sum())


def _save_latest(sort: _EventSort, counts: list[int], path: Path) -> None:
    """Task: join the partitions' latest events in one array file."""
    header = npy_header(np.uint64, (sum(counts), WORDS_PER_EVENT))
    write_at(path, 0, [np.frombuffer(header, np.uint8)])
    for partition, (count, start) in enumerate(zip(counts, accumulate(counts, initial=0), strict=False)):
        if count:
            events = sort.files.read(sort.latest_file(partition), 0, EVENT, count)
            write_at(path, len(header) + start * EVENT.itemsize, [events])


def _fill_chunk(chunk: Chunk, sorts: list[_EventSort], attributes: ItemAttributes) -> dict[str, Any]:
    """Task: write a chunk again, with its histories. Returns the fields of the chunk that change."""
    keys = np.concatenate([chunk.slot_keys(feature.name) for feature in chunk.schema.features])
    seconds = chunk.seconds()
    for sort in sorts:
        fill_history(chunk.schema, sort.history, sort.sorted_events(), keys, seconds)
    attributes.fill(keys)
    return rewrite_chunk(chunk, keys)
