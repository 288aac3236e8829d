"""The order of an epoch, computed from the seed, the epoch and the position.

Blocks of rows are shuffled, then the rows within each window of blocks. Reads therefore stay within a
window, any position can be reached at once, and NumPy and torch on any device give the same order.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.base.arrays import hashed

BLOCK_ROWS = 1 << 13
WINDOW_ROWS = 1 << 18
Ranges = list[tuple[int, int]]


def sort(values: Any) -> Any:
    """An ndarray or a tensor, along its last dimension."""
    return np.sort(values) if isinstance(values, np.ndarray) else values.sort().values


def as_array(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


class EpochOrder:
    def __init__(self, rows: int, seed: int, epoch: int, shuffle: bool, device: torch.device | None = None) -> None:
        """With a `device`, row numbers are tensors there; otherwise they are ndarrays."""
        self.rows, self.seed, self.epoch, self.shuffle, self.device = rows, seed, epoch, shuffle, device
        blocks = np.arange(-(-rows // BLOCK_ROWS))
        self._blocks = self._shuffled(blocks, "blocks") if shuffle else blocks
        # The last block is short. Positions after it skip the rows that it lacks.
        self._gap = len(blocks) * BLOCK_ROWS - rows
        self._gap_start = (int(self._blocks.argmax()) + 1) * BLOCK_ROWS - self._gap if rows else 0

    def _shuffled(self, numbers: Any, purpose: str) -> Any:
        """Sort 0..n-1 by a hash of each. Each number is kept in the low bits of its hash, so there are no ties."""
        keys = hashed(numbers, f"{self.seed}/{self.epoch}/{purpose}")
        mask = (1 << len(numbers).bit_length()) - 1
        keys &= ~mask
        keys |= numbers
        return sort(keys) & mask

    def windows(self, start: int = 0) -> range:
        """The numbers of the windows that hold the positions from `start` on."""
        return range(start // WINDOW_ROWS, -(-self.rows // WINDOW_ROWS))

    def runs(self, number: int) -> Ranges:
        """A window's rows before they are shuffled, as ranges of stored rows."""
        position, end, runs = number * WINDOW_ROWS, min((number + 1) * WINDOW_ROWS, self.rows), []
        while position < end:
            block, offset = divmod(position + (self._gap if position >= self._gap_start else 0), BLOCK_ROWS)
            start = int(self._blocks[block]) * BLOCK_ROWS + offset
            count = min(BLOCK_ROWS - offset, self.rows - start, end - position)
            runs.append((start, start + count))
            position += count
        return runs

    def permutation(self, number: int) -> Any:
        """The order in which a window takes the rows of its runs."""
        offsets = self.arange(0, min(WINDOW_ROWS, self.rows - number * WINDOW_ROWS))
        return self._shuffled(offsets, f"window/{number}") if self.shuffle else offsets

    def window(self, number: int) -> Any:
        """The rows at the positions from `number * WINDOW_ROWS` on."""
        return self._join([self.arange(*run) for run in self.runs(number)])[self.permutation(number)]

    def arange(self, start: int, stop: int) -> Any:
        return np.arange(start, stop) if self.device is None else torch.arange(start, stop, device=self.device)

    def _join(self, parts: list[Any]) -> Any:
        return np.concatenate(parts) if self.device is None else torch.cat(parts)

    def batches(
        self, batch_size: int, first_batch: int = 0, read_ahead: Callable[[Ranges], None] | None = None
    ) -> Iterator[Any]:
        """The row numbers of each batch, from `first_batch` to the end of the epoch."""
        return self._cut(self.window, batch_size, first_batch * batch_size, read_ahead)

    def unshuffled_positions(self, size: int, start: int = 0) -> Iterator[Any]:
        """The rows from `start` on, `size` at a time, each as its position before the windows were shuffled."""
        return self._cut(lambda number: self.permutation(number) + number * WINDOW_ROWS, size, start)

    def rows_at(self, unshuffled: np.ndarray) -> np.ndarray:
        """The stored rows at some of the `unshuffled_positions`."""
        blocks, offsets = np.divmod(unshuffled + self._gap * (unshuffled >= self._gap_start), BLOCK_ROWS)
        return np.asarray(self._blocks[blocks] * BLOCK_ROWS + offsets)

    def _cut(
        self,
        window: Callable[[int], Any],
        batch_size: int,
        first: int,
        read_ahead: Callable[[Ranges], None] | None = None,
    ) -> Iterator[Any]:
        pending, offset = None, first % WINDOW_ROWS
        for number in self.windows(first):
            if read_ahead and self.rows > WINDOW_ROWS:
                read_ahead(sorted(self.runs(number) if pending is None else []) + sorted(self.runs(number + 1)))
            pending = window(number)[offset:] if pending is None else self._join([pending, window(number)])
            whole = len(pending) // batch_size * batch_size
            for start in range(0, whole, batch_size):
                yield pending[start : start + batch_size]
            pending = pending[whole:]
        if pending is not None and len(pending):
            yield pending
