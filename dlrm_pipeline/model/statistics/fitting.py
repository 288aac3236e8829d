"""Counting the rows and clicks of each value and pair on the training rows."""

from dataclasses import replace

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.model.key_table import CODE_BITS
from dlrm_pipeline.model.statistics.selection import codes_and_folds, select_statistics
from dlrm_pipeline.model.statistics.tables import ClickStatistics, Counts, clicks_of, column_names
from dlrm_pipeline.schema import RARE_ID
from dlrm_pipeline.storage.cut import PLACES
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import FOLDS

# These bound the memory. An entry takes 32 bytes in a model that scores, and 160 in one that trains.
MAX_ENTRIES = 1 << 20
MAX_ROWS = 1 << 21


def fit_statistics(
    data: Data, count: int, earlier: ClickStatistics | None = None, by_hash: bool = False
) -> ClickStatistics:
    """Count an even sample of the training rows, on top of the `earlier` counts if there are any.

    `by_hash` treats the rows as independent, for batches that will not bring their folds.
    """
    rows = data.splits["train"].sample(MAX_ROWS, in_runs=True)
    if by_hash:
        rows.pop(PLACES, None)
    if earlier is None:
        columns = np.array(select_statistics(data).candidates[:count], np.int64)
        counts = Counts(columns, np.zeros(count, np.float32), *_no_counts())
    else:
        counts = earlier.counts
    last_second = None
    if data.folds.is_timed and not by_hash:
        seconds = data.record.cut.origin + rows[PLACES].astype(np.int64)
        counts, last_second = _as_first_period(counts, int(seconds.min())), seconds.max(keepdims=True)
    return ClickStatistics(data.schema, replace(_add_rows(counts, data, rows), last_second=last_second))


def _no_counts() -> tuple[np.ndarray, np.ndarray]:
    return np.empty(0, np.int64), np.zeros((1, FOLDS, 2), np.float32)


def _as_first_period(earlier: Counts, first_second: int) -> Counts:
    """Earlier counts that reach into the time of the new rows may hold those rows' own labels, and are dropped."""
    if earlier.last_second is not None and earlier.last_second[0] >= first_second:
        return Counts(earlier.columns, earlier.count_center, *_no_counts(), earlier.fold_multipliers)
    return replace(earlier, by_fold=np.pad(earlier.by_fold.sum(1, keepdims=True), ((0, 0), (0, FOLDS - 1), (0, 0))))


def _ids_beyond_the_vocabulary(data: Data, codes: np.ndarray) -> np.ndarray:
    """Which codes are the rare id of a column whose training values all have their own.

    Only the validation rows of --refit have those. No earlier period has a count for them, so training would never read
    the one that every new id then gets.
    """
    encoder, beyond = data.encoder, np.zeros(codes.shape, bool)
    for position, name in enumerate(column_names(data.schema)):
        if not encoder.hash_size and name in encoder.vocabularies and not encoder.counts(name)[RARE_ID]:
            beyond[position] = codes[position] == RARE_ID
    return beyond


def _add_rows(old: Counts, data: Data, arrays: Arrays) -> Counts:
    """If there are too many keys, the rarest are dropped."""
    codes, folds = codes_and_folds(data, arrays, old.fold_multipliers)
    weights = arrays["weights"].astype(np.float64) if "weights" in arrays else np.ones(len(folds))
    weights /= weights.mean() or 1
    amounts = weights, weights * clicks_of(data.schema, arrays)
    uncounted = _ids_beyond_the_vocabulary(data, codes)

    def count(entries: np.ndarray, size: int) -> np.ndarray:
        columns = [np.bincount(entries * np.int64(FOLDS) + folds, amount, size * FOLDS) for amount in amounts]
        return np.stack(columns, 1, dtype=np.float32).reshape(size, FOLDS, 2)

    keys, by_fold, centers = old.keys[:0], old.by_fold[:0], []
    for number, (first, second) in enumerate(old.columns.tolist()):
        earlier, dictionary = np.flatnonzero(old.keys >> 2 * CODE_BITS == number), Dictionary()
        row_keys = (number << 2 * CODE_BITS) + (codes[first] << CODE_BITS) + codes[second]
        # The dictionary reserves the key 0, and its entry 0.
        earlier_entries, entries = (
            dictionary.add((part + 1).view(np.uint64)) for part in (old.keys[earlier], row_keys)
        )
        counted = count(entries, dictionary.size)
        counted[entries[uncounted[first] | uncounted[second]]] = 0
        counted[earlier_entries] += old.by_fold[earlier]
        if np.count_nonzero(counted[:, :, 0], axis=1).max() < 2:
            # No value spans two folds, as when the columns make up the whole row. Training would see only zeros, so
            # scoring must too.
            counted[:] = 0
        centers.append(np.log1p(counted[:, :, 0].sum(1))[entries].mean())
        keys = np.concatenate([keys, dictionary.keys[1:].view(np.int64) - 1])
        by_fold = np.concatenate([by_fold, counted[1:]])
        if len(keys) > 2 * MAX_ENTRIES or number == len(old.columns) - 1:
            kept = np.argsort(-by_fold[:, :, 0].sum(1), kind="stable")[:MAX_ENTRIES]
            keys, by_fold = keys[kept], by_fold[kept]
    all_rows = old.by_fold[-1:] + count(np.zeros(len(folds), np.int64), 1)
    count_center = old.count_center if old.count_center.any() else np.array(centers, np.float32)
    return Counts(old.columns, count_center, keys, np.concatenate([by_fold, all_rows]), old.fold_multipliers)
