"""A dataset with its training rows in another order, or joined by the validation rows. The rows are held in memory."""

import dataclasses

import numpy as np

from dlrm_pipeline.base.arrays import concatenate_rows, count_rows, take_rows
from dlrm_pipeline.storage.cut import PLACES
from dlrm_pipeline.storage.dataset import Data


def in_time_order(data: Data) -> Data:
    train = data.splits["train"]
    ordered = data.with_splits({"train": train.take(np.argsort(train.arrays[PLACES], kind="stable"))})
    ordered.options = dataclasses.replace(data.options, randomize="none")
    return ordered


def with_validation_rows(data: Data) -> Data:
    """They are down-sampled and shuffled as the training rows were, and none is left for validation."""
    train, val = (data.splits[name].view(0, data.rows[name]) for name in ("train", "val"))
    random = np.random.default_rng(data.options.seed)
    is_kept = (val["labels"] != 0) | (random.random(count_rows(val)) < data.options.keep_negatives)
    rows = concatenate_rows([train, take_rows(val, is_kept)])
    if data.options.randomize == "total":
        rows = take_rows(rows, random.permutation(count_rows(rows)))
    return data.with_splits({"train": rows, "val": take_rows(val, slice(0))})
