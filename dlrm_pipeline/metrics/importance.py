"""Which columns matter: how much the log loss rises when one column's values are shuffled."""

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.metrics.held_out import ScoreFunction
from dlrm_pipeline.metrics.metrics import Predictions
from dlrm_pipeline.storage.dataset import Data

_MAX_ROWS = 4096
_MAX_SCORINGS = 1 << 18


def column_importance(score: ScoreFunction, data: Data, split: str) -> dict[str, float]:
    """The rise for each column, largest first, on an even sample of the split."""
    columns = [
        (name, array, slots)
        for array, spec in data.schema.arrays.items()
        for name, slots in (spec.columns or {}).items()
    ]
    sample = data.splits[split].sample(min(_MAX_ROWS, _MAX_SCORINGS // len(columns)))
    order = np.random.default_rng(0).permutation(count_rows(sample))

    def loss(arrays: Arrays) -> float:
        return Predictions.for_rows(score(arrays), arrays).mean_loss()

    intact, rises = loss(sample), {}
    for name, array, slots in columns:
        shuffled = sample[array].copy()
        shuffled[:, slots] = sample[array][order, slots]
        rises[name] = loss(sample | {array: shuffled}) - intact
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))
