"""The order of an epoch, computed from the seed, the epoch and the position.

Blocks of rows are shuffled, then the rows within each window of blocks. Reads therefore stay within a
window, any position can be reached at once, and NumPy and torch on any device give the same order.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

BLOCK_ROWS = 1 << 13
WINDOW_ROWS = 1 << 18
_MULTIPLIERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
Ranges = list[tuple[int, int]]


class EpochOrder:
    def __init__(self, rows: int, seed: int, epoch: int, shuffle: bool, device: torch.device | None = None) -> None:
        """With a `device`, row numbers are tensors there; otherwise they are ndarrays."""
        self.rows, self.seed, self.epoch, self.shuffle, self.device = rows, seed, epoch, shuffle, device
        blocks = np.arange(-(-rows // BLOCK_ROWS))
        self._host_blocks = self._shuffled(blocks, "blocks") if shuffle else blocks
        self._blocks = self._host_blocks if device is None else torch.from_numpy(self._host_blocks).to(device)
        # The last block is short. Positions after it skip the rows that it lacks.
        self._gap = len(blocks) * BLOCK_ROWS - rows
        self._gap_start = (int(self._host_blocks.argmax()) + 1) * BLOCK_ROWS - self._gap if rows else 0

    def _shuffled(self, numbers: Any, purpose: str) -> Any:
        """Sort 0..n-1 by a hash of each. Each number is kept in the low bits of its hash, so there are no ties."""
        digest = hashlib.sha256(f"{self.seed}/{self.epoch}/{purpose}".encode()).digest()
        keys = numbers ^ int.from_bytes(digest[:8], "little", signed=True)
        for multiplier in _MULTIPLIERS[:-1]:
            keys *= multiplier
            keys ^= (keys >> 32) & 0xFFFFFFFF
        keys *= _MULTIPLIERS[-1]
        mask = (1 << len(numbers).bit_length()) - 1
        keys &= ~mask
        keys |= numbers
        return (np.sort(keys) if isinstance(keys, np.ndarray) else keys.sort().values) & mask

    def window(self, number: int) -> Any:
        """The rows at the positions from `number * WINDOW_ROWS` on."""
        start = number * WINDOW_ROWS
        count = min(WINDOW_ROWS, self.rows - start)
        offsets: Any = np.arange(count) if self.device is None else torch.arange(count, device=self.device)
        if not self.shuffle:
            return offsets + start
        positions = offsets + start
        positions[max(self._gap_start - start, 0) :] += self._gap
        rows = self._blocks[positions // BLOCK_ROWS] * BLOCK_ROWS + (positions & (BLOCK_ROWS - 1))
        return rows[self._shuffled(offsets, f"window/{number}")]

    def ranges(self, number: int) -> Ranges:
        """The ranges of stored rows that a window reads."""
        first = number * WINDOW_ROWS // BLOCK_ROWS
        starts = np.sort(self._host_blocks[first : first + WINDOW_ROWS // BLOCK_ROWS + 1]) * BLOCK_ROWS
        return [(start, min(start + BLOCK_ROWS, self.rows)) for start in starts.tolist()]

    def batches(
        self, batch_size: int, first_batch: int = 0, read_ahead: Callable[[Ranges], None] | None = None
    ) -> Iterator[Any]:
        """The row numbers of each batch, from `first_batch` to the end of the epoch."""
        join: Any = np.concatenate if self.device is None else torch.cat
        number, offset = divmod(first_batch * batch_size, WINDOW_ROWS)
        pending, windows = None, range(number, -(-self.rows // WINDOW_ROWS))
        for number in windows:
            if read_ahead and self.rows > WINDOW_ROWS:
                read_ahead((self.ranges(number) if pending is None else []) + self.ranges(number + 1))
            pending = self.window(number)[offset:] if pending is None else join([pending, self.window(number)])
            whole = len(pending) // batch_size * batch_size
            for start in range(0, whole, batch_size):
                yield pending[start : start + batch_size]
            pending = pending[whole:]
        if pending is not None and len(pending):
            yield pending
