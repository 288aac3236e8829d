"""Chunks: scanned rows in a working file, each category as a code into the chunk's own list of keys.

Later stages then handle each distinct key once per chunk, and not once per row.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import read_at, write_at
from dlrm_pipeline.base.compiled import kernel, mix_array
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.preprocessing.splits import DOWNSAMPLED, TEST, TRAIN, VAL, Splitter
from dlrm_pipeline.reading.reader import Reader, RowBlock
from dlrm_pipeline.reading.source import Piece
from dlrm_pipeline.schema import ArraySpec, Schema


def _code_type(key_starts: list[int]) -> np.dtype[Any]:
    """Codes are most of a chunk's bytes, and nearly always fit in two."""
    return np.dtype(np.uint16 if all(stop - start <= 1 << 16 for start, stop in pairwise(key_starts)) else np.int32)


def _stored_arrays(schema: Schema) -> dict[str, ArraySpec]:
    return {name: spec for name, spec in schema.arrays.items() if name != "sparse"}


@dataclass
class Chunk:
    """The file holds codes [S, rows], the schema's arrays except `sparse`, any seconds, then the keys."""

    path: Path
    rows: int
    key_starts: list[int]
    """Where each feature's keys begin among all of the chunk's, and then their total."""
    schema: Schema
    timed: bool
    first_row: int

    def __post_init__(self) -> None:
        widths = {"codes": _code_type(self.key_starts).itemsize * self.schema.slot_count}
        widths |= {
            name: np.dtype(spec.dtype).itemsize * spec.width for name, spec in _stored_arrays(self.schema).items()
        }
        widths |= {"seconds": 8 * self.timed, "keys": 0}
        self._offsets = dict(
            zip(widths, accumulate((self.rows * width for width in widths.values()), initial=0), strict=False)
        )
        self.counts_path = self.path.with_suffix(".counts")

    def codes(self) -> np.ndarray:
        return read_at(self.path, 0, _code_type(self.key_starts), self.schema.slot_count, self.rows)

    def array(self, name: str) -> np.ndarray:
        spec = self.schema.arrays[name]
        return read_at(self.path, self._offsets[name], spec.dtype, self.rows, *spec.row_shape)

    def seconds(self) -> np.ndarray | None:
        return read_at(self.path, self._offsets["seconds"], np.float64, self.rows) if self.timed else None

    def slot_starts(self) -> np.ndarray:
        """For each slot, where its feature's keys begin."""
        return np.array(self.schema.per_slot(self.key_starts[:-1]), np.int64)

    def splits(self, splitter: Splitter) -> np.ndarray:
        return splitter.assign(self.first_row, self.array("labels"), self.seconds())

    def key_count(self, feature: int) -> int:
        return self.key_starts[feature + 1] - self.key_starts[feature]

    def keys(self, feature: int) -> np.ndarray:
        return read_at(
            self.path, self._offsets["keys"] + 8 * self.key_starts[feature], np.uint64, self.key_count(feature)
        )

    def counts(self, feature: int) -> np.ndarray:
        """int32 [keys, 2]: how often each key comes in training and in validation rows."""
        return read_at(self.counts_path, 8 * self.key_starts[feature], np.int32, self.key_count(feature), 2)

    def remove(self) -> None:
        for suffix in (".rows", ".counts", ".kept"):
            self.path.with_suffix(suffix).unlink(missing_ok=True)


def scan_piece(reader: Reader, piece: Piece, stem: Path) -> dict[str, Any]:
    """Task: read one piece of a source into chunks."""
    chunks, notes, skipped = [], Counter[str](), 0
    dictionary = Dictionary()
    for number, block in enumerate(reader.read(piece)):
        path = stem.with_name(f"{stem.name}-{number}.rows")
        notes.update(block.notes)
        if block.skipped:
            write_at(path.with_suffix(".skipped"), 0, [np.frombuffer("".join(block.skipped).encode(), np.uint8)])
            skipped += len(block.skipped)
        if block.kept:
            from dlrm_pipeline.preprocessing.kept import save_kept

            save_kept(block.kept, reader.keep, path.with_suffix(".kept"))
        chunks.append(
            {"name": path.name, "rows": len(block), "key_starts": _save(block, reader.schema, dictionary, path)}
        )
    return {"chunks": chunks, "notes": notes, "skipped": skipped}


def _save(block: RowBlock, schema: Schema, dictionary: Dictionary, path: Path) -> list[int]:
    codes, keys = np.empty(block.keys.shape, np.int32), []
    for feature in schema.features:
        dictionary.clear()
        for slot in range(feature.start, feature.start + feature.length):
            dictionary.add(block.keys[slot], codes[slot])
        keys.append(dictionary.keys)
    key_starts = list(accumulate(map(len, keys), initial=0))
    arrays = [block.arrays[name] for name in _stored_arrays(schema)]
    seconds = [] if block.seconds is None else [block.seconds]
    write_at(path, 0, [codes.astype(_code_type(key_starts), copy=False), *arrays, *seconds, *keys])
    return key_starts


def write_kept(chunks: list[Chunk], splitter: Splitter, split: int, names: tuple[str, ...], path: Path) -> None:
    """Task: write the columns of --keep for one split."""
    from dlrm_pipeline.preprocessing.kept import gather_kept

    gather_kept(((chunk.path.with_suffix(".kept"), chunk.splits(splitter) == split) for chunk in chunks), names, path)


def count_times(chunk: Chunk) -> list[list[int]]:
    """Task: the distinct seconds of a chunk, and the rows at each."""
    seconds = chunk.seconds()
    assert seconds is not None
    return [part.tolist() for part in np.unique(seconds.astype(np.int64), return_counts=True)]


@kernel
def _count_codes(codes: np.ndarray, starts: np.ndarray, splits: np.ndarray, counts: np.ndarray) -> None:
    for slot in range(len(codes)):
        slot_counts, column = counts[starts[slot] :], codes[slot]
        for row in range(len(splits)):
            if splits[row] <= VAL:
                slot_counts[np.uint32(column[row]), splits[row]] += 1


@kernel
def _count_missing(dense: np.ndarray, splits: np.ndarray, missing: np.ndarray) -> None:
    for row in range(len(splits)):
        for column in range(dense.shape[1]):
            missing[column] += (splits[row] == TRAIN) & (dense[row, column] != dense[row, column])


def count_chunk(chunk: Chunk, splitter: Splitter) -> dict[str, Any]:
    """Task: count a chunk's rows and keys by split, which is known only once all rows are counted."""
    schema = chunk.schema
    splits, codes, dense = chunk.splits(splitter), chunk.codes(), chunk.array("dense")
    counts, missing = np.zeros((chunk.key_starts[-1], 2), np.int32), np.zeros(len(schema.dense), np.int64)
    _count_codes(codes, chunk.slot_starts(), splits, counts)
    write_at(chunk.counts_path, 0, [counts])
    _count_missing(dense, splits, missing)
    training = splits == TRAIN
    empty = [int(np.count_nonzero((codes[feature.start] == 0) & training)) for feature in schema.features]
    by_label = np.bincount(2 * splits + chunk.array("labels"), minlength=2 * (DOWNSAMPLED + 1)).reshape(-1, 2)
    return {
        "rows": by_label.sum(axis=1).tolist(),
        "clicks": by_label[:, 1].tolist(),
        "missing": [*missing.tolist(), *empty],
        "largest_weights": _largest_weights(chunk, splits),
        "days": list(splitter.training_rows_by_day(chunk.first_row, splits).items()),
        "checksums": [
            _checksums(chunk, schema, codes, dense, np.flatnonzero(splits == split)) for split in (VAL, TEST)
        ],
    }


def _largest_weights(chunk: Chunk, splits: np.ndarray) -> list[float]:
    weights = chunk.array("weights") if chunk.schema.weight else np.ones(len(splits), np.float32)
    return [float(weights[splits == split].max(initial=0)) for split in (TRAIN, VAL, TEST)]


def _checksums(chunk: Chunk, schema: Schema, codes: np.ndarray, dense: np.ndarray, rows: np.ndarray) -> list[int]:
    """A sum over each column's raw values. It tells whether two datasets hold out the same rows."""
    if not len(rows):
        return [0] * (len(schema.dense) + len(schema.features))
    held = dense[rows]
    bits = np.where(held == held, held.view(np.uint32), 1)  # NaNs differ in their bits, so all count as 1.
    numbers = bits.sum(axis=0, dtype=np.uint64).tolist()
    keys = [
        mix_array(chunk.keys(index))[codes[feature.start][rows]].sum() for index, feature in enumerate(schema.features)
    ]
    return [*numbers, *map(int, keys)]
