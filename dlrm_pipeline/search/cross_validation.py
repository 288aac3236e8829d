"""Cross-validation, for data whose validation rows are too few to tell recipes apart."""

from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES, unseen_as_rare

TRIAL_FOLDS = 3
# Up to so many training rows, folds are worth their cost unless the validation rows have so many of each class.
_TOO_FEW_TO_JUDGE = ((100_000, 500), (1_000_000, 10))


def needs_folds(data: Data) -> bool:
    rows, rarer = data.rows["train"], rows_of_rarer_class(data, "val")
    return any(rows <= most_rows and rarer < enough for most_rows, enough in _TOO_FEW_TO_JUDGE)


def rows_of_rarer_class(data: Data, split: str) -> int:
    """Count the rows of the first outcome's rarer class. A target tells about as much as an even label."""
    rows, clicks = data.rows[split], data.record.clicks[split]
    return rows // 2 if data.schema.outcomes[0].is_regression else min(clicks, rows - clicks)


@dataclass(frozen=True)
class Fold:
    data: Data
    """Its validation rows are the held-out training rows, then the dataset's own validation rows."""
    held_out_rows: int


def make_folds(data: Data) -> list[Fold]:
    """Each holds out a part of the training rows, in the way that the dataset holds out its validation rows."""
    train, val = (data.splits[name].sample(max(data.rows[name], 1)) for name in ("train", "val"))
    if not data.has_both_classes("val"):
        val = take_rows(val, slice(0))
    folds = []
    for is_training, is_held_out in _cuts(data, train):
        own, held_out = take_rows(train, is_training), take_rows(train, is_held_out)
        if (kept := data.options.keep_negatives) < 1:  # The model's probabilities are for all the negatives.
            weights = held_out.get("weights", np.float32(1)) * np.where(held_out["labels"], 1, 1 / kept)
            held_out["weights"] = weights.astype(np.float32)
            val.setdefault("weights", np.ones(count_rows(val), np.float32))
        judging = concatenate_rows([held_out, val])
        if PLACES in train and not data.encoder.hash_size:
            _forget_unseen_ids(data.schema, judging["sparse"], own["sparse"])
        folds.append(Fold(data.with_splits({"train": own, "val": judging}), count_rows(held_out)))
    return folds


def _cuts(data: Data, train: Arrays) -> list[tuple[np.ndarray, np.ndarray]]:
    """Masks of the rows to train on and to hold out. Independent rows are cut into consecutive parts."""
    cuts = data.folds.trial_cuts(train[PLACES], TRIAL_FOLDS) if PLACES in train else []
    if cuts := [(kept, held_out) for kept, held_out in cuts if kept.any() and held_out.any()]:
        return cuts
    rows = count_rows(train)
    parts = _by_inputs(train) if data.schema.counts_clicks else np.arange(rows) * TRIAL_FOLDS // rows
    return [(parts != number, parts == number) for number in range(TRIAL_FOLDS)]


def _forget_unseen_ids(schema: Schema, held_out: np.ndarray, training: np.ndarray) -> None:
    """The vocabulary is that of all training rows. One of the fold's own would lack the ids that come later."""
    owners = np.array(schema.slot_vocabularies)
    for slots in (owners == name for name in set(schema.slot_vocabularies)):
        held_out[:, slots] = unseen_as_rare(held_out[:, slots], training[:, slots])


def _by_inputs(rows: Arrays) -> np.ndarray:
    """Folds by a hash of the inputs, which keeps the clicked and the unclicked part of a raw row together."""
    words = np.hstack([rows["sparse"], np.nan_to_num(rows["dense"]).view(np.int32)]).astype(np.uint64)
    return mix_array(words @ mix_array(np.arange(1, words.shape[1] + 1))) % TRIAL_FOLDS


def pool(folds: list[Fold], scores: list[Scores]) -> Scores:
    """Every training row once, and each model's predictions of the validation rows at a share of their weight."""
    parts = []
    for fold, part in zip(folds, scores, strict=False):
        parts.append(Scores(part.outcomes, part.table.copy()))
        parts[-1].weights[fold.held_out_rows :] /= len(folds)
    return Scores.join(parts[0].outcomes, parts)
