"""Scoring the validation or test rows of a dataset folder."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dlrm_pipeline.metrics.metrics import Meter, Scored
from dlrm_pipeline.storage.dataset import Data

Model = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Dense and sparse arrays to probabilities."""
SAMPLE_ROWS = 1 << 20
_BLOCK_ROWS = 1 << 16


def scored_blocks(model: Model, data: Data, split: str) -> Iterator[Scored]:
    arrays = data.arrays[split]
    for start in range(0, data.rows[split], _BLOCK_ROWS):
        block = {name: array[start : start + _BLOCK_ROWS] for name, array in arrays.items()}
        yield Scored.of(model(block["dense"], block["sparse"]), block["labels"], block.get("weights"))


def score_split(model: Model, data: Data, split: str) -> tuple[dict[str, Any], Scored]:
    """The metrics of all rows, and an even sample of the scored rows: all of them, up to a million."""
    meter, sample, stride = Meter(), [], -(-data.rows[split] // SAMPLE_ROWS)
    for scored in scored_blocks(model, data, split):
        sample.append(scored.take(np.arange(-meter.rows % stride, len(scored.labels), stride)))
        meter.add(scored)
    return meter.result(), Scored.join(sample)


def identify(data: Data, split: str) -> dict[str, Any]:
    """What tells these rows from others, whatever vocabulary they were encoded with."""
    columns = data.manifest["columns"].items()
    return {
        "split": split,
        "checksums": {f"{facts['kind']} {name}": facts["checksums"][split] for name, facts in columns},
    }
