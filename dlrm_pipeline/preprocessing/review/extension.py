"""With --extend: training rows that are grossly unlike those of the earlier dataset."""

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.storage.dataset import Finding
from dlrm_pipeline.storage.stored_split import Split

_SAMPLE_ROWS = 2_000


def find_changes(train: Split, encoder: Encoder, earlier: Encoder, source: str) -> list[Finding]:
    counts = ValueCounts(earlier)
    counts.add(_as_earlier(train.sample(_SAMPLE_ROWS, in_runs=True), encoder, earlier))
    return [Finding("drift", one.columns, f"Compared with {source}: {one.message}") for one in counts.drifts()]


def _as_earlier(rows: Arrays, encoder: Encoder, earlier: Encoder) -> Arrays:
    """The rows without any column that was added, and with the ids that were added as rare."""
    places = {name: place for place, name in enumerate(encoder.schema.dense)}
    features = {feature.name: feature for feature in encoder.schema.features}
    sparse = np.empty((count_rows(rows), earlier.schema.slot_count), np.int32)
    for feature in earlier.schema.features:
        ids = rows["sparse"][:, features[feature.name].slots].copy()
        if not encoder.hash_size:
            ids[_is_new(ids, encoder.keys(feature.name), earlier.keys(feature.name))] = RARE_ID
        sparse[:, feature.slots] = ids
    return {"dense": rows["dense"][:, [places[name] for name in earlier.schema.dense]], "sparse": sparse}


def _is_new(ids: np.ndarray, keys: np.ndarray, earlier_keys: np.ndarray) -> np.ndarray:
    """A value keeps its id. A new value has an id past the earlier ones, or that of a forgotten value."""
    is_new = ids >= FIRST_ID + len(earlier_keys)
    had_id = (ids >= FIRST_ID) & ~is_new
    is_new[had_id] = keys[ids[had_id] - FIRST_ID] != earlier_keys[ids[had_id] - FIRST_ID]
    return is_new
