"""From keys to ids: a compiled dictionary of 64-bit keys, the vocabulary that is built on it, and hashing."""

from collections.abc import Sequence

import numpy as np

from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import address_of, mix, mix_array, pointer_to, prefetch

_LOOKAHEAD = 16
# The slots of fewer keys than this stay in the cache, and prefetching them only costs time.
_CACHED_KEYS = 1 << 15


@inline
def _hash_slot(key: np.uint64, shift: np.uint64) -> np.uint64:
    return (key ^ (key >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15) >> shift


@inline
def _probe(slots: np.ndarray, keys: np.ndarray, shift: np.uint64, key: np.uint64) -> np.uint64:
    """The slot that holds the key's code, or else the free one where it belongs."""
    slot = _hash_slot(key, shift)
    while slots[slot] >= 0 and keys[np.uint32(slots[slot])] != key:
        slot = (slot + np.uint64(1)) & (~np.uint64(0) >> shift)
    return slot


@kernel
def _add(
    slots: np.ndarray, keys: np.ndarray, shift: np.uint64, size: int, queries: np.ndarray, codes: np.ndarray
) -> int:
    for index in range(len(queries)):
        if size > _CACHED_KEYS:
            prefetch(slots, np.int64(_hash_slot(queries[min(index + _LOOKAHEAD, len(queries) - 1)], shift)))
        slot = _probe(slots, keys, shift, queries[index])
        code = slots[slot]
        if code < 0:
            code = slots[slot] = size
            keys[size] = queries[index]
            size += 1
        codes[index] = code
    return size


@kernel
def _find(slots: np.ndarray, keys: np.ndarray, shift: np.uint64, queries: np.ndarray, codes: np.ndarray) -> None:
    for index in range(len(queries)):
        prefetch(slots, np.int64(_hash_slot(queries[min(index + _LOOKAHEAD, len(queries) - 1)], shift)))
        codes[index] = slots[_probe(slots, keys, shift, queries[index])]


@inline
def find_at(addresses: np.ndarray, key: np.uint64, upcoming: np.uint64) -> int:
    """As `find`, for one key, given `Dictionary.addresses`. The slot of an upcoming key is fetched meanwhile."""
    slots, keys = pointer_to(addresses[0], np.int32), pointer_to(addresses[1], np.uint64)
    shift = np.uint64(addresses[2])
    prefetch(slots, np.int64(_hash_slot(upcoming, shift)))
    return int(slots[_probe(slots, keys, shift, key)])


@kernel
def _index(slots: np.ndarray, keys: np.ndarray, shift: np.uint64, size: int) -> None:
    for code in range(size):
        prefetch(slots, np.int64(_hash_slot(keys[min(code + _LOOKAHEAD, size - 1)], shift)))
        if keys[code] or not code:
            slots[_probe(slots, keys, shift, keys[code])] = code


class Dictionary:
    """Open addressing over a dense array of keys: at most 10 bytes of key and 16 of slots for each.

    Code 0 always belongs to key 0, the missing value.
    """

    def __init__(self) -> None:
        self.size = 1
        self._keys = np.zeros(1, np.uint64)
        self._slots = np.empty(0, np.int32)
        self._reserve(0)

    @classmethod
    def of(cls, keys: np.ndarray) -> "Dictionary":
        """`keys[i]` gets the code i + 1. They are distinct, except that a 0 leaves its code unused."""
        dictionary = cls()
        dictionary._keys, dictionary.size = np.concatenate([dictionary.keys, keys]), 1 + len(keys)
        dictionary._reserve(0)
        return dictionary

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self.size].copy()

    @property
    def addresses(self) -> tuple[int, ...]:
        """For `find_at`. They hold until a key is added."""
        return address_of(self._slots), address_of(self._keys), int(self._shift)

    def keys_of(self, codes: np.ndarray) -> np.ndarray:
        return self._keys[codes]

    def add(self, queries: np.ndarray, codes: np.ndarray | None = None) -> np.ndarray:
        """The code of each query. New keys get the next codes."""
        codes = np.empty(len(queries), np.int32) if codes is None else codes
        self._reserve(len(queries))
        self.size = _add(self._slots, self._keys, self._shift, self.size, queries, codes)
        return codes

    def find(self, queries: np.ndarray) -> np.ndarray:
        """The code of each query, or -1."""
        codes = np.empty(len(queries), np.int32)
        _find(self._slots, self._keys, self._shift, queries, codes)
        return codes

    def clear(self) -> None:
        self.size = 1
        self._slots.view(np.int8).fill(-1)  # Bytes are filled several times as fast.
        self._slots[0] = 0

    def _reserve(self, more: int) -> None:
        needed = self.size + more
        if needed > len(self._keys):
            self._keys.resize(needed + needed // 4, refcheck=False)  # In place: no second copy is held.
        if 2 * needed > len(self._slots):
            bits = (2 * needed - 1).bit_length()
            del self._slots
            self._slots, self._shift = np.full(1 << bits, -1, np.int32), np.uint64(64 - bits)
            _index(self._slots, self._keys, self._shift, self.size)


_BLOCK_ROWS = 512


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
