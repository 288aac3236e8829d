"""The arrays of one split, mapped into memory. Each block of rows is checked when it is first read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, as_bytes, count_rows, take_rows
from dlrm_pipeline.base.deflate import zlib
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.folder import Folder

CHECKSUMS_FILE = "checksums.npy"
# An epoch reads stretches of this many rows, so checking a block reads no row that was not about to be used.
MAX_BLOCK_ROWS = 1 << 13
_MAX_BLOCK_BYTES = 2 << 20


def checksum_block_rows(schema: Schema) -> int:
    return min(MAX_BLOCK_ROWS, 1 << (_MAX_BLOCK_BYTES // row_bytes(schema)).bit_length() - 1)


def row_bytes(schema: Schema) -> int:
    return sum(np.dtype(spec.dtype).itemsize * spec.width for spec in schema.arrays.values())


def block_checksums(arrays: Arrays, block_rows: int) -> list[list[int]]:
    """For each block of rows, the CRC-32 of its part of each array."""
    return [
        [zlib.crc32(as_bytes(array[start : start + block_rows]).data) for array in arrays.values()]
        for start in range(0, count_rows(arrays), block_rows)
    ]


class Split:
    """Rows in arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.rows = arrays, count_rows(arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def take(self, rows: np.ndarray) -> Arrays:
        """A copy of some rows, with one gather for each array."""
        return {name: array.take(rows, axis=0) for name, array in self.arrays.items()}

    def view(self, start: int, stop: int) -> Arrays:
        return take_rows(self.arrays, slice(start, stop))

    def blocks(self, size: int) -> Iterator[Arrays]:
        """Read-only views of all rows in order, `size` at a time."""
        return (self.view(start, min(start + size, self.rows)) for start in range(0, self.rows, size))

    def sample(self, most: int, in_runs: bool = False) -> Arrays:
        """Take at most `most` evenly spaced rows: one by one, or in 100 runs, which takes few reads of a large file."""
        if in_runs and self.rows > most:
            starts = np.linspace(0, self.rows - most // 100, 100).astype(np.int64)
            return self.take((starts[:, None] + np.arange(most // 100)).ravel())
        return self.take(np.arange(0, self.rows, max(-(-self.rows // most), 1)))

    def verify(self) -> None:
        """Rows in memory have nothing to be checked against."""


class StoredSplit(Split):
    """`arrays` are the mapped files. Reading them directly checks nothing."""

    def __init__(self, folder: Folder[Any], name: str, encoder: Encoder) -> None:
        rows, block_rows = folder.record.rows[name], folder.record.checksum_block_rows
        super().__init__(
            {
                array: folder.map_array(f"{name}/{array}.npy", spec.dtype, (rows, *spec.row_shape))
                for array, spec in folder.record.arrays.items()
            }
        )
        self.name, self._folder, self._encoder = name, folder, encoder
        self._block_rows = block_rows or MAX_BLOCK_ROWS
        self._unchecked = np.ones(-(-rows // self._block_rows), bool)
        self._all_checked = not rows
        shape = len(self._unchecked), len(self.arrays)
        self._checksums = folder.map_array(f"{name}/{CHECKSUMS_FILE}", np.uint32, shape) if block_rows else None

    def take(self, rows: np.ndarray) -> Arrays:
        arrays = super().take(rows)
        if not self._all_checked:
            self._check_blocks(np.atleast_1d(rows).astype(np.int64, copy=False) % self.rows // self._block_rows)
        return arrays

    def view(self, start: int, stop: int) -> Arrays:
        self._check_blocks(np.arange(start // self._block_rows, (stop - 1) // self._block_rows + 1))
        return super().view(start, stop)

    def verify(self) -> None:
        self._check_blocks(np.arange(len(self._unchecked)))

    def _check_blocks(self, blocks: np.ndarray) -> None:
        if not len(blocks := blocks[self._unchecked[blocks]]):
            return
        for block in np.unique(blocks).tolist():
            start = block * self._block_rows
            arrays = take_rows(self.arrays, slice(start, start + self._block_rows))
            for name in self._damaged_arrays(block, arrays):
                where = f"rows {start + 1:,} to {start + count_rows(arrays):,} are not as they were written"
                raise self._folder.damaged(f"{self.name}/{name}.npy", where)
            self._unchecked[block] = False
        self._all_checked = not self._unchecked.any()

    def _damaged_arrays(self, block: int, arrays: Arrays) -> list[str]:
        if self._checksums is not None:
            matches = self._checksums[block] == block_checksums(arrays, self._block_rows)[0]
            return [name for name, match in zip(arrays, matches, strict=True) if not match]
        return migrations.implausible_arrays(arrays, self._encoder.schema.per_slot(self._encoder.table_sizes))


def rows_within(split: Split, size: int) -> int:
    """How many of a split's rows take `size` bytes. At least 1."""
    return max(size * split.rows // max(split.nbytes, 1), 1)
