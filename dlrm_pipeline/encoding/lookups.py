"""The two ways from keys to ids: a vocabulary, or hashing."""

import numpy as np

from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID


class Vocabulary:
    """`keys[i]` has the id i + 2. A 0 among them is a free id."""

    def __init__(self, keys: np.ndarray) -> None:
        self.size, self._dictionary = len(keys), Dictionary.of(keys)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        codes = self._dictionary.find(keys)
        # The dictionary gives -1 to unknown keys, 0 to the missing one, and counts the rest from 1.
        return np.abs(codes) + (codes > 0)


class Hashing:
    def __init__(self, size: int) -> None:
        self.size = np.uint64(size)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return np.where(keys == 0, MISSING_ID, mix_array(keys) % self.size + FIRST_ID).astype(np.int32)
