"""Cross-validation, for data whose validation rows are too few to tell recipes apart."""

from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.metrics.outcomes import Scores
from dlrm_pipeline.storage.dataset import Data

FOLDS = 3
_MAX_ROWS, _ENOUGH_OF_EACH_CLASS = 100_000, 500


def needs_folds(data: Data) -> bool:
    return data.rows["train"] <= _MAX_ROWS and rows_of_rarer_class(data, "val") < _ENOUGH_OF_EACH_CLASS


def rows_of_rarer_class(data: Data, split: str) -> int:
    """Of the first outcome. An amount tells about as much as an even label."""
    rows, clicks = data.rows[split], data.record.clicks[split]
    return rows // 2 if data.schema.outcomes[0].is_amount else min(clicks, rows - clicks)


@dataclass(frozen=True)
class Fold:
    data: Data
    """Its validation rows are the held-out training rows, then the dataset's own validation rows."""
    held_out_rows: int


def make_folds(data: Data) -> list[Fold]:
    """Each fold holds out a consecutive part of the training rows, which keeps rows in time order apart."""
    train, val = (data.splits[name].sample(max(data.rows[name], 1)) for name in ("train", "val"))
    if not data.has_both_classes("val"):
        val = take_rows(val, slice(0))
    parts = (
        _by_inputs(train) if data.schema.counts_clicks else np.arange(count_rows(train)) * FOLDS // count_rows(train)
    )
    folds = []
    for number in range(FOLDS):
        held_out = take_rows(train, parts == number)
        if (kept := data.options.keep_negatives) < 1:  # The model's probabilities are for all the negatives.
            weights = held_out.get("weights", np.float32(1)) * np.where(held_out["labels"], 1, 1 / kept)
            held_out["weights"] = weights.astype(np.float32)
            val.setdefault("weights", np.ones(count_rows(val), np.float32))
        splits = {"train": take_rows(train, parts != number), "val": concatenate_rows([held_out, val])}
        folds.append(Fold(data.with_splits(splits), count_rows(held_out)))
    return folds


def _by_inputs(rows: Arrays) -> np.ndarray:
    """Folds by a hash of the inputs, which keeps the clicked and the unclicked part of a raw row together."""
    words = np.hstack([rows["sparse"], np.nan_to_num(rows["dense"]).view(np.int32)]).astype(np.uint64)
    return mix_array(words @ mix_array(np.arange(1, words.shape[1] + 1))) % FOLDS


def pool(folds: list[Fold], scores: list[Scores]) -> Scores:
    """Every training row once, and each model's predictions of the validation rows at a share of their weight."""
    parts = []
    for fold, part in zip(folds, scores, strict=False):
        parts.append(Scores(part.outcomes, part.table.copy()))
        parts[-1].weights[fold.held_out_rows :] /= len(folds)
    return Scores.join(parts[0].outcomes, parts)
