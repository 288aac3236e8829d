"""Building histories for --per, between reading and splitting, so that every row of every input takes part.

The positive rows are sorted by user and time into one file, in two passes like those of the shuffle. Each chunk then
looks its rows up in a mapping of that file, and is written again with their histories.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import npy_header, write_at
from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.base.files import replacing
from dlrm_pipeline.encoding import histories
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.histories import EVENT, WORDS_PER_EVENT
from dlrm_pipeline.encoding.joins.joins import Joins
from dlrm_pipeline.errors import warn
from dlrm_pipeline.preprocessing.admission import VocabularyState
from dlrm_pipeline.preprocessing.chunks import Chunk, rewrite_chunk
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.planning import Job
from dlrm_pipeline.preprocessing.working_files import WorkingFiles
from dlrm_pipeline.schema import History, Schema
from dlrm_pipeline.storage.encoder_files import encoder_file

PARTITION_ROWS = 1 << 20
# Each partition reads from each spill file. To keep so many rows in a read, partitions grow as the root of the data.
MIN_READ_ROWS = 1 << 12


@dataclass(frozen=True)
class _EventSort:
    """What the tasks for one history share. A partition is a range of users."""

    schema: Schema
    history: History
    files: WorkingFiles
    earlier: Encoder | None
    """The encoder whose saved events --extend continues."""
    partitions: int = 1

    @property
    def name(self) -> str:
        return f"history-{self.schema.histories.index(self.history)}"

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
        return np.asarray(np.memmap(self.sorted_path, EVENT, "r")) if self.sorted_path.stat().st_size else _no_events()

    def bounds(self, events: np.ndarray) -> list[int]:
        """Where each partition begins among events that are sorted by user, and then their count."""
        users = (np.uint64(partition * 2**64 // self.partitions) for partition in range(self.partitions))
        return [*(histories.first_of_user(events, user) for user in users), len(events)]


def _no_events() -> np.ndarray:
    return np.empty(0, EVENT)


def _saved_events(encoder: Encoder | None, history: History) -> np.ndarray:
    saved = encoder.histories.events.items() if encoder else ()
    return next((events for one, events in saved if one.items.name == history.items.name), _no_events())


def build_histories(job: Job, chunks: list[Chunk], executor: Executor, out: Path) -> list[Chunk]:
    """Returns the chunks with their histories, and saves each user's latest events in the dataset folder `out`."""
    sorts = [
        _sort_events(_EventSort(job.schema, history, executor.files, job.earlier), chunks, executor, out)
        for history in job.schema.histories
        if history.per
    ]
    tasks = [partial(_fill_chunk, chunk, sorts, job.joins) for chunk in chunks]
    results = executor.run("histories", tasks, after=lambda number: chunks[number].remove_rows())
    for sort in sorts:
        sort.sorted_path.unlink(missing_ok=True)
    return [dataclasses.replace(chunk, **changes) for chunk, changes in zip(chunks, results, strict=True)]


def forget_users(encoder: Encoder, earlier: Encoder, out: Path) -> None:
    """For --forget-after: keep the saved events of users who have an id, are candidates or have a new event."""
    for history in (one for one in encoder.schema.histories if one.per):
        name = histories.saved_file(encoder.schema, history)
        events, state = histories.as_events(encoder.array(name)), VocabularyState.read(encoder, history.per)
        blocks = [events[start : start + PARTITION_ROWS] for start in range(0, len(events), PARTITION_ROWS)]
        saved, users = _saved_events(earlier, history), Dictionary()
        users.add(mix_array(np.concatenate([state.keys, state.candidates["key"]])))
        for block in blocks:
            histories.mark_known(saved, block, is_old := np.empty(len(block), np.bool_))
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
    path = encoder_file(out, histories.saved_file(sort.schema, sort.history))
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
        parts.append(histories.make_events(users[rows], seconds[rows], items[rows]))
        unplaced += chunk.rows - int(np.count_nonzero(is_placed))
    events = np.concatenate(parts)
    events = events[np.argsort(events["user"], kind="stable")]
    # Yesterday's held-out rows may be today's input, and must not enter the histories twice.
    saved, known = sort.saved_events(), np.empty(len(events), np.bool_)
    histories.mark_known(saved, events, known)
    events = events[~known]
    sort.files.write(sort.spill_file(number), 0, [events])
    return {"bounds": sort.bounds(events), "unplaced": unplaced, "known": int(known.sum())}


def _report(history: History, spills: list[dict[str, Any]]) -> None:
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


def _fill_chunk(chunk: Chunk, sorts: list[_EventSort], joins: Joins) -> dict[str, Any]:
    """Task: write a chunk again, with its histories. Returns the fields of the chunk that change."""
    keys = np.concatenate([chunk.slot_keys(feature.name) for feature in chunk.schema.features])
    seconds = chunk.seconds()
    for sort in sorts:
        histories.fill_history(chunk.schema, sort.history, sort.sorted_events(), keys, seconds)
    joins.fill_histories(keys)
    return rewrite_chunk(chunk, keys)
