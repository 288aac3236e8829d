"""The floor of a training step: its linear layers' matrix products alone, on the fastest library that is installed."""

from collections.abc import Callable

import numpy as np
import torch

Shape = tuple[int, int]
"""A layer's inputs and outputs."""
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], object]]


def _torch(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
    return lambda: torch.mm(left, right, out=out)


def _numpy(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
    arrays = left.numpy(), right.numpy(), out.numpy()
    return lambda: np.matmul(*arrays)


def _onednn(left: torch.Tensor, right: torch.Tensor, _: torch.Tensor) -> Callable[[], object]:
    """It has no way to write into a given tensor. Its operands are laid out for it beforehand."""
    left, right = left.contiguous(), right.t().contiguous()
    return lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def libraries() -> dict[str, Product]:
    found = {"torch.mm": _torch, "numpy.matmul": _numpy}
    return found | ({"oneDNN": _onednn} if hasattr(torch.ops.mkldnn, "_linear_pointwise") else {})


def floor_step(layers: list[Shape], batch_size: int, product: Product) -> Callable[[], object]:
    """Three products for each layer, except that the first needs no gradient of its input."""
    calls = []
    for number, (inputs, outputs) in enumerate(layers):
        values, weight, gradient = (
            torch.randn(batch_size, inputs),
            torch.randn(outputs, inputs),
            torch.randn(batch_size, outputs),
        )
        pairs = [(values, weight.t()), (gradient.t(), values), *([(gradient, weight)] if number else [])]
        calls += [product(left, right, left @ right) for left, right in pairs]
    return lambda: [call() is None for call in calls]
