"""Choosing a device, and torch's process-wide settings."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from dlrm_pipeline.base.process import cpu_quota
from dlrm_pipeline.errors import PipelineError, warn

CPU = torch.device("cpu")


def choose_device(gpu: bool, index: int | None = None) -> torch.device:
    """`index` is the local rank under torchrun."""
    if not gpu:
        return CPU
    if index is None and not torch.cuda.is_available() and torch.backends.mps.is_available():
        return torch.device("mps")
    if not torch.backends.cuda.is_built():
        reason = f"this torch ({torch.__version__}) is built without CUDA"
    elif not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        reason = "torch finds no CUDA device or driver"
        reason += "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"
    elif (index or 0) >= torch.cuda.device_count():
        reason = f"this machine has {torch.cuda.device_count()}, fewer than --nproc-per-node"
    else:
        try:
            device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
            torch.cuda.set_device(device)
            torch.ones(1, device=device).add_(1).item()
        except RuntimeError as error:
            reason = f"CUDA fails here: {str(error).splitlines()[0]}"
        else:
            return device
    raise PipelineError(f"--gpu needs a usable GPU, and {reason}. Leave out --gpu to use the CPU.")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU (MPS)" if device.type == "mps" else f"CPU, threads: {torch.get_num_threads()}"


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error means that memory ran out. On a CPU, torch raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def supports_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16 arithmetic. Emulating it would be slower than float32."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if platform.machine().lower() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@contextmanager
def tensor_float(allowed: bool) -> Iterator[None]:
    """Turn TF32 on or off. It speeds up training on a GPU, and is too coarse for scores that must match a CPU's.

    torch has an old and a new interface to this setting, and reading the old one raises when they disagree. Setting
    the old one overwrites the new, so it comes first.
    """
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    new, old_matmul, old_cudnn = [operation.fp32_precision for operation in operations], "highest", True
    with suppress(RuntimeError):
        old_matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        old_cudnn = backends.cudnn.allow_tf32

    def apply(matmul: str, cudnn: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = "none"  # It then follows torch.backends.fp32_precision, as it may have before.
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision

    apply("high" if allowed else "highest", allowed, ["tf32" if allowed else "ieee"] * len(operations))
    try:
        yield
    finally:
        apply(old_matmul, old_cudnn, new)


_threads_in_use = _forked_from_threads = False


def note_threads_in_use() -> None:
    """OpenMP's threads do not survive a fork, and a child that waits for them hangs. Such a child gets one thread."""
    global _threads_in_use
    _threads_in_use = True


def _after_fork() -> None:
    global _forked_from_threads
    if _threads_in_use:
        _forked_from_threads = True
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """With no count, torch keeps its own, unless that is more than a container's quota."""
    if count and count > 1 and _forked_from_threads:
        warn("This process was forked after torch was used, so it trains on one thread. Start it with spawn for more.")
        count = None
    before = torch.get_num_threads()
    count = count or min(before, cpu_quota() or before)
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
