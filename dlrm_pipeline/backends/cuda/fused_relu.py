"""A linear layer and its ReLU, with one pass over the activations where plain torch makes three.

Forward, cuBLAS applies the ReLU as it writes the product. Backward, one Triton kernel masks the gradient and adds it
up for the bias.
"""

# Triton reads annotations itself, and has none for pointers.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ROWS, _LANES = 64, 64


@triton.jit(do_not_specialize=["count"])
def relu_backward(masked, sums, gradient, output, count, width, BLOCK_ROWS: tl.constexpr, LANES: tl.constexpr):
    """`masked` [count, width] is `gradient` where `output` is positive. `sums` has its sum over each block of rows."""
    block = tl.program_id(0).to(tl.int64)
    row = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    places, live = row * width + column[None, :], (row < count) & (column[None, :] < width)
    is_off = tl.load(output + places, mask=live, other=0.0).to(tl.float32) <= 0
    values = tl.where(is_off, 0.0, tl.load(gradient + places, mask=live, other=0.0).to(tl.float32))
    tl.store(masked + places, values.to(masked.dtype.element_ty), mask=live)
    tl.store(sums + block * width + column, tl.sum(values, axis=0), mask=column < width)


class _LinearReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output = torch._addmm_activation(bias.to(values.dtype), values, weight.t()).contiguous()
        context.save_for_backward(values, weight, output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        values, weight, output = context.saved_tensors
        count, width = output.shape
        grid = triton.cdiv(count, _BLOCK_ROWS), triton.cdiv(width, _LANES)
        masked, sums = torch.empty_like(output), output.new_empty((grid[0], width), dtype=torch.float32)
        arguments = masked, sums, gradient.contiguous(), output, count, width
        relu_backward[grid](*arguments, BLOCK_ROWS=_BLOCK_ROWS, LANES=_LANES, num_warps=4)
        return masked @ weight if context.needs_input_grad[0] else None, masked.t() @ values, sums.sum(0)


def linear_relu(dtype: torch.dtype, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For training only: cuBLAS may turn NaN into 0 here, and validation must still find a model that has diverged."""
    return _LinearReLU.apply(values.to(dtype), weight.to(dtype), bias)
