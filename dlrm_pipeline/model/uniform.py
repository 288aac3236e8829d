"""Uniform random numbers that are the same on every device. torch's generators differ between CPU and GPU."""

import torch
from torch import Tensor

from dlrm_pipeline.base.hashing import hashed

# A CPU's part stays in its cache. A GPU's must be large enough to outlast the launch of its kernels.
_CPU_PART, _GPU_PART = 1 << 16, 1 << 24


def fill_uniform(tensor: Tensor, low: float, high: float, seed: str, first: int = 0, step: int = 1) -> None:
    """Each element of the contiguous float32 tensor gets a value that depends on its position and the seed alone.

    With a `step`, the tensor stands for the rows `first::step` of a larger one, and gets their values.
    """
    values, size, width = tensor.view(-1), _CPU_PART if tensor.is_cpu else _GPU_PART, tensor.shape[-1]
    for start in range(0, len(values), size):
        part = values[start : start + size]
        if step == 1:
            pairs = torch.arange(start // 2, (start + len(part) + 1) // 2, device=tensor.device)
            bits = _random_pairs(pairs, seed).flatten()[: len(part)]
        else:
            own = torch.arange(start, start + len(part), device=tensor.device)
            positions = (own // width * step + first) * width + own % width
            bits = _random_pairs(positions // 2, seed).gather(1, positions.unsqueeze(1) % 2).squeeze(1)
        part.copy_(bits).mul_((high - low) / 2**32).add_((high + low) / 2)


def _random_pairs(numbers: Tensor, seed: str) -> Tensor:
    """int32 [numbers, 2], from one hash of each. Its low half is the less random, so the high half is mixed into it."""
    keys = hashed(numbers, seed)
    keys ^= (keys >> 32) & 0xFFFFFFFF
    return keys.view(torch.int32).view(-1, 2)
