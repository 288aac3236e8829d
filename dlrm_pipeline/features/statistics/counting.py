"""Counting the rows and clicks of each value and pair, and keeping the counts with a run."""

import dataclasses
from dataclasses import replace
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder, reassigned_ids
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.features.statistics.layer import (
    ClickStatistics,
    Counts,
    clicks_of,
    column_names,
    load_statistics,
    save_statistics,
)
from dlrm_pipeline.features.statistics.selection import (
    Hidden,
    candidate_count,
    codes_and_folds,
    fold_multipliers,
    select_statistics,
)
from dlrm_pipeline.model.constants import CODE_BITS, CODE_PRIME
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folder import Folder
from dlrm_pipeline.storage.folds import FOLDS, PLACES
from dlrm_pipeline.storage.run_records import REFIT_STATISTICS_FILE, RUN, STATISTICS_FILE
from dlrm_pipeline.training.feature import BatchChange, Plan, TrainingFeature

# These bound the memory. An entry takes 32 bytes in a model that scores, and 160 in one that trains.
MAX_ENTRIES = 1 << 20
MAX_ROWS = 1 << 21
# So many of a day's rows may have arrived late, and be older than the last row of the day before.
_LATE_SHARE = 0.05


class StatisticsTraining(TrainingFeature):
    """All models of a run that train on the same rows share one set of counts."""

    def __init__(self) -> None:
        self._counted: dict[Data, ClickStatistics] = {}

    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        if recipe.click_statistics > (most := candidate_count(data, recipe.hidden_columns)):
            raise PipelineError(f"--click-statistics can be at most {most} for these columns. Give a smaller number.")
        return recipe

    def shared_parts(self, plan: Plan, recipe: Recipe, data: Data, is_stored: bool) -> list[NetworkPart]:
        if data not in self._counted:
            saved = load_statistics(plan.resumed) if plan.resumed and is_stored else None
            self._counted[data] = saved or self._count(plan, recipe, data)
        return [self._counted[data]]

    def _count(self, plan: Plan, recipe: Recipe, data: Data) -> ClickStatistics:
        origin = plan.open_origin()
        if not origin or not (saved := load_statistics(origin)):
            return fit_statistics(data, recipe.click_statistics, hidden=recipe.hidden_columns)
        carried = carried_over(saved, origin.encoder, data.encoder)
        # The same rows must not be counted again.
        return fit_statistics(data, recipe.click_statistics, carried) if plan.origin_with_other_rows() else carried

    def save(self, model: Network, folder: Path, is_refit: bool) -> list[str]:
        name = REFIT_STATISTICS_FILE if is_refit else STATISTICS_FILE
        if RUN.holds(folder) and name in Folder(RUN, folder).files:
            return []
        save_statistics(model.part("statistics"), folder / name)
        return [name]

    def describe(self, model: Network, data: Data) -> list[str]:
        return [model.part("statistics").describe()]

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange | None:
        """Independent rows get no folds here: the layer takes theirs from a hash of their values."""
        if PLACES not in data.record.arrays:
            return None
        return lambda batch: batch.update(folds=data.folds.numbers(batch[PLACES]))


def fit_statistics(
    data: Data, count: int, earlier: ClickStatistics | None = None, by_hash: bool = False, hidden: Hidden = ()
) -> ClickStatistics:
    """Count an even sample of the training rows, on top of the `earlier` counts if there are any.

    `by_hash` treats the rows as independent, for batches that will not bring their folds.
    """
    rows = data.splits["train"].sample(MAX_ROWS, in_runs=True)
    if by_hash:
        rows.pop(PLACES, None)
    if earlier is None:
        columns = np.array(select_statistics(data, hidden).candidates[:count], np.int64)
        counts = Counts(columns, np.zeros(count, np.float32), *_no_counts(), fold_multipliers(data.schema, hidden))
    else:
        counts = earlier.counts
    last_second = None
    if data.folds.is_timed and not by_hash:
        seconds = data.record.cut.origin + rows[PLACES].astype(np.int64)
        counts, last_second = (
            _as_first_period(counts, int(np.quantile(seconds, _LATE_SHARE, method="lower"))),
            seconds.max(keepdims=True),
        )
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


def carried_over(statistics: ClickStatistics, earlier: Encoder, encoder: Encoder) -> ClickStatistics:
    """Added columns move the others' positions, and the counts of an id that was freed or reused are dropped."""
    counts, names = statistics.counts, column_names(earlier.schema)
    numbers, keep = counts.keys >> 2 * CODE_BITS, np.ones(len(counts.keys), bool)
    for position in range(len(earlier.schema.scalars), len(names)):
        if position in counts.columns and len(ids := reassigned_ids(encoder, earlier, names[position])):
            for side, shift in enumerate((CODE_BITS, 0)):
                entries = np.flatnonzero(counts.columns[numbers, side] == position)
                keep[entries] &= ~np.isin((counts.keys[entries] >> shift) % (1 << CODE_BITS), ids % CODE_PRIME)
    new_names = column_names(encoder.schema)
    positions = np.array([*map(new_names.index, names), len(new_names)])
    if new_names != names:
        multipliers = np.zeros(len(new_names) + 1, np.int64)
        multipliers[positions] = statistics.codes.multipliers.cpu().numpy()
        counts = dataclasses.replace(counts, fold_multipliers=multipliers)
    kept = dataclasses.replace(
        counts, columns=positions[counts.columns], keys=counts.keys[keep], by_fold=counts.by_fold[np.append(keep, True)]
    )
    return ClickStatistics(encoder.schema, kept)
