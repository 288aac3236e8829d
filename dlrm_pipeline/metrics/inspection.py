"""What the report learns from the inputs of the held-out rows. It uses the scores that the run already has."""

from dataclasses import dataclass, field

import numpy as np

from dlrm_pipeline.metrics.importance import Importance
from dlrm_pipeline.metrics.outcomes import Task
from dlrm_pipeline.metrics.results import Results
from dlrm_pipeline.metrics.segments import WorstSegments, worst_segments
from dlrm_pipeline.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import scores_stride
from dlrm_pipeline.storage.stored_split import row_bytes

_MAX_ROWS, _MAX_BYTES = 50_000, 32 << 20
_MIN_VALUES = 50


@dataclass(frozen=True)
class Inspection:
    rows: int = 0
    segments: dict[Task, WorstSegments] = field(default_factory=dict)
    unseen: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each column of categories, the share of its values that have no id, and what training led to expect."""


def inspect_held_out(data: Data, results: Results, importance: Importance) -> Inspection:
    if not results.split:
        return Inspection()
    most, scores = min(_MAX_ROWS, _MAX_BYTES // row_bytes(data.schema)), results.scores
    chosen = np.sort(np.random.default_rng(0).permutation(scores.rows)[:most])
    rows = data.splits[results.split].take(chosen * scores_stride(data.rows[results.split]))
    ranked, expected = list(next(iter(importance.values()), {})), data.encoder.record.unseen_shares
    # A new hour or weekday is no surprise.
    categories = {column.name for column in data.schema.inputs} & expected.keys()
    ids = {one.name: rows["sparse"][:, one.slots] for one in data.schema.features if one.name in categories}
    unseen = {
        name: (float(np.count_nonzero(values == RARE_ID) / filled), expected[name])
        for name, values in ids.items()
        if (filled := np.count_nonzero(values != MISSING_ID)) >= _MIN_VALUES
    }
    return Inspection(len(chosen), worst_segments(data.encoder, rows, scores.take(chosen), ranked), unseen)
