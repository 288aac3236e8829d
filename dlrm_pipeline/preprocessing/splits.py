"""Which split and day each row belongs to, and where it goes: arithmetic on row numbers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.options.preprocessing import NO_GROUPS, PreprocessOptions
from dlrm_pipeline.preprocessing.permutation import permute, stream_key, uniform
from dlrm_pipeline.storage.folds import Cut

TRAIN, VAL, TEST, DOWNSAMPLED = range(4)
_KAGGLE_DAYS = 7


@dataclass(frozen=True)
class SplitRule:
    """The split that the user asked for, checked before any row is read."""

    name: str
    shares: tuple[Fraction, ...] = ()

    @property
    def holds_out_shares(self) -> bool:
        """Whether there are cuts to place. Those of `kaggle` and `last-file` are fixed."""
        return bool(self.shares) and self.shares[TRAIN] < 1

    @classmethod
    def parse(cls, options: PreprocessOptions, inputs: int, has_val: bool, has_test: bool) -> "SplitRule":
        text = options.split or ("100/0/0" if has_val or has_test else "80/10/10")
        if text in ("kaggle", "last-file"):
            if has_val or has_test or options.split_by not in (None, "order") or options.group not in (None, NO_GROUPS):
                raise PipelineError(
                    f"--split {text} sets all three splits. Leave out --split-by, --group, --val and --test."
                )
            if text == "last-file" and inputs < 2:
                raise PipelineError("--split last-file needs two or more inputs. For one file, use --split kaggle.")
            return cls(text)
        shares = _shares(text)
        for given, share, name in ((has_val, shares[VAL], "val"), (has_test, shares[TEST], "test")):
            if given and share:
                raise PipelineError(f"--{name} gives that split its rows, so its share in --split {text} must be 0.")
        if options.split_by not in (None, "order") and shares[TRAIN] == 1:
            raise PipelineError(f"--split-by has nothing to cut in --split {text}. Give other shares, or leave it out.")
        return cls("shares", shares)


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

    cuts: tuple[int, ...]
    """Where the first split ends and the last begins, as `positions`."""
    order: tuple[int, int, int]
    day_ends: tuple[int, ...]
    val_end: int
    seed: int
    keep_negatives: float
    by: str = "order"
    cut: Cut = dataclasses.field(default_factory=Cut)
    moves_groups: bool = False
    """Whether all rows of a group go to the same split."""
    divides_ties: bool = False
    """Whether rows of the same time are cut by their order."""

    @classmethod
    def plan(cls, rule: SplitRule, options: PreprocessOptions, input_rows: Sequence[int], val_rows: int) -> "Splitter":
        """The splitter that cuts the rows in their order."""
        total, days = sum(input_rows), list(input_rows)
        if rule.name == "shares":
            cuts, order = (int(total * rule.shares[TRAIN]), int(total * (1 - rule.shares[TEST]))), (TRAIN, VAL, TEST)
        else:
            if rule.name == "kaggle":
                days = [total // _KAGGLE_DAYS + (day < total % _KAGGLE_DAYS) for day in range(_KAGGLE_DAYS)]
            cuts, order = (total - days[-1], total - days[-1] // 2), (TRAIN, TEST, VAL)
        return cls(cuts, order, tuple(np.cumsum(days).tolist()), total + val_rows, options.seed, options.keep_negatives)

    def between(self, positions: np.ndarray, counts: np.ndarray) -> "Splitter":
        """Move the cuts from counts of rows to the nearest of these ascending positions, which have so many rows."""
        before, total = np.append(0, np.cumsum(counts)), self.day_ends[-1]
        first, second = (int(np.abs(before - cut).argmin()) if cut < total else len(counts) for cut in self.cuts)
        # Where one position holds many rows, the nearest cuts could leave a split with none.
        second = max(min(second, len(counts) - (self.cuts[1] < total)), 1)
        first = max(min(first, second - (self.cuts[0] < self.cuts[1])), 1)
        ends = np.append(positions, np.iinfo(np.int64).max)
        return dataclasses.replace(self, cuts=(int(ends[first]), int(ends[second])))

    def positions(self, owners: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """int64: what rows are cut by. A row with no time counts as earlier than all others."""
        if self.divides_ties:
            order = (owners * (2**31 / self.day_ends[-1])).astype(np.int64)
            return (self.places(owners, seconds).astype(np.int64) << 31) + order
        if self.by == "time":
            return np.nan_to_num(seconds, nan=-(2.0**52)).astype(np.int64)
        return permute(owners, self.day_ends[-1], stream_key(self.seed, "split")) if self.by == "random" else owners

    def assign(self, first_row: int, labels: np.ndarray, owners: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """The split of each of some consecutive rows, all from the inputs or all from given files.

        A row's owner is the row that represents its group, or else itself. `seconds` has the time of each row's owner.
        """
        if first_row >= self.day_ends[-1]:
            return np.full(len(labels), VAL if first_row < self.val_end else TEST, np.uint8)
        positions = self.positions(owners, seconds)
        splits = np.array(self.order, np.uint8)[
            (positions >= self.cuts[0]).view(np.uint8) + (positions >= self.cuts[1])
        ]
        if self.keep_negatives < 1:
            chances = uniform(np.arange(first_row, first_row + len(labels)), stream_key(self.seed, "thin"))
            splits[(splits == TRAIN) & (labels == 0) & (chances >= self.keep_negatives)] = DOWNSAMPLED
        return splits

    def places(self, owners: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """The stored array that lets training cut these rows in the same way."""
        if not self.cut.time:
            return (mix_array(owners) >> np.uint64(33)).astype(np.int32)
        return np.nan_to_num(seconds - self.cut.origin, nan=-np.inf).clip(-(2**31), 2**31 - 1).astype(np.int32)

    def training_rows_by_day(self, first_row: int, splits: np.ndarray) -> dict[int, int]:
        rows = first_row + np.flatnonzero(splits == TRAIN)
        counts = np.diff(np.searchsorted(rows, [0, *self.day_ends]))
        return {int(day): int(counts[day]) for day in np.flatnonzero(counts)}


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
