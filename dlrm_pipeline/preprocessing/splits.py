"""Which split and day each row belongs to, and where it goes: arithmetic on row numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.permutation import permute, stream_key, uniform

TRAIN, VAL, TEST, DOWNSAMPLED = range(4)
_KAGGLE_DAYS = 7


@dataclass(frozen=True)
class SplitRule:
    """The split that the user asked for, checked before any row is read."""

    name: str
    by: str
    shares: tuple[Fraction, ...] = ()
    paired: bool = False
    """Whether each clicked row is followed by the unclicked row of the same raw row, which must share its split."""

    @classmethod
    def parse(cls, options: PreprocessOptions, inputs: int, has_val: bool, has_test: bool) -> "SplitRule":
        text = options.split or ("100/0/0" if has_val or has_test else "80/10/10")
        if text in ("kaggle", "last-file"):
            if has_val or has_test or options.split_by != "order":
                raise PipelineError(f"--split {text} sets all three splits. Leave out --split-by, --val and --test.")
            if text == "last-file" and inputs < 2:
                raise PipelineError("--split last-file needs two or more inputs. For one file, use --split kaggle.")
            return cls(text, "order")
        shares = _shares(text)
        for given, share, name in ((has_val, shares[VAL], "val"), (has_test, shares[TEST], "test")):
            if given and share:
                raise PipelineError(f"--{name} gives that split its rows, so its share in --split {text} must be 0.")
        if options.split_by != "order" and shares[TRAIN] == 1:
            raise PipelineError(f"--split-by has nothing to cut in --split {text}. Give other shares, or leave it out.")
        return cls("shares", options.split_by, shares)


def _shares(text: str) -> tuple[Fraction, ...]:
    try:
        parts = [Fraction(part) for part in text.split("/")]
    except ValueError:
        parts = []
    if len(parts) != 3 or min(parts) < 0 or not parts[TRAIN] or sum(parts) not in (1, 100):
        raise PipelineError(
            f"--split {text} is not understood. Give train/val/test shares that add up to 100, as in 80/10/10, "
            "or kaggle, or last-file."
        )
    return tuple(part / sum(parts) for part in parts)


@dataclass(frozen=True)
class Splitter:
    """Rows are numbered through the inputs, then the given validation files, then the given test files."""

    by: str
    cuts: tuple[int, int]
    """Where the first split ends and the last begins, in rows, shuffled rows or seconds."""
    order: tuple[int, int, int]
    day_ends: tuple[int, ...]
    val_end: int
    seed: int
    keep_negatives: float
    paired: bool

    @classmethod
    def plan(
        cls,
        rule: SplitRule,
        options: PreprocessOptions,
        input_rows: Sequence[int],
        val_rows: int,
        times: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "Splitter":
        """`times` holds the distinct seconds, ascending, and the count of rows at each."""
        total, days = sum(input_rows), list(input_rows)
        if rule.name == "shares":
            first, second = int(total * rule.shares[TRAIN]), int(total * (1 - rule.shares[TEST]))
            cuts, order = (first, second), (TRAIN, VAL, TEST)
            if times is not None:
                cuts = _time_cut(*times, first), _time_cut(*times, second)
        else:
            if rule.name == "kaggle":
                days = [total // _KAGGLE_DAYS + (day < total % _KAGGLE_DAYS) for day in range(_KAGGLE_DAYS)]
            cuts, order = (total - days[-1], total - days[-1] // 2), (TRAIN, TEST, VAL)
        day_ends = tuple(np.cumsum(days).tolist())
        return cls(rule.by, cuts, order, day_ends, total + val_rows, options.seed, options.keep_negatives, rule.paired)

    def assign(self, first_row: int, labels: np.ndarray, seconds: np.ndarray | None) -> np.ndarray:
        """The split of each of some consecutive rows, all from the inputs or all from given files."""
        total, rows = self.day_ends[-1], np.arange(first_row, first_row + len(labels))
        if first_row >= total:
            return np.full(len(rows), VAL if first_row < self.val_end else TEST, np.uint8)
        owners = rows - np.append(0, labels[:-1]) if self.paired else rows
        if self.by == "random":
            measure = permute(owners, total, stream_key(self.seed, "split"))
        else:
            measure = owners if seconds is None else seconds
        splits = np.array(self.order, np.uint8)[(measure >= self.cuts[0]).view(np.uint8) + (measure >= self.cuts[1])]
        if self.keep_negatives < 1:
            dropped = uniform(rows, stream_key(self.seed, "thin")) >= self.keep_negatives
            splits[(splits == TRAIN) & (labels == 0) & dropped] = DOWNSAMPLED
        return splits

    def training_rows_by_day(self, first_row: int, splits: np.ndarray) -> dict[int, int]:
        rows = first_row + np.flatnonzero(splits == TRAIN)
        counts = np.diff(np.searchsorted(rows, [0, *self.day_ends]))
        return {int(day): int(counts[day]) for day in np.flatnonzero(counts)}


def _time_cut(seconds: np.ndarray, counts: np.ndarray, rows: int) -> int:
    """The second that has closest to `rows` rows before it. Rows of one second stay together."""
    before = np.concatenate([[0], np.cumsum(counts)])
    return int(np.append(seconds, seconds[-1] + 1)[np.abs(before - rows).argmin()])


@dataclass(frozen=True)
class Destinations:
    """Where each row goes in the three splits laid end to end."""

    sizes: tuple[int, ...]
    shuffled_ends: tuple[int, ...]
    """Training rows are permuted within each stretch that ends at one of these."""
    seed: int

    @classmethod
    def plan(cls, sizes: Sequence[int], day_rows: Sequence[int], options: PreprocessOptions) -> "Destinations":
        stretches = {"total": [sizes[TRAIN]], "day": list(day_rows), "none": []}[options.randomize]
        return cls(tuple(sizes), tuple(np.cumsum(stretches, dtype=np.int64).tolist()), options.seed)

    def of(self, splits: np.ndarray, rows_before: Sequence[int]) -> np.ndarray:
        """`rows_before` counts each split's rows ahead of these. A down-sampled row goes to -1."""
        positions = np.full(len(splits), -1, np.int64)
        for split in (TRAIN, VAL, TEST):
            rows = np.flatnonzero(splits == split)
            ranks = np.arange(rows_before[split], rows_before[split] + len(rows))
            positions[rows] = self._shuffled(ranks) if split == TRAIN else ranks + sum(self.sizes[:split])
        return positions

    def _shuffled(self, ranks: np.ndarray) -> np.ndarray:
        starts = (0, *self.shuffled_ends)
        edges = np.searchsorted(ranks, starts)
        for stretch in np.flatnonzero(np.diff(edges)).tolist():
            inside, start = slice(edges[stretch], edges[stretch + 1]), starts[stretch]
            key = stream_key(self.seed, f"shuffle/{stretch}")
            ranks[inside] = start + permute(ranks[inside] - start, starts[stretch + 1] - start, key)
        return ranks
