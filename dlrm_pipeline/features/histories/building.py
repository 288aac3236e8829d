"""Histories in preprocessing: taking --history and --per, and building a history from the earlier rows.

They are built between reading and splitting, so that every row of every input takes part. The positive rows are sorted
by user and time into one file. Each chunk then looks its rows up in a mapping of that file, and is written again with
their histories.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import npy_header, write_at
from dlrm_pipeline.base.files import replacing
from dlrm_pipeline.columns.column import Column, Flag, Guess
from dlrm_pipeline.columns.lists import list_column, list_flag
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.errors import PipelineError, typed
from dlrm_pipeline.features.events.retention import retained_from
from dlrm_pipeline.features.events.sorting import PARTITION_EVENTS, EventSort, as_events, map_events, sort_events
from dlrm_pipeline.features.histories.column import ATTRIBUTE_ROLES, History, HistoryFeatures, histories_of
from dlrm_pipeline.features.histories.events import (
    EVENT,
    ItemAttributes,
    fill_history,
    find_events,
    latest_events,
    merged,
    positive_events,
    saved_file,
)
from dlrm_pipeline.features.joins.joins import JoinPreprocessing
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk, rewrite_chunk
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature, Work
from dlrm_pipeline.preprocessing.frequency_filter import VocabularyState
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.roles.flags import named_times
from dlrm_pipeline.reading.binding import ColumnRequest, spelled_as
from dlrm_pipeline.storage.encoder_files import encoder_file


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
            settings["delay"] = self.options.event_delay or next((one.delay for one in roles.having("counter")), "")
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
        is_any_built = any(history.per for history in histories_of(self.schema))
        self.fill_block = None if self.schema.event_time or is_any_built else self.attributes.fill_block

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        """Write the chunks again with their histories, and save each user's latest events."""
        executor, sorted_paths = work.executor, {}
        for history in (history for history in histories_of(self.schema) if history.per):
            file, exact_from = Path(saved_file(self.schema, history)), -np.inf if history.keeps_all else np.inf
            # A row reads the last items before the delay, which need not be the user's last.
            if history.delay and not history.keeps_all:
                (retained,) = executor.run(f"{file.stem}-retain", [partial(retained_from, chunks, work.splitter)])
                exact_from = retained - history.delay
            sorted_paths[history] = executor.files.folder / file
            outputs = [sorted_paths[history], encoder_file(work.out, file.name)]
            sort_events(_HistorySort(history, self.earlier, exact_from), file.stem, chunks, executor, outputs)
        if not sorted_paths:
            return chunks
        tasks = [partial(_fill_chunk, chunk, sorted_paths, self.attributes, self.earlier) for chunk in chunks]
        results = executor.run("histories", tasks, after=lambda number: chunks[number].remove_rows())
        for path in sorted_paths.values():
            path.unlink(missing_ok=True)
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
class _HistorySort(EventSort):
    """Gives all of a history's events, and those of them that are saved."""

    history: HistoryFeatures
    earlier: Encoder | None
    exact_from: float
    dtype = EVENT

    def saved(self) -> list[np.ndarray]:
        return [_saved_events(self.earlier, self.history)]

    def events_of(self, chunk: Chunk, notes: Counter[str]) -> np.ndarray:
        name, user, length = self.history.items.name, self.history.per, self.history.items.length
        seconds, clicked = event_seconds(chunk, self.history, self.earlier), np.flatnonzero(chunk.clicked())
        unplaced = np.count_nonzero((chunk.slot_keys(user)[0] == 0) | np.isnan(seconds))
        notes[f"rows lack their {user} or their time, so they get no {name} and add to none"] += int(unplaced)
        events = positive_events(
            chunk.schema, self.history, dataclasses.replace(chunk.block(clicked), seconds=seconds[clicked])
        )
        # Yesterday's held-out rows may be today's input.
        words = (
            f"positive rows are in the saved {name} already, and count once. Only each user's last {length} items "
            f"were saved, so rows from that time may get a shorter {name}"
        )
        may_be_short = events["seconds"] < self.exact_from  # With a delay, recent events are all saved.
        notes[words] += int(_are_known(self.saved()[0], events[may_be_short]).sum())
        return events

    def arrange(self, saved: list[np.ndarray], spilled: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        events = merged(saved[0], np.concatenate(list(spilled)))
        return events, latest_events(events, self.history, self.exact_from)


def _saved_events(encoder: Encoder | None, history: HistoryFeatures) -> np.ndarray:
    saved = encoder.enrichers["history"].events if encoder and "history" in encoder.enrichers else {}
    return next((events for one, events in saved.items() if one.items.name == history.items.name), np.empty(0, EVENT))


def _are_known(saved: np.ndarray, events: np.ndarray) -> np.ndarray:
    find_events(saved, events, is_known := np.empty(len(events), np.bool_), np.empty(len(events), np.int64))
    return is_known


def _forget_users(encoder: Encoder, earlier: Encoder, out: Path) -> None:
    """For --forget-after: keep the saved events of users who have an id, are candidates or have a new event."""
    for history in (one for one in histories_of(encoder.schema) if one.per):
        name = saved_file(encoder.schema, history)
        events, state = as_events(encoder.array(name), EVENT), VocabularyState.read(encoder, history.per)
        blocks = [events[start : start + PARTITION_EVENTS] for start in range(0, len(events), PARTITION_EVENTS)]
        saved, users = _saved_events(earlier, history), Dictionary()
        users.add(mix_array(np.concatenate([state.keys, state.candidates["key"]])))
        for block in blocks:
            users.add(block["key"][~_are_known(saved, block)])
        stays = [users.find(block["key"].copy()) > 0 for block in blocks]
        header = npy_header(np.uint64, (sum(int(mask.sum()) for mask in stays), len(EVENT.descr)))
        kept = (block[mask] for block, mask in zip(blocks, stays, strict=True))
        with replacing(encoder_file(out, name)) as path:
            write_at(path, 0, chain([np.frombuffer(header, np.uint8)], kept))


def event_seconds(chunk: Chunk, history: HistoryFeatures, earlier: Encoder | None) -> np.ndarray:
    """In a log with no time, the rows are numbered. Under --extend they follow the earlier ones."""
    if chunk.schema.event_time:
        return chunk.seconds()
    return np.asarray(chunk.raw_rows() + _saved_events(earlier, history)["seconds"].max(initial=-1) + 1)


def _fill_chunk(
    chunk: Chunk, sorted_paths: dict[HistoryFeatures, Path], attributes: ItemAttributes, earlier: Encoder | None
) -> dict[str, Any]:
    """Task: write a chunk again, with its histories. Returns the fields of the chunk that change."""
    block = chunk.block()
    for history, path in sorted_paths.items():
        fill_history(chunk.schema, history, map_events(path, EVENT), block.keys, event_seconds(chunk, history, earlier))
    attributes.fill(block.keys)
    return rewrite_chunk(chunk, block)
