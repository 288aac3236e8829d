"""A read-only hash table made of tensors, so that a model can look up exact values on any device and in ONNX."""

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model.constants import CODE_PRIME

_SLOTS_PER_KEY = 2


def value_codes(dense: Tensor) -> Tensor:
    """A hash below 2**28 of each value, with 0 for missing.

    ONNX cannot read a float's bits, so the whole part and the fraction are each turned into an integer.
    """
    values = dense.masked_fill(dense.isnan(), 0).clamp(-(2.0**51), 2.0**51)
    whole = values.long()
    fraction = ((values - whole) * 2.0**60).long()
    return ((whole * 1024 + fraction) % CODE_PRIME + 1).masked_fill(dense.isnan(), 0)


def id_codes(sparse: Tensor) -> Tensor:
    return sparse % CODE_PRIME


class KeyTable(nn.Module):
    """Maps each of its int64 keys to its entry, counted from 1, and any other key to 0.

    A key has one slot in each half of `slots`, by its remainders of two primes. About 1 key in 200 finds both taken,
    and is then read as absent. Earlier keys go first, so put the important ones first.
    """

    keys: Tensor
    slots: Tensor
    primes: Tensor

    def __init__(self, capacity: int) -> None:
        super().__init__()
        first = _next_prime(_SLOTS_PER_KEY * capacity + 2)
        second = _next_prime(first + 1)
        self.register_buffer("keys", torch.full((capacity + 1,), -1))
        self.register_buffer("slots", torch.zeros(first + second, dtype=torch.int32))
        self.register_buffer("primes", torch.tensor([first, second]), persistent=False)

    def fill(self, keys: np.ndarray) -> None:
        """`keys` are distinct, not negative, and at most as many as the capacity."""
        slots, waiting, start = np.zeros(len(self.slots), np.int32), np.arange(len(keys)), 0
        for prime in self.primes.tolist():
            places = start + keys[waiting] % prime
            slots[places[::-1]] = waiting[::-1] + 1  # Of several keys for one slot, the last one assigned stays.
            waiting, start = waiting[slots[places] != waiting + 1], start + prime
        self.keys[1 : len(keys) + 1] = torch.from_numpy(keys)
        self.slots.copy_(torch.from_numpy(slots))

    def forward(self, keys: Tensor) -> Tensor:
        flat = keys.flatten()
        first = self.slots.index_select(0, flat % self.primes[0])
        second = self.slots.index_select(0, flat % self.primes[1] + self.primes[0])
        entries = torch.where(self.keys.index_select(0, first) == flat, first, second)
        return (entries * (self.keys.index_select(0, entries) == flat)).long().view(keys.shape)


def _next_prime(number: int) -> int:
    while not np.all(number % np.arange(2, int(number**0.5) + 1)):
        number += 1
    return number
