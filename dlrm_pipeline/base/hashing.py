"""Random bits as a function of a position, the same in NumPy and in torch on any device."""

import hashlib
from typing import Any

_MULTIPLIERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def hashed(numbers: Any, seed: str) -> Any:
    """A new int64 array or tensor, with a hash of each of the int64 `numbers`."""
    keys = numbers ^ int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little", signed=True)
    for multiplier in _MULTIPLIERS[:-1]:
        keys *= multiplier
        keys ^= (keys >> 32) & 0xFFFFFFFF
    keys *= _MULTIPLIERS[-1]
    return keys
