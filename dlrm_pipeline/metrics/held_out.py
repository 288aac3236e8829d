"""Scoring the validation or test rows of a dataset folder."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import scores_stride
from dlrm_pipeline.storage.run_records import HeldOut, Validation

ScoreFunction = Callable[[Arrays], np.ndarray]
"""Stored arrays to predictions [rows, K], or [rows] for one outcome."""
_BLOCK_ROWS = 1 << 16


def score_outcomes(score: ScoreFunction, data: Data, split: str) -> tuple[dict[str, Any], Scores]:
    """The metrics of all rows, and an even sample of the scores: all of them, up to a million."""
    outcomes = data.schema.outcomes
    accumulator, sample, stride, done = OutcomeAccumulator(outcomes), [], scores_stride(data.rows[split]), 0
    for block in data.splits[split].blocks(_BLOCK_ROWS):
        scores = Scores.of(outcomes, score(block), block)
        accumulator.add(scores)
        sample.append(scores.take(np.arange(-done % stride, scores.rows, stride)))
        done += scores.rows
    return accumulator.result(), Scores.join(outcomes, sample)


def validation_loss(entry: Validation) -> float | None:
    """Runs of the first release have only the log loss, which is the same for their one label."""
    return entry.val_logloss if entry.val_loss is None else entry.val_loss


def describe_held_out(data: Data, split: str) -> HeldOut:
    columns = data.record.columns.items()
    return HeldOut(split, {f"{column.kind} {name}": column.checksums[split] for name, column in columns})
