"""Sorting all of a log's events by key, in bounded memory, with two passes like those of the shuffle.

An event is a record of 8-byte fields, and its `key` is a hash. A partition is a range of keys, so all partitions hold
about as many. The first pass spills the events of some chunks by partition, and the second sorts each partition.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from dlrm_pipeline.base.arrays import npy_header, write_at
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.executor import Executor, WorkingFiles
from dlrm_pipeline.reading.reader import report_notes

PARTITION_EVENTS = 1 << 19
# Each partition reads from each spill file. To keep so many events in a read, partitions grow as the root of the data.
MIN_READ_EVENTS = 1 << 12


class EventSort(ABC):
    """What to sort. An instance goes to the tasks, so it must pickle."""

    dtype: ClassVar[np.dtype[Any]]

    @abstractmethod
    def events_of(self, chunk: Chunk, notes: Counter[str]) -> np.ndarray:
        """`notes` takes counts for warnings."""

    def saved(self) -> list[np.ndarray]:
        """The events that --extend continues. Each array is sorted by key."""
        return []

    @abstractmethod
    def arrange(self, saved: list[np.ndarray], spilled: Iterator[np.ndarray]) -> tuple[np.ndarray, ...]:
        """One partition's part of each output file. The spilled events come in the order of the input."""


def as_words(events: np.ndarray) -> np.ndarray:
    """Events as their files hold them: uint64 [events, fields]."""
    return events.view(np.uint64).reshape(len(events), events.itemsize // 8)


def as_events(words: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return np.asarray(words).reshape(-1).view(dtype)


def map_events(path: Path, dtype: np.dtype[Any]) -> np.ndarray:
    return as_events(np.load(path, "r"), dtype)


def sort_events(
    sort: EventSort, name: str, chunks: list[Chunk], executor: Executor, outputs: list[Path], events_per_row: int = 1
) -> None:
    """Write what `sort.arrange` gives to the .npy files `outputs`. `name` is that of the stages."""
    total = sum(map(len, sort.saved())) + events_per_row * sum(chunk.rows for chunk in chunks)
    partition_events = max(PARTITION_EVENTS, math.isqrt(total * MIN_READ_EVENTS))
    passes = _Passes(sort, name, executor.files, math.ceil(total / partition_events))
    groups: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        groups.setdefault(events_per_row * chunk.first_row // partition_events, []).append(chunk)
    spills = executor.run(f"{name}-gather", [partial(passes.spill, *pair) for pair in enumerate(groups.values())])
    report_notes(sum((Counter(spill["notes"]) for spill in spills), Counter[str]()))

    bounds = np.array([spill["bounds"] for spill in spills])
    tasks = [partial(passes.arrange, number, bounds[:, number : number + 2]) for number in range(passes.partitions)]
    sizes = executor.run(f"{name}-sort", tasks)
    for number in range(len(spills)):
        executor.files.remove(passes.spill_file(number))
    joins = [partial(passes.join, output, [own[output] for own in sizes], path) for output, path in enumerate(outputs)]
    executor.run(f"{name}-save", joins)
    for partition in range(passes.partitions):
        for output in range(len(outputs)):
            executor.files.remove(passes.part_file(partition, output))


@dataclass(frozen=True)
class _Passes:
    """The tasks of one sort."""

    sort: EventSort
    name: str
    files: WorkingFiles
    partitions: int

    def spill_file(self, number: int) -> str:
        return f"{self.name}-{number}.spill"

    def part_file(self, partition: int, output: int) -> str:
        return f"{self.name}-{partition}-{output}.part"

    @property
    def _keys_per_partition(self) -> int:
        """Of the keys' upper 32 bits, which alone decide the partition."""
        return math.ceil(2**32 / self.partitions)

    def spill(self, number: int, chunks: list[Chunk]) -> dict[str, Any]:
        notes = Counter[str]()
        events = np.concatenate([self.sort.events_of(chunk, notes) for chunk in chunks])
        partitions = (events["key"] >> np.uint64(32)).astype(np.int64) // self._keys_per_partition
        self.files.write(self.spill_file(number), 0, [events.take(np.argsort(partitions, kind="stable"))])
        return {"bounds": [0, *np.bincount(partitions, minlength=self.partitions).cumsum().tolist()], "notes": notes}

    def arrange(self, partition: int, bounds: np.ndarray) -> list[int]:
        """`bounds` [spill files, 2] says where the partition is in each file. Returns the size of each output."""
        dtype, edges = (
            self.sort.dtype,
            [number * self._keys_per_partition << 32 for number in (partition, partition + 1)],
        )
        saved = [own[slice(*(bisect_left(own["key"], edge, key=int) for edge in edges))] for own in self.sort.saved()]
        spilled = (
            self.files.read(self.spill_file(number), first * dtype.itemsize, dtype, end - first)
            for number, (first, end) in enumerate(bounds.tolist())
            if end > first
        )
        parts = self.sort.arrange(saved, chain([np.empty(0, dtype)], spilled))
        for output, part in enumerate(parts):
            self.files.write(self.part_file(partition, output), 0, [part])
        return list(map(len, parts))

    def join(self, output: int, sizes: list[int], path: Path) -> None:
        dtype = self.sort.dtype
        header = np.frombuffer(npy_header(np.uint64, (sum(sizes), dtype.itemsize // 8)), np.uint8)
        parts = (
            self.files.read(self.part_file(partition, output), 0, dtype, size)
            for partition, size in enumerate(sizes)
            if size
        )
        write_at(path, 0, chain([header], parts))
