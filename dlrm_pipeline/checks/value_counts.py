"""How many rows of a request lack each feature, or have a value of it that training did not see."""

import math

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID, Schema
from dlrm_pipeline.jit.compiling import kernel


@kernel
def _count(dense: np.ndarray, sparse: np.ndarray, spans: np.ndarray, numeric: int, out: np.ndarray) -> None:
    """The first `numeric` spans are columns of `dense`, and the others of `sparse`."""
    for row in range(len(dense)):
        for feature in range(len(spans)):
            is_missing, is_unseen = True, False
            for slot in range(spans[feature, 0], spans[feature, 1]):
                if feature < numeric:
                    is_missing &= math.isnan(dense[row, slot])
                else:
                    is_missing &= sparse[row, slot] == MISSING_ID
                    is_unseen |= sparse[row, slot] == RARE_ID
            out[0, feature] += is_missing
            out[1, feature] += is_unseen


class FeatureCounter:
    def __init__(self, schema: Schema) -> None:
        numeric, categorical = (schema.arrays[name].columns for name in ("dense", "sparse"))
        self.names, self._numeric = (*numeric, *categorical), len(numeric)
        self._spans = np.array([(slots.start, slots.stop) for slots in (numeric | categorical).values()], np.int64)

    def __call__(self, arrays: Arrays) -> np.ndarray:
        """int64 [2, features]: the missing, and the unseen."""
        counts = np.zeros((2, len(self.names)), np.int64)
        _count(arrays["dense"], arrays["sparse"], self._spans, self._numeric, counts)
        return counts
