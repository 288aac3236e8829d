"""Seeded randomness that any task can compute for any row, with no array of one entry per row."""

import hashlib

import numpy as np

from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix, mix_array

_ROUNDS = 6
# A Feistel network on a few bits is far from uniform, so short ranges walk within a wider one.
_MIN_BITS = 12
_LANES = 256


def stream_key(seed: int, purpose: str) -> np.uint64:
    """Each use of a seed gets a stream of its own."""
    return np.uint64(int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little"))


@kernel
def _feistel(values: np.ndarray, bits: int, key: np.uint64) -> None:
    """A Feistel network over `bits` bits, in place. Rounds are the outer loop so that the inner one vectorizes."""
    for start in range(0, len(values), _LANES):
        lanes = values[start : start + _LANES]
        low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        for turn in range(_ROUNDS):
            round_key = mix(key + np.uint64(turn))
            low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
            high_mask = (np.uint64(1) << high_bits) - np.uint64(1)
            for index in range(len(lanes)):
                low, high = lanes[index] & low_mask, lanes[index] >> low_bits
                lanes[index] = (low << high_bits) | ((high + mix(low ^ round_key)) & high_mask)
            low_bits, high_bits = high_bits, low_bits


def permute(positions: np.ndarray, size: int, key: np.uint64) -> np.ndarray:
    """Where a pseudorandom permutation of `range(size)` sends each position."""
    bits = max((size - 1).bit_length(), _MIN_BITS)
    values = positions.astype(np.uint64)
    _feistel(values, bits, key)
    outside = np.flatnonzero(values >= size)
    while len(outside):  # Following a cycle until it re-enters the range keeps the map one to one.
        again = values[outside]
        _feistel(again, bits, key)
        values[outside] = again
        outside = outside[again >= size]
    return values.view(np.int64)


def uniform(positions: np.ndarray, key: np.uint64) -> np.ndarray:
    """A number in [0, 1) for each position."""
    return (mix_array(mix_array(positions) ^ key) >> np.uint64(11)) / 2.0**53
