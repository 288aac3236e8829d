"""Multilayer perceptrons, with faster ways to run a layer on some processors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.options.recipe import Recipe

# Below this many weights, calling oneDNN costs more than it saves.
_MIN_ONEDNN_WEIGHTS = 4096
TENSOR_CORE_MULTIPLE = 8


@cache
def prefers_onednn() -> bool:
    """Torch's float32 products use MKL, which leaves AVX-512 idle on AMD processors. oneDNN does not.

    The choice rests on the processor and not on a timing, so that a resumed run makes the same one.
    """
    with suppress(OSError), Path("/proc/cpuinfo").open() as description:
        is_amd = "AuthenticAMD" in description.read(256)
        has_kernel = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        return is_amd and has_kernel and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


def _onednn(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Its fused ReLU is left unused: that turns NaN into 0, and so would hide a run that diverges.
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(values, weight)
        return _onednn(values, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        values, weight = context.saved_tensors
        # oneDNN copies its first operand if that is transposed, so the narrower one goes first.
        narrow = gradient.shape[1] <= values.shape[1]
        weight_gradient = _onednn(gradient.t(), values.t()) if narrow else _onednn(values.t(), gradient.t()).t()
        return _onednn(gradient, weight.t()) if context.needs_input_grad[0] else None, weight_gradient, gradient.sum(0)


def _aligned(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Tensor cores need aligned rows, so both get columns of zeros. A kernel may have given `values` its own."""
    extra, is_padded = -weight.shape[1] % TENSOR_CORE_MULTIPLE, values.shape[-1] > weight.shape[1]
    if not extra or (values.is_cpu and not is_padded):
        return values, weight
    return values if is_padded else nn.functional.pad(values, (0, extra)), nn.functional.pad(weight, (0, extra))


def _fast_linear(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    is_large = weight.numel() >= _MIN_ONEDNN_WEIGHTS
    if values.is_cpu and is_large and prefers_onednn() and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(values, weight, bias)
    return nn.functional.linear(values, weight, bias)


class HasFastPath(nn.Module):
    """A module with a faster way to compute the same values. `Network.use_fast_paths` sets `fast`."""

    fast = False


class MLP(HasFastPath):
    linear_relu: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """In training, a layer and its ReLU as one function of values, weight and bias. A GPU's kernels set it."""

    def __init__(self, widths: Sequence[int], relu_last: bool = False, recipe: Recipe | None = None) -> None:
        """With a `recipe`, each layer that has a ReLU gets its batch norm before that and its dropout after."""
        super().__init__()
        self.layers: Sequence[nn.Linear] = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))  # type: ignore[assignment]
        self.relu_last, self.dropout = relu_last, recipe.dropout if recipe else 0.0
        hidden = widths[1:] if relu_last else widths[1:-1]
        self.norms = nn.ModuleList(map(nn.BatchNorm1d, hidden if recipe and recipe.batch_norm else ()))

    def initialize_as_reference(self) -> None:
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=(2 / (layer.in_features + layer.out_features)) ** 0.5)
            nn.init.normal_(layer.bias, std=layer.out_features**-0.5)

    @property
    def can_fuse_relu(self) -> bool:
        return not self.norms and (self.relu_last or len(self.layers) > 1)

    def forward(self, values: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            if number == len(self.layers) - 1 and not self.relu_last:
                return self._linear(layer, values)
            if self.linear_relu and self.training:
                values = self.linear_relu(*_aligned(values, layer.weight), layer.bias)
            else:
                values = self._linear(layer, values)
                values = (self.norms[number](values) if self.norms else values).relu_()
            values = nn.functional.dropout(values, self.dropout, self.training) if self.dropout else values
        return values

    def _linear(self, layer: nn.Linear, values: Tensor) -> Tensor:
        return _fast_linear(*_aligned(values, layer.weight), layer.bias) if self.fast else layer(values)
