"""How an encoder relates to an earlier one that it extends, on the day before or many days before."""

import numpy as np

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.schema import FIRST_ID


def added_inputs(encoder: Encoder, earlier: Encoder) -> list[str]:
    known = {column.name for column in earlier.schema.inputs}
    return [column.name for column in encoder.schema.inputs if column.name not in known]


def reassigned_ids(encoder: Encoder, earlier: Encoder, name: str) -> np.ndarray:
    """The ids of `earlier` that have since been freed, or given to another value. They ascend."""
    if not encoder.record.ancestors or encoder.hash_size:
        return np.empty(0, np.int64)
    old, new = earlier.keys(name), encoder.keys(name)
    shared = min(len(old), len(new))
    return FIRST_ID + np.concatenate([np.flatnonzero(old[:shared] != new[:shared]), np.arange(shared, len(old))])
