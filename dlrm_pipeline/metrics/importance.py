"""Which columns matter: how much the log loss rises when one column's values are shuffled."""

import numpy as np

from dlrm_pipeline.metrics.held_out import Model
from dlrm_pipeline.metrics.metrics import Scored
from dlrm_pipeline.storage.dataset import Data

_MOST_ROWS = 4096
_MOST_SCORINGS = 1 << 18


def column_importance(model: Model, data: Data, split: str) -> dict[str, float]:
    """The rise for each column, largest first, on an even sample of the split."""
    schema = data.schema
    columns = [(name, 0, slice(index, index + 1)) for index, name in enumerate(schema.dense)]
    columns += [(feature.name, 1, feature.slots) for feature in schema.features]
    stride = -(-data.rows[split] // min(_MOST_ROWS, _MOST_SCORINGS // len(columns)))
    sample = {name: np.array(array[::stride]) for name, array in data.arrays[split].items()}
    inputs, order = ([sample["dense"], sample["sparse"]], np.random.default_rng(0).permutation(len(sample["labels"])))

    def loss(dense: np.ndarray, sparse: np.ndarray) -> float:
        scored = Scored.of(model(dense, sparse), sample["labels"], sample.get("weights"))
        return float((scored.losses() * scored.weights).sum() / (scored.weights.sum() or 1))

    intact, rises = loss(*inputs), {}
    for name, array, slots in columns:
        shuffled = [part.copy() for part in inputs]
        shuffled[array][:, slots] = inputs[array][order, slots]
        rises[name] = loss(*shuffled) - intact
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))
