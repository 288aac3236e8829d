"""Chunks: scanned rows in a working file, each category as a code into the chunk's own list of keys.

Later stages then handle each distinct key once per chunk, and not once per row.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import write_at
from dlrm_pipeline.columns.schema import ArraySpec, Schema
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix
from dlrm_pipeline.preprocessing.executor import WorkingFiles
from dlrm_pipeline.preprocessing.long_values import write_texts
from dlrm_pipeline.preprocessing.splits import DOWNSAMPLED, TEST, TRAIN, VAL, Splitter
from dlrm_pipeline.reading.reader import Reader, RowBlock
from dlrm_pipeline.reading.source import Piece
from dlrm_pipeline.storage.dataset import is_clicked

_SHORT_CODES = 1 << 16


def _code_type(key_starts: list[int]) -> np.dtype[Any]:
    """Codes are most of a chunk's bytes, and nearly always fit in two."""
    return np.dtype(
        np.uint16 if all(stop - start <= _SHORT_CODES for start, stop in pairwise(key_starts)) else np.int32
    )


def _stored_arrays(schema: Schema) -> dict[str, ArraySpec]:
    return {name: spec for name, spec in schema.arrays.items() if name != "sparse"}


@dataclass
class Chunk:
    """The file holds the keys, any seconds and groups, codes [S, rows], then the schema's arrays except `sparse`."""

    files: WorkingFiles
    name: str
    rows: int
    key_starts: list[int]
    """Where each feature's keys begin among all of the chunk's, and then their total."""
    schema: Schema
    timed: bool
    grouped: bool
    first_row: int
    texts: dict[str, list[int]]
    """For each column that has values over 8 bytes, where `write_texts` put their text."""
    version: int = 0
    """How often it was rewritten. Each version has a file of its own, so a task that runs twice reads the same."""

    def __post_init__(self) -> None:
        self._code_type = _code_type(self.key_starts)
        row_bytes = {"seconds": 8 * self.timed, "groups": 8 * self.grouped}
        row_bytes |= {"codes": self._code_type.itemsize * self.schema.slot_count}
        row_bytes |= {
            name: np.dtype(spec.dtype).itemsize * spec.width for name, spec in _stored_arrays(self.schema).items()
        }
        sizes = (_padded(self.rows * size) for size in row_bytes.values())
        self._offsets = dict(zip(row_bytes, accumulate(sizes, initial=8 * self.key_starts[-1]), strict=False))

    @property
    def _rows_file(self) -> str:
        return _rows_file(self.name, self.version)

    def _read(self, part: str, dtype: Any, *shape: int) -> np.ndarray:
        return self.files.read(self._rows_file, self._offsets[part], dtype, *shape)

    def codes(self) -> np.ndarray:
        return self._read("codes", self._code_type, self.schema.slot_count, self.rows)

    def array(self, name: str) -> np.ndarray:
        spec = self.schema.arrays[name]
        return self._read(name, spec.dtype, self.rows, *spec.row_shape)

    def clicked(self) -> np.ndarray:
        return is_clicked({"labels": self.array("labels")})

    def seconds(self) -> np.ndarray:
        """All are NaN in a log with no time."""
        return self._read("seconds", np.float64, self.rows) if self.timed else np.broadcast_to(np.nan, self.rows)

    def group_keys(self) -> np.ndarray:
        return self._read("groups", np.uint64, self.rows)

    def raw_rows(self) -> np.ndarray:
        """Each row's number. Where a raw row is stored as a clicked and an unclicked row, both have the first one's."""
        rows = np.arange(self.first_row, self.first_row + self.rows)
        return rows - np.append(0, self.clicked()[:-1]) if self.schema.counts_clicks else rows

    def write_owners(self, rows: np.ndarray, seconds: np.ndarray) -> None:
        self.files.write(f"{self.name}.owners", 0, [rows, seconds])

    def owners(self, in_groups: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the row that stands for its group and the group's first second, or else its own."""
        if not in_groups:
            return self.raw_rows(), self.seconds()
        rows, seconds = self.files.read(f"{self.name}.owners", 0, np.int64, 2, self.rows)
        return rows, seconds.view(np.float64)

    def slot_starts(self) -> np.ndarray:
        """For each slot, where its feature's keys begin."""
        return np.array(self.schema.per_slot(self.key_starts[:-1]), np.int64)

    def splits(self, splitter: Splitter) -> np.ndarray:
        return splitter.assign(self.first_row, self.clicked(), *self.owners(splitter.moves_groups))

    def held_out(self, splitter: Splitter) -> np.ndarray:
        """Whether each row is for validation or test. A row that down-sampling drops is not."""
        return np.isin(self.splits(splitter), (VAL, TEST))

    def places(self, splitter: Splitter) -> np.ndarray:
        return splitter.places(*self.owners(bool(splitter.cut.groups)))

    def key_count(self, feature: int) -> int:
        return self.key_starts[feature + 1] - self.key_starts[feature]

    def keys(self, feature: int) -> np.ndarray:
        return self.files.read(self._rows_file, 8 * self.key_starts[feature], np.uint64, self.key_count(feature))

    def slot_keys(self, name: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """A feature's keys as they were read: [its slots, rows]."""
        index, feature = next((index, one) for index, one in enumerate(self.schema.features) if one.name == name)
        offset = self._offsets["codes"] + feature.start * self.rows * self._code_type.itemsize
        codes = self.files.read(self._rows_file, offset, self._code_type, feature.length, self.rows)
        return self.keys(index)[codes[:, rows]]

    def block(self, rows: np.ndarray | slice = slice(None)) -> RowBlock:
        """These rows as they were read."""
        arrays = {name: self.array(name)[rows] for name in _stored_arrays(self.schema)}
        all_keys = self.files.read(self._rows_file, 0, np.uint64, self.key_starts[-1])
        keys = all_keys.take(self.codes()[:, rows] + self.slot_starts()[:, None])
        seconds = self.seconds()[rows] if self.timed else None
        return RowBlock(arrays, keys, [], Counter(), seconds, self.group_keys()[rows] if self.grouped else None)

    def counts(self, feature: int, split: int) -> np.ndarray:
        """How often each key comes in the training rows, or in the validation rows."""
        offset = 4 * (split * self.key_starts[-1] + self.key_starts[feature])
        return self.files.read(f"{self.name}.counts", offset, np.int32, self.key_count(feature))

    def remove_rows(self) -> None:
        self.files.remove(self._rows_file)

    def remove(self) -> None:
        self.remove_rows()
        for suffix in ("counts", "kept", "texts", "owners"):
            self.files.remove(f"{self.name}.{suffix}")


def _rows_file(name: str, version: int = 0) -> str:
    return f"{name}.{version}.rows"


def _padded(size: int) -> int:
    """Each array begins at a multiple of eight bytes, so that one in memory can be used where it is."""
    return size + -size % 8


def scan_piece(
    reader: Reader,
    piece: Piece,
    fillers: list[Callable[[RowBlock], None]],
    files: WorkingFiles,
    stem: str,
    keep_text: bool,
) -> dict[str, Any]:
    """Task: read one piece of a source into chunks."""
    chunks, notes, skipped = [], Counter[str](), 0
    dictionary = Dictionary()
    for number, block in enumerate(reader.read(piece)):
        name = f"{stem}-{number}"
        for fill in fillers:
            fill(block)
        notes.update(block.notes)
        if block.skipped:
            write_at(files.folder / f"{name}.skipped", 0, [np.frombuffer("".join(block.skipped).encode(), np.uint8)])
            skipped += len(block.skipped)
        if block.kept:
            from dlrm_pipeline.preprocessing.kept import save_kept

            save_kept(block.kept, reader.keep, files.folder / f"{name}.kept")
        key_starts = _write_rows(block, reader.schema, dictionary, files, _rows_file(name))
        texts = write_texts(block.key_text, dictionary, files, name) if keep_text else {}
        chunks.append({"name": name, "rows": len(block), "key_starts": key_starts, "texts": texts})
    return {"chunks": chunks, "notes": notes, "skipped": skipped}


def rewrite_chunk(chunk: Chunk, block: RowBlock) -> dict[str, Any]:
    """Write the chunk's next version, with these rows. Returns the fields of the chunk that change."""
    version = chunk.version + 1
    key_starts = _write_rows(block, chunk.schema, Dictionary(), chunk.files, _rows_file(chunk.name, version))
    return {"key_starts": key_starts, "version": version}


def _write_rows(block: RowBlock, schema: Schema, dictionary: Dictionary, files: WorkingFiles, name: str) -> list[int]:
    """Returns the chunk's `key_starts`."""
    codes, keys = _code_keys(block, schema, dictionary)
    placing = [array for array in (block.seconds, block.group_keys) if array is not None]
    arrays = [*placing, codes, *(block.arrays[name] for name in _stored_arrays(schema))]
    padded = [part for array in arrays for part in (array, np.zeros(-array.nbytes % 8, np.uint8))]
    files.write(name, 0, [*keys, *padded])
    return list(accumulate(map(len, keys), initial=0))


def _code_keys(block: RowBlock, schema: Schema, dictionary: Dictionary) -> tuple[np.ndarray, list[np.ndarray]]:
    """Codes [S, rows], and each feature's keys in the order of their codes."""
    codes: np.ndarray = np.empty(block.keys.shape, np.uint16)
    keys, found = [], np.empty(len(block), np.int32)
    for feature in schema.features:
        dictionary.clear()
        for slot in range(feature.start, feature.start + feature.length):
            dictionary.add(block.keys[slot], found)
            if dictionary.size > _SHORT_CODES:
                codes = codes.astype(np.int32, copy=False)
            codes[slot] = found
        keys.append(dictionary.keys)
    return codes, keys


def write_kept(chunks: list[Chunk], splitter: Splitter, split: int, names: tuple[str, ...], path: Path) -> None:
    """Task: write the columns of --keep for one split."""
    from dlrm_pipeline.preprocessing.kept import gather_kept

    parts = ((chunk.files.folder / f"{chunk.name}.kept", chunk.splits(splitter) == split) for chunk in chunks)
    gather_kept(parts, names, path)


def count_positions(chunk: Chunk, splitter: Splitter, stride: int) -> list[list[int]]:
    """Task: the distinct positions of every so many rows, and how many of those rows have each."""
    sampled = (array[-chunk.first_row % stride :: stride] for array in chunk.owners(splitter.moves_groups))
    return [part.tolist() for part in np.unique(splitter.positions(*sampled), return_counts=True)]


@kernel
def _count_codes(codes: np.ndarray, starts: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> None:
    """Count the codes of these rows, which ascend."""
    for slot in range(len(codes)):
        slot_counts, column = counts[starts[slot] :], codes[slot]
        if len(rows) == len(column):  # As in most chunks, and twice as fast.
            for row in range(len(column)):
                slot_counts[np.uint32(column[row])] += 1
        else:
            for index in range(len(rows)):
                slot_counts[np.uint32(column[np.uint64(rows[index])])] += 1


@kernel
def _count_missing(dense: np.ndarray, splits: np.ndarray, missing: np.ndarray) -> None:
    for row in range(len(splits)):
        for column in range(dense.shape[1]):
            missing[column] += (splits[row] == TRAIN) & (dense[row, column] != dense[row, column])


def count_chunk(chunk: Chunk, splitter: Splitter) -> dict[str, Any]:
    """Task: count a chunk's rows and keys by split, which is known only once all rows are counted."""
    schema = chunk.schema
    splits, codes, dense = chunk.splits(splitter), chunk.codes(), chunk.array("dense")
    counts, missing = np.zeros((2, chunk.key_starts[-1]), np.int32), np.zeros(len(schema.dense), np.int64)
    # A raw row with clicks is stored twice. If it counted twice, whether an id is rare would tell its label.
    counted = np.where(chunk.clicked(), TEST, splits) if schema.counts_clicks else splits
    for split in (TRAIN, VAL):
        _count_codes(codes, chunk.slot_starts(), np.flatnonzero(counted == split), counts[split])
    chunk.files.write(f"{chunk.name}.counts", 0, [counts])
    _count_missing(dense, splits, missing)
    empty = [
        int(counts[TRAIN, start])
        if feature.length == 1 and not schema.counts_clicks
        else int(np.sum((codes[feature.start] == 0) & (splits == TRAIN)))
        for feature, start in zip(schema.features, chunk.key_starts, strict=False)
    ]
    by_label = np.bincount(2 * splits + chunk.clicked(), minlength=2 * (DOWNSAMPLED + 1)).reshape(-1, 2)
    return {
        "rows": by_label.sum(axis=1).tolist(),
        "clicks": by_label[:, 1].tolist(),
        "missing": [*missing.tolist(), *empty],
        "largest_weights": _largest_weights(chunk, splits),
        "days": list(splitter.training_rows_by_day(chunk.first_row, splits).items()),
        "checksums": [_checksums(chunk, codes, dense, np.flatnonzero(splits == split)) for split in (VAL, TEST)],
    }


def _largest_weights(chunk: Chunk, splits: np.ndarray) -> list[float]:
    weights = chunk.array("weights") if chunk.schema.weight else np.ones(len(splits), np.float32)
    return [float(weights[splits == split].max(initial=0)) for split in (TRAIN, VAL, TEST)]


@kernel
def _sum_numbers(bits: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> None:
    for row in rows:
        for column in range(bits.shape[1]):
            value = bits[np.uint64(row), column]
            sums[column] += np.uint32(1) if value & 0x7FFFFFFF > 0x7F800000 else value  # Every NaN counts as 1.


@kernel
def _sum_keys(keys: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> np.uint64:
    total = np.uint64(0)
    for row in rows:
        total += mix(keys[np.uint32(codes[np.uint64(row)])])
    return total


def _checksums(chunk: Chunk, codes: np.ndarray, dense: np.ndarray, rows: np.ndarray) -> list[int]:
    """A sum over each column's raw values. It tells whether two datasets hold out the same rows."""
    numbers, features = np.zeros(dense.shape[1], np.uint64), chunk.schema.features
    _sum_numbers(dense.view(np.uint32), rows, numbers)
    keys = [
        int(_sum_keys(chunk.keys(index), codes[feature.start], rows)) if len(rows) else 0
        for index, feature in enumerate(features)
    ]
    return [*numbers.tolist(), *keys]
