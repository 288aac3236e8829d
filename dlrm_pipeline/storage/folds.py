"""The rule that a row reads only what would have been known when it was scored.

Held-out rows are scored by a model of earlier rows, or else of other groups. Whatever is computed from the training
rows for a training row must be as blind, or the model learns to trust what it will not have. Click statistics, the
first guess, the search and the learning of new ids all take their folds from here.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dlrm_pipeline.base.durations import HOUR
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID, ArraySpec, Schema
from dlrm_pipeline.storage.split import Split

PLACES = "places"
"""An int32 for each row: its second, counted from `Cut.origin`, or else a hash of its group."""


@dataclass(frozen=True)
class Cut:
    time: str | None = None
    """The time column, if the held-out rows are later than the training rows."""
    origin: int = 0
    """A second since 1970, near the middle of the log."""
    groups: str = ""
    """The groups of rows that are kept whole, in words."""
    running_counts: tuple[str, ...] = ()
    """The numeric columns that count something for each id, and so outgrow the range that training sees."""
    doubt: str = ""
    """For a time column that is not the log's time, a sentence that says why."""
    copies: float = 0.0
    """The share of rows that equal another in their time and all inputs."""

    def arrays(self, schema: Schema) -> dict[str, ArraySpec]:
        """The arrays of each split. Independent rows need no places."""
        return schema.arrays | ({PLACES: ArraySpec("int32")} if self.time or self.groups else {})

    @property
    def one_class_remedy(self) -> str:
        """What to do about a split of one class. A random split would leak the future of a log with a time."""
        if self.time:
            return "Check that the labels of the whole period have arrived, or hold out more rows with --split"
        return "If the rows are sorted by label, preprocess with --split-by random"

    def describe(self) -> list[str]:
        notes = [f"The log runs in time, by its column {self.time}. The latest rows are held out."] if self.time else []
        if self.groups:
            notes.append(f"The log has {self.groups}. Each stays whole.")
        return [*notes, self.doubt] if self.doubt else notes


FOLDS = 8
_SAMPLE_ROWS, _MAX_CELLS = 1 << 20, 1 << 24


@dataclass(frozen=True)
class Folds:
    """The folds of the training rows: periods with equal counts of rows, or with no time, sets of whole groups."""

    starts: tuple[int, ...] = ()
    """The place at which each period but the first begins."""

    @classmethod
    def of(cls, cut: Cut, training_rows: Split) -> "Folds":
        if not cut.time:
            return cls()
        places = Split({PLACES: training_rows.arrays[PLACES]}).sample(_SAMPLE_ROWS, in_runs=True)[PLACES]
        return cls(tuple(np.quantile(places, np.arange(1, FOLDS) / FOLDS, method="lower").tolist()))

    @property
    def is_timed(self) -> bool:
        return bool(self.starts)

    @property
    def hours(self) -> float:
        """How long the training rows go on, by their middle folds, which a stray time cannot stretch."""
        return (self.starts[-1] - self.starts[0]) * FOLDS / (FOLDS - 2) / HOUR if self.is_timed else 0.0

    def numbers(self, places: Any) -> Any:
        """Each row's fold, from an ndarray or a tensor of its places."""
        return sum(places >= start for start in self.starts) if self.is_timed else places % FOLDS

    def trial_cuts(self, places: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Cut the training rows again in `count` ways, each as masks of the rows to train on and to hold out."""
        if not self.is_timed:
            return [(places % count != part, places % count == part) for part in range(count)]
        # The earliest two parts are always for training, so that no model is judged that has seen next to nothing.
        starts = np.quantile(places, np.arange(2, count + 2) / (count + 2), method="lower")
        parts = np.searchsorted(starts, places, "right")
        return [(parts < part, parts == part) for part in range(1, count + 1)]

    def new_id_shares(self, schema: Schema, training_rows: Split) -> dict[str, tuple[float, float]]:
        """For each column of ids, the share of the last fold's values that are in none of the folds that it may read.

        Beside each is that share for a fold of independent rows, which is what mere rarity explains.
        """
        numbers, ids = self._sample_ids(schema, training_rows)
        is_last = numbers == numbers.max()
        shares, by_chance = (_new_shares(ids, ~last, last) for last in (is_last, _shuffled(is_last)))
        return {name: (shares[name], by_chance[name]) for name in ids}

    def lasting_shares(self, schema: Schema, training_rows: Split) -> dict[str, float]:
        """For each column of ids, the share of the last period's values that the first period had.

        It is relative to that share in shuffled rows, so it is near 1 for ids that are merely rare.
        """
        numbers, ids = self._sample_ids(schema, training_rows)
        new, by_chance = (
            _new_shares(ids, periods == periods.min(), (periods == periods.max()) & (periods > periods.min()))
            for periods in (numbers, _shuffled(numbers))
        )
        return {name: min((1 - new[name]) / (1 - by_chance[name]), 1.0) for name in ids if by_chance[name] < 1}

    def _sample_ids(self, schema: Schema, training_rows: Split) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The folds of some rows, and their values in each column of ids, as [slots, rows]."""
        rows = training_rows.sample(min(_SAMPLE_ROWS, _MAX_CELLS // max(schema.slot_count, 1)), in_runs=True)
        names = [column.name for column in schema.having("categorical", "list", "text")]
        ids = {one.name: rows["sparse"].T[one.slots].copy() for one in schema.features if one.name in names}
        return self.numbers(rows[PLACES]), ids


def readable_folds(is_timed: bool) -> np.ndarray:
    """float32 [FOLDS, FOLDS]: 1 where the rows of the first fold may read those of the second."""
    return np.tri(FOLDS, k=-1, dtype=np.float32) if is_timed else 1 - np.eye(FOLDS, dtype=np.float32)


def unseen_as_rare(ids: np.ndarray, known_ids: np.ndarray) -> np.ndarray:
    """The ids as a vocabulary of the known ones alone would have encoded them."""
    return np.where(np.isin(ids, known_ids) | (ids == MISSING_ID), ids, RARE_ID).astype(ids.dtype)


def _shuffled(values: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(values)


def _new_shares(ids: dict[str, np.ndarray], is_known: np.ndarray, is_held_out: np.ndarray) -> dict[str, float]:
    """For each column, the share of the held-out rows' values that are rare, or in none of the known rows."""
    shares, known_rows, held_out_rows = {}, np.flatnonzero(is_known), np.flatnonzero(is_held_out)
    for name, own in ids.items():
        known, held_out = own.take(known_rows, axis=1), own.take(held_out_rows, axis=1)
        has_id = np.zeros(max(known.max(initial=RARE_ID), held_out.max(initial=0)) + 1, np.bool_)
        has_id[known.astype(np.intp)] = True
        has_id[MISSING_ID], has_id[RARE_ID] = True, False
        new, present = np.count_nonzero(~has_id.take(held_out)), np.count_nonzero(held_out != MISSING_ID)
        shares[name] = int(new) / max(int(present), 1)
    return shares
