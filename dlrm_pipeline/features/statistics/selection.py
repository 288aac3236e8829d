"""Choosing the columns and pairs of columns that get statistics, from training rows alone.

A logistic regression is fitted on the out-of-fold statistics of single columns. Pairs are then added one at a time,
each time the one whose statistics would lower that regression's loss the most, by a score test.
"""

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.features.forward_selection import log_loss, logistic_regression, select_forward
from dlrm_pipeline.features.statistics.layer import MAX_STATISTICS, RowCodes, clicks_of, column_names, log_odds
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model.constants import CODE_BITS
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import FOLDS, PLACES, readable_folds

Hidden = tuple[str, ...]
"""A recipe's `hidden_columns`."""
_SAMPLE_ROWS = 200_000
# The regression needs fewer rows than the counts do.
_REGRESSION_ROWS = 50_000
_MAX_PAIRED_COLUMNS = 14
# A pair that tells nothing gains about 1 nat over all rows, and more than this once in 400 times.
_SIGNIFICANT_GAIN = 6.0


@dataclass(frozen=True)
class Selection:
    candidates: list[tuple[int, int]]
    """Positions in the row codes, best first: the columns that were paired, then the pairs."""
    useful: int
    """How many of them are those columns, or pairs with a significant gain."""
    single_gain: float
    pair_gain: float
    """The shares of the log loss that single columns remove, and that the useful pairs then remove."""


def _usable_columns(data: Data, hidden: Hidden) -> list[int]:
    """Rows with one value of a running count are neighbours, and the count's next step tells their labels."""
    unusable = data.schema.with_dependents(hidden).union(data.record.cut.running_counts)
    return [position for position, name in enumerate(column_names(data.schema)) if name not in unusable]


def candidate_count(data: Data, hidden: Hidden) -> int:
    paired = min(len(_usable_columns(data, hidden)), _MAX_PAIRED_COLUMNS)
    return min(paired * (paired + 1) // 2, MAX_STATISTICS)


def fold_multipliers(schema: Schema, hidden: Hidden) -> np.ndarray | None:
    """A hidden column has no part in a row's fold, since it is blank in training and is not when rows are counted."""
    is_hidden = np.isin([*column_names(schema), ""], [*schema.with_dependents(hidden)])
    return np.where(is_hidden, 0, RowCodes(schema).multipliers.numpy()) if hidden else None


def codes_and_folds(data: Data, arrays: Arrays, multipliers: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Some training rows' `RowCodes`, as [columns, rows], and their folds."""
    row_codes = RowCodes(data.schema, multipliers)
    codes = row_codes(to_tensors(arrays))
    folds = data.folds.numbers(arrays[PLACES]) if PLACES in arrays else row_codes.folds(codes).numpy()
    return torch.t(codes).contiguous().numpy(), folds


class _Sample:
    def __init__(self, data: Data, arrays: Arrays, hidden: Hidden) -> None:
        self.codes, self.folds = codes_and_folds(data, arrays, fold_multipliers(data.schema, hidden))
        self.labels = clicks_of(data.schema, arrays).astype(np.float64)
        weights = arrays["weights"].astype(np.float64) if "weights" in arrays else np.ones(len(self.labels))
        self.weights = weights / (weights.mean() or 1)
        self._amounts = self.weights if "weights" in arrays else None, self.weights * self.labels
        self.prior = (self._amounts[1].sum() + 0.5) / (len(self.labels) + 1)
        self.used = slice(None, None, -(-len(self.labels) // _REGRESSION_ROWS))
        self._reads = readable_folds(data.folds.is_timed)[self.folds[self.used]].astype(np.float64)
        self._dictionary = Dictionary()

    def features(self, pair: tuple[int, int]) -> np.ndarray:
        """[2, regression rows]: the out-of-fold log odds and log count, centred."""
        self._dictionary.clear()
        entries = self._dictionary.add(((self.codes[pair[0]] << CODE_BITS) + self.codes[pair[1]]).view(np.uint64))
        cells, size = entries * FOLDS + self.folds, self._dictionary.size * FOLDS
        by_fold = (np.bincount(cells, values, size).reshape(-1, FOLDS) for values in self._amounts)
        rows, clicks = (np.einsum("rf,rf->r", counts[entries[self.used]], self._reads) for counts in by_fold)
        features = np.stack([log_odds(rows, clicks, self.prior), np.log1p(rows)], dtype=np.float32)
        weights = None if self._amounts[0] is None else (self.weights[self.used] + 1e-9).astype(np.float32)
        return features - np.average(features, 1, weights, keepdims=True)


_selections: weakref.WeakKeyDictionary[Data, dict[Hidden, Selection]] = weakref.WeakKeyDictionary()


def select_statistics(data: Data, hidden: Hidden) -> Selection:
    """Computed once for an open dataset, since both the choice of a recipe and the counting need it."""
    if hidden not in (known := _selections.setdefault(data, {})):
        sample = _Sample(data, data.splits["train"].sample(_SAMPLE_ROWS, in_runs=True), hidden)
        known[hidden] = _select(sample, _usable_columns(data, hidden))
    return known[hidden]


def _select(sample: _Sample, columns: list[int]) -> Selection:
    labels, weights, none = sample.labels[sample.used], sample.weights[sample.used], len(sample.codes) - 1
    singles = {column: sample.features((column, none)) for column in columns}
    # Only a rate that goes with the label counts. A column with no signal has a slightly negative correlation.
    strength = {
        column: float(features[0] @ (weights * labels) / (np.linalg.norm(features[0]) + 1e-9))
        for column, features in singles.items()
    }
    paired = sorted(singles, key=lambda column: -strength[column])[:_MAX_PAIRED_COLUMNS]
    base = np.concatenate([np.ones((1, len(labels)), np.float32), *(singles[column] for column in paired)])
    predicted, pairs = logistic_regression(base, labels, weights), list(itertools.combinations(paired, 2))
    design = np.concatenate([base, *map(sample.features, pairs)])
    ranked = select_forward(design, len(base), predicted, labels, weights, 2)
    gains = list(itertools.takewhile(lambda gain: gain > _SIGNIFICANT_GAIN, ranked.values()))
    constant, fitted = (log_loss(guess, labels, weights) for guess in (sample.prior, predicted))
    candidates = [*((column, none) for column in paired), *(pairs[index] for index in ranked)]
    return Selection(candidates, len(paired) + len(gains), 1 - fitted / (constant or 1), sum(gains) / (fitted or 1))
