"""The on-disk shuffle: every row is moved to its final position, in two passes of large reads and writes.

An NFS client writes whole pages, so two machines that write adjacent bytes can undo each other's work. A task
therefore writes only the pages that lie wholly within its rows, and leaves its two ends in the working folder.
One last task writes all those ends, and the headers.

The output is cut into buckets that each fit in memory. `partition_rows` encodes some chunks and writes their rows,
sorted by bucket, to a spill file. `write_bucket` reads its part of every spill file and puts the rows in order.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, as_bytes, npy_header, save_array, write_at
from dlrm_pipeline.base.files import start_writeback
from dlrm_pipeline.columns.schema import ArraySpec, Schema
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix, mix_array, prefetch
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.executor import WorkingFiles
from dlrm_pipeline.preprocessing.splits import Destinations, Splitter
from dlrm_pipeline.preprocessing.vocabulary import ids_file
from dlrm_pipeline.storage.dataset import SPLITS
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.storage.split import CHECKSUMS_FILE, block_checksums, checksum_block_rows

# The largest page size in common use.
PAGE_BYTES = 1 << 16


@dataclass(frozen=True)
class ArrayWriter:
    arrays: dict[str, ArraySpec]
    rows: int
    folder: Path
    """The split's folder."""
    work: Path

    def write_rows(self, first_row: int, arrays: Arrays) -> None:
        for name, array in arrays.items():
            data, offset = as_bytes(array), len(self._header(name)) + first_row * array[:1].nbytes
            head = min(-offset % PAGE_BYTES, len(data))
            tail = head + (len(data) - head) // PAGE_BYTES * PAGE_BYTES
            if head < tail:
                write_at(self.folder / f"{name}.npy", offset + head, [data[head:tail]])
                start_writeback(self.folder / f"{name}.npy")
            for start, stop in ((0, head), (tail, len(data))):
                if start < stop:
                    write_at(self._ends / f"{name}-{offset + start}", 0, [data[start:stop]])

    def prepare(self) -> None:
        self.folder.mkdir(exist_ok=True)
        self._ends.mkdir(exist_ok=True)

    def finish(self, checksums: list[list[int]]) -> None:
        """Task: complete the files, once all rows are written."""
        for name in self.arrays:
            write_at(self.folder / f"{name}.npy", 0, [np.frombuffer(self._header(name), np.uint8)])
        for end in self._ends.iterdir():
            name, _, offset = end.name.rpartition("-")
            write_at(self.folder / f"{name}.npy", int(offset), [np.fromfile(end, np.uint8)])
        save_array(self.folder / CHECKSUMS_FILE, np.array(checksums, np.uint32).reshape(-1, len(self.arrays)))

    @property
    def _ends(self) -> Path:
        return self.work / f"ends-{self.folder.name}"

    def _header(self, name: str) -> bytes:
        spec = self.arrays[name]
        return npy_header(spec.dtype, (self.rows, *spec.row_shape))


BUCKET_BYTES = 16 << 20
MIN_READ_BYTES = 128 << 10
_TILE, _LOOKAHEAD = 128, 12


class Bucket(NamedTuple):
    split: int
    start: int
    rows: int


class ChunkPosition(NamedTuple):
    """A chunk, and how much of each split and of each feature's ids comes before it."""

    chunk: Chunk
    rows_before: list[int]
    keys_before: list[int]


@dataclass(frozen=True)
class Shuffle:
    schema: Schema
    splitter: Splitter
    destinations: Destinations
    files: WorkingFiles
    out: Path

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        return self.splitter.cut.arrays(self.schema)

    @property
    def word_arrays(self) -> dict[str, ArraySpec]:
        """The arrays whose values are copied as they are: all but the ids and a label."""
        return {name: spec for name, spec in self.arrays.items() if spec.dtype == "float32" or name == PLACES}

    @property
    def record_words(self) -> int:
        """A spilled row is 32-bit words: its place in its bucket with its label, then its ids, then the rest."""
        return 1 + self.schema.slot_count + sum(spec.width for spec in self.word_arrays.values())

    @property
    def bucket_rows(self) -> int:
        """Each bucket reads from each spill file. To keep the reads large, buckets grow as the root of the data.

        A bucket is a whole number of checksum blocks.
        """
        row_bytes, block_rows = 4 * self.record_words, checksum_block_rows(self.schema)
        wanted = max(BUCKET_BYTES, math.isqrt(sum(self.destinations.sizes) * row_bytes * MIN_READ_BYTES))
        return max(1, wanted // row_bytes // block_rows) * block_rows

    @cached_property
    def buckets(self) -> list[Bucket]:
        return [
            Bucket(split, start, min(self.bucket_rows, size - start))
            for split, size in enumerate(self.destinations.sizes)
            for start in range(0, size, self.bucket_rows)
        ]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bucket of each position and the place within it. Position -1 gets a bucket past the last."""
        buckets, places = np.empty(len(positions), np.int32), np.empty(len(positions), np.int32)
        _locate(positions, np.array(self.destinations.sizes), self.bucket_rows, len(self.buckets), buckets, places)
        return buckets, places

    def writer(self, split: int) -> ArrayWriter:
        return ArrayWriter(self.arrays, self.destinations.sizes[split], self.out / SPLITS[split], self.files.folder)


@kernel
def _locate(
    positions: np.ndarray, sizes: np.ndarray, bucket_rows: int, beyond: int, buckets: np.ndarray, places: np.ndarray
) -> None:
    for row in range(len(positions)):
        within, first_bucket, split = positions[row], 0, 0
        while within >= sizes[split]:
            within -= sizes[split]
            first_bucket += (sizes[split] + bucket_rows - 1) // bucket_rows
            split += 1
        buckets[row] = first_bucket + within // bucket_rows if within >= 0 else beyond
        places[row] = within % bucket_rows


@kernel
def _partition_rows(
    codes: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    words: np.ndarray,
    tags: np.ndarray,
    buckets: np.ndarray,
    cursors: np.ndarray,
    tile: np.ndarray,
    spill: np.ndarray,
) -> None:
    slots, width = len(codes), spill.shape[1]
    for first in range(0, len(tags), _TILE):  # Codes are stored by column; a tile is transposed within the cache.
        count = min(_TILE, len(tags) - first)
        for slot in range(slots):
            slot_ids, column = ids[starts[slot] :], codes[slot, first:]
            for row in range(count):
                tile[row, slot] = slot_ids[np.uint32(column[row])]
        for row in range(count):
            bucket = buckets[first + row]
            if bucket == len(cursors) - 1:  # The row was down-sampled.
                continue
            record = spill[cursors[bucket]]
            cursors[bucket] += 1
            for word in range(0, width, 16):
                prefetch(record, 2 * width + word)
            record[0] = tags[first + row]
            for slot in range(slots):
                record[np.uint64(1 + slot)] = tile[row, slot]
            numbers = words[first + row]
            for column_index in range(len(numbers)):
                record[np.uint64(1 + slots + column_index)] = numbers[column_index]


def partition_rows(shuffle: Shuffle, group: list[ChunkPosition], number: int) -> list[int]:
    """Task: write the rows of some chunks to a spill file. Returns where each bucket begins, then the end."""
    located = [
        shuffle.locate(shuffle.destinations.of(position.chunk.splits(shuffle.splitter), position.rows_before))
        for position in group
    ]
    counts = np.sum([np.bincount(buckets, minlength=len(shuffle.buckets) + 1) for buckets, _ in located], axis=0)
    starts = np.cumsum(counts) - counts
    spill, cursors = shuffle.files.buffer(np.int32, int(starts[-1]), shuffle.record_words), starts.copy()
    tile = np.empty((_TILE, shuffle.schema.slot_count), np.int32)
    for position, (buckets, places) in zip(group, located, strict=True):
        chunk = position.chunk
        arrays = (
            chunk.places(shuffle.splitter) if name == PLACES else chunk.array(name) for name in shuffle.word_arrays
        )
        parts = [array.view(np.int32) for array in arrays]
        words, tags = np.column_stack(parts) if len(parts) > 1 else parts[0], 2 * places + chunk.clicked()
        ids, id_starts = _read_ids(position), chunk.slot_starts()
        _partition_rows(chunk.codes(), id_starts, ids, words, tags, buckets, cursors, tile, spill)
    shuffle.files.write(_spill_file(number), 0, [spill])
    return starts.tolist()


def _read_ids(position: ChunkPosition) -> np.ndarray:
    starts = position.chunk.key_starts
    ids = np.empty(starts[-1], np.int32)
    for feature, before in enumerate(position.keys_before):
        position.chunk.files.read_into(ids_file(feature), 4 * before, ids[starts[feature] : starts[feature + 1]])
    return ids


@kernel
def _order_rows(
    records: np.ndarray,
    first_position: int,
    factors: np.ndarray,
    sparse: np.ndarray,
    words: np.ndarray,
    labels: np.ndarray,
) -> np.uint64:
    """Unpack each record at its place, and return a digest of rows and positions."""
    slots, columns, digest = sparse.shape[1], words.shape[1], np.uint64(0)
    for index in range(len(records)):
        record, upcoming = records[index], np.int64(records[min(index + _LOOKAHEAD, len(records) - 1), 0] >> 1)
        for word in range(0, slots + 15, 16):
            prefetch(sparse, upcoming * slots + min(word, slots - 1))
        for word in range(0, columns + 15, 16):
            prefetch(words, upcoming * columns + min(word, columns - 1))
        row = np.uint64(record[0] >> 1)
        labels[row] = record[0] & 1
        for slot in range(slots):
            sparse[row, slot] = record[np.uint64(1 + slot)]
        for column in range(columns):
            words[row, column] = record[np.uint64(1 + slots + column)]
        total = np.uint64(2 * first_position + record[0])
        for word in range(slots + columns):
            total += np.uint64(np.uint32(record[np.uint64(1 + word)])) * factors[word]
        digest += mix(total)
    return digest


def _spill_file(number: int) -> str:
    return f"spill-{number}.records"


def discard_spilled(shuffle: Shuffle, rows: np.ndarray) -> None:
    """`rows` counts the rows at the start of each spill file that are written."""
    for number, count in enumerate(rows.tolist()):
        shuffle.files.discard_before(_spill_file(number), 4 * shuffle.record_words * count)


def write_bucket(shuffle: Shuffle, bucket: Bucket, parts: np.ndarray) -> dict[str, Any]:
    """Task: write one bucket of the final arrays. `parts` [spill files, 2] bounds its rows in each file."""
    schema, rows, width, digest = shuffle.schema, bucket.rows, shuffle.record_words, 0
    assert np.diff(parts).sum() == rows, "every place in a bucket gets exactly one row"
    sparse, labels = np.empty((rows, schema.slot_count), np.int32), np.empty(rows, np.uint8)
    words = np.empty((rows, width - 1 - schema.slot_count), np.int32)
    factors = mix_array(np.arange(1, width)) | np.uint64(1)
    first = bucket.start + sum(shuffle.destinations.sizes[: bucket.split])
    for number, (start, stop) in enumerate(parts.tolist()):
        if stop > start:
            records = shuffle.files.read(_spill_file(number), 4 * width * start, np.int32, stop - start, width)
            digest += int(_order_rows(records, first, factors, sparse, words, labels))
    arrays: Arrays = {"sparse": sparse, "labels": labels}
    first_word = 0
    for name, spec in shuffle.word_arrays.items():
        columns = np.ascontiguousarray(words[:, first_word : first_word + spec.width])
        arrays[name], first_word = columns.view(spec.dtype).reshape(rows, *spec.row_shape), first_word + spec.width
    arrays = {name: arrays[name] for name in shuffle.arrays}
    shuffle.writer(bucket.split).write_rows(bucket.start, arrays)
    return {"digest": digest % 2**64, "checksums": block_checksums(arrays, checksum_block_rows(schema))}
