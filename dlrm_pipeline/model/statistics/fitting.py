"""Counting the rows and clicks of each value and pair on the training rows."""

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model.key_table import CODE_BITS
from dlrm_pipeline.model.statistics.selection import select_statistics
from dlrm_pipeline.model.statistics.tables import FOLDS, ClickStatistics, Counts, RowCodes, clicks_of
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.storage.dataset import Data

# These bound the memory. An entry takes 32 bytes in a model that scores, and 160 in one that trains.
MAX_ENTRIES = 1 << 20
MAX_ROWS = 1 << 21


def fit_statistics(data: Data, count: int, earlier: ClickStatistics | None = None) -> ClickStatistics:
    """Count an even sample of the training rows, on top of the `earlier` counts if there are any."""
    if earlier is None:
        columns = np.array(select_statistics(data).candidates[:count], np.int64)
        empty = np.zeros((1, FOLDS, 2), np.float32)
        counts = Counts(columns, np.zeros(count, np.float32), np.empty(0, np.int64), empty)
    else:
        counts = earlier.counts
    return ClickStatistics(
        data.schema, _add_rows(counts, data.schema, data.splits["train"].sample(MAX_ROWS, in_runs=True))
    )


def _add_rows(old: Counts, schema: Schema, arrays: Arrays) -> Counts:
    """If there are too many keys, the rarest are dropped."""
    row_codes = RowCodes(schema, old.fold_multipliers)
    codes = row_codes(to_tensors(arrays))
    folds, codes = row_codes.folds(codes).numpy(), torch.t(codes).contiguous().numpy()
    weights = arrays["weights"].astype(np.float64) if "weights" in arrays else np.ones(len(folds))
    weights /= weights.mean() or 1
    amounts = weights, weights * clicks_of(schema, arrays)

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
    count_center = old.count_center if len(old.keys) else np.array(centers, np.float32)
    return Counts(old.columns, count_center, keys, np.concatenate([by_fold, all_rows]), old.fold_multipliers)
