"""Moving every row to its place, in two passes of large reads and writes.

The output is cut into buckets that each fit in memory. `deal` encodes some chunks and sorts their rows by
bucket into a pile. `fill_bucket` takes its part of every pile and puts the rows in order.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import header, read_into, write_at
from dlrm_pipeline.base.compiled import kernel, mix, mixed, prefetch
from dlrm_pipeline.preprocessing.chunks import Chunk, slot_starts
from dlrm_pipeline.preprocessing.splits import Destinations, Splitter
from dlrm_pipeline.preprocessing.vocabulary import ids_path
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import SPLITS, array_layouts

BUCKET_BYTES = 16 << 20
SMALLEST_READ = 128 << 10
_TILE = 128


class Bucket(NamedTuple):
    split: int
    start: int
    rows: int


class Placed(NamedTuple):
    """A chunk, and how much of each split and of each feature's ids comes before it."""

    chunk: Chunk
    rows_before: list[int]
    keys_before: list[int]


@dataclass(frozen=True)
class Shuffle:
    schema: Schema
    splitter: Splitter
    destinations: Destinations
    work: Path
    out: Path

    @property
    def record_words(self) -> int:
        """A row in a pile is 32-bit words: its place in its bucket and its label, ids, numbers, weight."""
        return 1 + self.schema.slot_count + len(self.schema.dense) + bool(self.schema.weight)

    @property
    def bucket_rows(self) -> int:
        """Reads shrink as piles times buckets, so past a few gigabytes both grow as the square root."""
        row_bytes = 4 * self.record_words
        wanted = max(BUCKET_BYTES, math.isqrt(sum(self.destinations.sizes) * row_bytes * SMALLEST_READ))
        return max(1, wanted // row_bytes)

    @cached_property
    def buckets(self) -> list[Bucket]:
        return [
            Bucket(split, start, min(self.bucket_rows, size - start))
            for split, size in enumerate(self.destinations.sizes)
            for start in range(0, size, self.bucket_rows)
        ]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bucket of each position and the place within it. Position -1 gets a bucket past the last."""
        sizes = np.array(self.destinations.sizes)
        split = (positions >= sizes[0]).view(np.uint8) + (positions >= sizes[:2].sum())
        within = positions - (np.cumsum(sizes) - sizes)[split]
        bucket = within // self.bucket_rows
        counts = -(-sizes // self.bucket_rows)
        numbered = np.where(positions < 0, counts.sum(), bucket + (np.cumsum(counts) - counts)[split])
        return numbered, within - bucket * self.bucket_rows

    def create_arrays(self) -> None:
        for split, rows in zip(SPLITS, self.destinations.sizes, strict=True):
            (self.out / split).mkdir(exist_ok=True)
            for name, (dtype, shape) in array_layouts(self.schema, rows).items():
                write_at(self.out / split / f"{name}.npy", 0, [np.frombuffer(header(dtype, shape), np.uint8)])


@kernel
def _deal_rows(
    codes: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    floats: np.ndarray,
    tags: np.ndarray,
    buckets: np.ndarray,
    cursors: np.ndarray,
    tile: np.ndarray,
    pile: np.ndarray,
) -> None:
    slots, width = len(codes), pile.shape[1]
    for first in range(0, len(tags), _TILE):  # Codes are stored by column; a tile turns them within the cache.
        count = min(_TILE, len(tags) - first)
        for slot in range(slots):
            own, column = ids[starts[slot] :], codes[slot, first:]
            for row in range(count):
                tile[row, slot] = own[np.uint32(column[row])]
        for row in range(count):
            bucket = buckets[first + row]
            record = pile[cursors[bucket]]
            cursors[bucket] += 1
            for word in range(0, width, 16):
                prefetch(record, 2 * width + word)
            record[0] = tags[first + row]
            for slot in range(slots):
                record[np.uint64(1 + slot)] = tile[row, slot]
            numbers = floats[first + row]
            for column_index in range(len(numbers)):
                record[np.uint64(1 + slots + column_index)] = numbers[column_index]


def deal(shuffle: Shuffle, group: list[Placed], path: Path) -> list[int]:
    """Task: write the rows of some chunks as a pile. Returns where each bucket begins, then the end."""
    located = [
        shuffle.locate(shuffle.destinations.of(placed.chunk.splits(shuffle.splitter), placed.rows_before))
        for placed in group
    ]
    counts = np.sum([np.bincount(buckets, minlength=len(shuffle.buckets) + 1) for buckets, _ in located], axis=0)
    starts = np.cumsum(counts) - counts
    pile, cursors = np.empty((counts.sum(), shuffle.record_words), np.int32), starts.copy()
    tile = np.empty((_TILE, shuffle.schema.slot_count), np.int32)
    for placed, (buckets, places) in zip(group, located, strict=True):
        chunk = placed.chunk
        floats = np.hstack([chunk.dense(), chunk.weights()]) if chunk.weighted else chunk.dense()
        tags = (2 * places + chunk.labels()).astype(np.int32)
        ids, id_starts = _read_ids(placed, shuffle.work), slot_starts(chunk, shuffle.schema)
        _deal_rows(chunk.codes(), id_starts, ids, floats.view(np.int32), tags, buckets, cursors, tile, pile)
    write_at(path, 0, [pile[: starts[-1]]])
    return starts.tolist()


def _read_ids(placed: Placed, work: Path) -> np.ndarray:
    starts = placed.chunk.key_starts
    ids = np.empty(starts[-1], np.int32)
    for feature, before in enumerate(placed.keys_before):
        read_into(ids_path(work, feature), 4 * before, ids[starts[feature] : starts[feature + 1]])
    return ids


@kernel
def _order_rows(
    records: np.ndarray,
    first_position: int,
    factors: np.ndarray,
    sources: np.ndarray,
    sparse: np.ndarray,
    floats: np.ndarray,
    labels: np.ndarray,
) -> np.uint64:
    """Unpack the records in the order of their places, and return a checksum of rows and positions."""
    rows, width, slots, checksum = len(records), records.shape[1], sparse.shape[1], np.uint64(0)
    for index in range(rows):
        sources[records[index, 0] >> 1] = index
    for row in range(rows):
        for word in range(0, width + 15, 16):
            prefetch(records, np.int64(sources[min(row + 12, rows - 1)]) * width + word)
        record = records[sources[row]]
        labels[row] = record[0] & 1
        for slot in range(slots):
            sparse[row, slot] = record[np.uint64(1 + slot)]
        for column in range(floats.shape[1]):
            floats[row, column] = record[np.uint64(1 + slots + column)]
        total = np.uint64(2 * (first_position + row) + labels[row])
        for word in range(width - 1):
            total += np.uint64(np.uint32(record[np.uint64(1 + word)])) * factors[word]
        checksum += mix(total)
    return checksum


def pile_path(work: Path, number: int) -> Path:
    return work / f"pile-{number}.records"


def fill_bucket(shuffle: Shuffle, bucket: Bucket, parts: np.ndarray) -> int:
    """Task: write one bucket of the final arrays. `parts` [piles, 2] bounds its rows in each pile."""
    schema, filled = shuffle.schema, 0
    records = np.empty((bucket.rows, shuffle.record_words), np.int32)
    for number, (start, stop) in enumerate(parts.tolist()):
        if stop > start:
            read_into(pile_path(shuffle.work, number), start * records.strides[0], records[filled:][: stop - start])
            filled += stop - start
    assert filled == bucket.rows, "every place in a bucket gets exactly one row"
    sparse, labels = np.empty((filled, schema.slot_count), np.int32), np.empty(filled, np.uint8)
    floats = np.empty((filled, shuffle.record_words - 1 - schema.slot_count), np.int32)
    factors = mixed(np.arange(1, shuffle.record_words)) | np.uint64(1)
    first = bucket.start + sum(shuffle.destinations.sizes[: bucket.split])
    checksum = _order_rows(records, first, factors, np.empty(filled, np.int32), sparse, floats, labels)
    numbers = len(schema.dense)
    arrays: dict[str, np.ndarray] = {
        "dense": floats[:, :numbers],
        "sparse": sparse,
        "labels": labels,
        "weights": floats[:, numbers:],
    }
    for name, (dtype, shape) in array_layouts(schema, shuffle.destinations.sizes[bucket.split]).items():
        offset = len(header(dtype, shape)) + bucket.start * arrays[name][:1].nbytes
        write_at(shuffle.out / SPLITS[bucket.split] / f"{name}.npy", offset, [arrays[name]])
    return int(checksum)
