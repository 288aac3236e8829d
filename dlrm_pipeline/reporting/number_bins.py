"""Ranges of a numeric column, to measure each on its own."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np


def format_number(value: float) -> str:
    """The shortest digits that identify it in its own precision, without an exponent."""
    return np.format_float_positional(value, trim="-")


@dataclass(frozen=True)
class NumberBins:
    edges: np.ndarray
    """Where each bin but the first begins."""

    @classmethod
    def fit(cls, sample: np.ndarray, count: int) -> "NumberBins":
        """Make at most `count` bins with equal shares of the rows, or of those that a very common value leaves."""
        values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
        ends, starts = np.cumsum(counts), [0]
        for left in range(count, 1, -1):
            done = ends[starts[-1] - 1] if starts[-1] else 0
            start = max(int(np.searchsorted(ends, done + (counts.sum() - done) / left, "right")), starts[-1] + 1)
            if start >= len(values):
                break
            starts.append(start)
        # An edge may move by a twentieth of a bin, if that gives it fewer digits.
        slack = [(start - before) // 20 for before, start in pairwise(starts)]
        edges = [
            _roundest(values[start - room - 1], values[start]) for start, room in zip(starts[1:], slack, strict=True)
        ]
        return cls(np.array(edges, sample.dtype))

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Each value's place in `names`."""
        return np.where(np.isnan(values), len(self.edges) + 1, np.searchsorted(self.edges, values, "right"))

    @property
    def names(self) -> list[str]:
        """The name of each bin in order, and last that of the rows with no value."""
        edges = [format_number(edge) for edge in self.edges]
        if not edges:
            return ["any", ""]
        return [f"< {edges[0]}", *(f"[{low}, {high})" for low, high in pairwise(edges)), f">= {edges[-1]}", ""]


def _roundest(above: float, at_most: float) -> float:
    """The number with the fewest digits in a range, and of those the highest."""
    if np.isfinite(at_most) and at_most:
        exponent = int(np.floor(np.log10(abs(float(at_most)))))
        for place in range(exponent, exponent - 15, -1):
            rounded = type(at_most)(f"{np.floor(float(at_most) / 10.0**place + 1e-6):.0f}e{place}")
            if above < rounded <= at_most:
                return rounded
    return at_most
