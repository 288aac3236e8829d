"""The two ways from keys to ids: a vocabulary, or hashing."""

from collections.abc import Sequence

import numpy as np

from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.encoding.dictionary import Dictionary, find_at
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix, mix_array

_BLOCK_ROWS, _LOOKAHEAD = 512, 16


class Vocabulary:
    """`keys[i]` has the id i + 2. A 0 among them is a free id."""

    def __init__(self, keys: np.ndarray) -> None:
        self.size, self.dictionary = len(keys), Dictionary.of(keys)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        codes = self.dictionary.find(keys)
        # The dictionary gives -1 to unknown keys, 0 to the missing one, and counts the rest from 1.
        return np.abs(codes) + (codes > 0)


class Hashing:
    def __init__(self, size: int) -> None:
        self.size = np.uint64(size)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return np.where(keys == 0, MISSING_ID, mix_array(keys) % self.size + FIRST_ID).astype(np.int32)


@kernel
def _look_up(keys: np.ndarray, dictionaries: np.ndarray, hash_size: np.uint64, ids: np.ndarray) -> None:
    slots, rows = keys.shape
    for first in range(0, rows, _BLOCK_ROWS):
        for slot in range(slots):
            previous, number = np.uint64(0), MISSING_ID
            for row in range(first, min(first + _BLOCK_ROWS, rows)):
                key = keys[slot, row]
                if key == 0:
                    number = MISSING_ID
                elif key != previous and hash_size:
                    number = int(np.int64(mix(key) % hash_size)) + FIRST_ID
                elif key != previous:
                    code = find_at(dictionaries[slot], key, keys[slot, min(row + _LOOKAHEAD, rows - 1)])
                    number = RARE_ID if code < 0 else code + 1
                ids[row, slot], previous = number, key


class SlotLookups:
    """The ids of all slots in one call, which for a few rows is many times as quick as a call for each feature."""

    def __init__(self, vocabularies: Sequence[Vocabulary], hash_size: int | None) -> None:
        """Give the vocabulary of each slot, or else a hash size."""
        self._vocabularies, self._hash_size = vocabularies, np.uint64(hash_size or 0)
        self._addresses = np.array([one.dictionary.addresses for one in vocabularies], np.int64).reshape(-1, 3)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        ids = np.empty(keys.shape[::-1], np.int32)
        _look_up(np.ascontiguousarray(keys), self._addresses, self._hash_size, ids)
        return ids
