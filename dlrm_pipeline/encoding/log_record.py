"""What an encoder knows of the log that it was fitted on: how to tell its rows apart, and when they happened."""

from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix
from dlrm_pipeline.reading.reader import RowBlock

_PEAK_TO_MEAN = 10


@dataclass(frozen=True)
class Period:
    """The times of the training rows, in seconds since 1970. Stray ones are left out."""

    first: float
    last: float
    busiest_tick: float
    """About the most rows that have one time."""

    @classmethod
    def of(cls, seconds: np.ndarray, stride: int) -> "Period | None":
        """From the times of every so many rows. None if fewer than two differ."""
        known = seconds[~np.isnan(seconds)]
        # A tick is the step in which the times are written, such as 3,600 for whole hours.
        if not (tick := int(np.gcd.reduce(np.diff(known).astype(np.int64)))):
            return None
        first, last = np.quantile(known, [0.005, 0.995], method="nearest").tolist()
        mean, most = len(known) / ((last - first) / tick + 1), int(np.unique(known, return_counts=True)[1].max())
        return cls(first, last, stride * max(_PEAK_TO_MEAN * mean, most - 1))


@dataclass(frozen=True)
class LogRecord:
    columns: tuple[str, ...]
    """The inputs that the first dataset's rows held themselves. Side tables change, and later days may add columns."""
    time: str | None
    copies: float = 0.0
    """The share of rows that equal another."""
    period: Period | None = None

    def identities(self, schema: Schema, block: RowBlock) -> np.ndarray:
        """A uint64 for each row. Rows with the same time and values have the same, whatever their labels."""
        words = [_bits(block.seconds[None]) if self.time and block.seconds is not None else block.keys[:0]]
        for array, places in map(schema.array_slices.__getitem__, self.columns):
            words.append(block.keys[places] if array == "sparse" else _bits(block.arrays["dense"][:, places].T))
        _mix_rows(np.ascontiguousarray(np.concatenate(words)), identities := np.ones(len(block), np.uint64))
        return identities


@kernel
def _mix_rows(words: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(words)):
        for row in range(len(out)):
            out[row] = mix(out[row] + words[column, row])


def _bits(numbers: np.ndarray) -> np.ndarray:
    """All NaNs give the same bits, as do 0 and -0."""
    return np.where(np.isnan(numbers), np.inf, numbers + 0.0).astype(np.float64).view(np.uint64)
