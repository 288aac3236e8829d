"""Triton's launches, which go to its interpreter."""

import os
from functools import partialmethod

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpu.pretend_cuda.device import device
from tests.gpu.pretend_cuda.tensors import map_tensors


def install():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined, its own among them.
    from triton.runtime import driver
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    driver.set_active(object())  # The interpreter uses no driver, and the real one cannot start.
    InterpretedFunction.run = partialmethod(_launch, InterpretedFunction.run)
    InterpreterBuilder.create_dot = partialmethod(_dot, InterpreterBuilder.create_dot)


def _launch(kernel, interpret, *arguments, **keywords):
    arguments, keywords = map_tensors(_as_pointer, (arguments, keywords))

    def launch():
        device.counts[kernel.fn.__name__] += 1
        with _disable_current_modes(), torch.no_grad():
            interpret(kernel, *arguments, **keywords)

    if device.capturing is None:
        launch()
    else:
        device.capturing.record(launch)


def _as_pointer(tensor):
    if not tensor.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return tensor.backing


def _dot(builder, multiply, left, right, total, *settings):
    """The interpreter holds bf16 as its bits, and would multiply those as integers. They are half of a float32's."""
    left, right = (
        type(side)((side.data.astype(np.uint32) << 16).view(np.float32), total.dtype) if side.dtype.is_bf16() else side
        for side in (left, right)
    )
    return multiply(builder, left, right, total, *settings)
