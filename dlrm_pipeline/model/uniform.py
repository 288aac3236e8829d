"""Uniform random numbers that are the same on every device. torch's generators differ between CPU and GPU."""

import torch
from torch import Tensor

from dlrm_pipeline.base.hashing import hashed

# A CPU's part stays in its cache. A GPU's must be large enough to outlast the launch of its kernels.
_CPU_PART, _GPU_PART = 1 << 16, 1 << 24


def fill_uniform(tensor: Tensor, low: float, high: float, seed: str) -> None:
    """Each element of the contiguous float32 tensor gets a value that depends on its position and the seed alone."""
    values, size = tensor.view(-1), _CPU_PART if tensor.is_cpu else _GPU_PART
    for start in range(0, len(values), size):
        part = values[start : start + size]
        # One hash gives two numbers. Its low half is the less random, so the high half is mixed into it.
        keys = hashed(torch.arange(start // 2, (start + len(part) + 1) // 2, device=tensor.device), seed)
        keys ^= (keys >> 32) & 0xFFFFFFFF
        part.copy_(keys.view(torch.int32)[: len(part)]).mul_((high - low) / 2**32).add_((high + low) / 2)
