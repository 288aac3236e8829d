"""The bytes that one `mlperf` step moves on a GPU, by a trace on torch's meta device. It needs Triton and no GPU.

Each operation counts as reading its inputs once and writing its outputs once, with no help from any cache. A gather
reads a row each time that it is used. The Triton kernels are counted whole, although the fused dot holds two matrix
products of the plain step, and reads the rows again in its backward pass.

An atomic add is a read and a write. The row update makes one for each distinct row and one for each block of 16 uses,
and a batch is taken to have as many distinct rows as its tables allow. A sort reads and writes its keys and their
positions once for each byte of a key. A ReLU that cuBLAS applies is part of its product.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dlrm_pipeline as dp
from benchmarks.gpu import NVIDIA_TABLE_SIZES, mlperf_step
from dlrm_pipeline.backends.cuda.kernel_choice import candidates, use_kernels, with_kernel
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.loading.collate import Tensors, to_tensors
from dlrm_pipeline.loading.feed import FEED_IDS
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.step import Step

META, PRODUCTS = torch.device("meta"), "matrix products"
_PRODUCT_OPERATIONS = {"mm", "bmm", "addmm", "_addmm_activation"}
_MOVE_NOTHING = {"empty", "empty_like", "new_empty", "_unsafe_view"}
_ONLY_WRITE = {"zeros_like", "ones_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}


class Launch(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]
    warps: int


@contextmanager
def recording_launches() -> Iterator[list[Launch]]:
    """Within the block, Triton kernels are noted and not run."""
    launches: list[Launch] = []

    def note(kernel: Any, *arguments: Any, grid: Any, warmup: bool, num_warps: int = 4, **constants: Any) -> None:
        launches.append(Launch(kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | constants, num_warps))

    with mock.patch.object(triton.JITFunction, "run", note):
        yield launches


class _Autocast(TorchFunctionMode):
    """The meta device has no autocast. This casts the operands of products, as that of CUDA does."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.nn.functional.linear, torch.bmm):
            arguments = [None if tensor is None else tensor.to(self.dtype) for tensor in arguments]
        return function(*arguments, **keywords or {})


class _CountBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result, name = operation(*arguments, **keywords or {}), operation.overloadpacket.__name__
        if not operation.is_view and name not in _MOVE_NOTHING:
            self.moved[PRODUCTS if name in _PRODUCT_OPERATIONS else name] += _operation_bytes(name, arguments, result)
        return result


def _size(values: Any) -> int:
    """The bytes of all tensors among the values. An expanded tensor counts with the elements that it holds."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _operation_bytes(name: str, arguments: Sequence[Any], result: Any) -> int:
    if name in _ONLY_WRITE:
        return _size(result)
    if name == "copy_":
        return _size(arguments)
    if name in ("index_select", "index", "gather"):
        return _size(arguments[1:]) + 2 * _size(result)
    if name == "index_add_":
        return _size(arguments[2]) + 3 * _size(arguments[3])
    if name == "sort":  # A radix sort reads and writes the keys and their positions once for each byte of a key.
        return _size(result) * (1 + 2 * arguments[0].element_size())
    return _size(arguments) + _size(result)


def launch_bytes(launch: Launch, distinct_rows: int) -> int:
    """A kernel reads or writes each tensor once, but for the cases below."""
    given, name, more = dict(launch.arguments), launch.kernel.__name__, 0
    if "table" in given:  # Only the rows used are read.
        more += given["rows"].numel() * given.pop("table")[0].nbytes
    if name == "dot_backward":  # Each pair's gradient is read twice.
        more += _size(given["feature_gradient"][:, given["PASSED"] * given["WIDTH"] :])
    if name == "add_segments":
        # Each target is read twice. An atomic add reads and writes a row: one for each distinct row, and one more
        # where a block ends.
        adds = min(given["count"], distinct_rows + triton.cdiv(given["count"], given["BLOCK_SIZE"]))
        more += _size(given["targets"]) + 2 * adds * given.pop("out")[0].nbytes
    return _size(given) + more


def meta_batch(data: Data, rows: int) -> Tensors:
    first = to_tensors(data.train[:1].arrays, FEED_IDS)
    return {name: tensor.new_empty((rows, *tensor.shape[1:]), device=META) for name, tensor in first.items()}


def trace(step: Step, batch: Tensors) -> tuple[Counter[str], list[Launch]]:
    """The bytes that each kind of torch operation moves in one step, and the step's Triton launches."""
    autocast = mock.patch.object(step, "_autocast", lambda: _Autocast(step.dtype))
    with autocast, recording_launches() as launches, _CountBytes() as count:
        step(batch)
    return count.moved, launches


def bytes_moved(step: Step, batch: Tensors) -> Counter[str]:
    """A batch is taken to use as many distinct rows as its tables allow."""
    distinct_rows = sum(min(table.rows, len(batch["labels"])) for table in step.model.architecture.tables)
    moved, launches = trace(step, batch)
    for launch in launches:
        moved[f"{launch.kernel.__name__} (Triton)"] += launch_bytes(launch, distinct_rows)
    return moved


def outside_products(moved: Counter[str]) -> int:
    return moved.total() - moved[PRODUCTS]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    arguments.add_argument("--batch-size", type=int, default=65_536)
    size = arguments.parse_args().batch_size
    with tempfile.TemporaryDirectory() as folder:
        data = dp.preprocess(dp.generate(Path(folder, "log.txt"), rows=2000, quiet=True), f"{folder}/data", quiet=True)
        step, batch = mlperf_step(data, NVIDIA_TABLE_SIZES, size, META), meta_batch(data, size)
        traces, kernels = {"plain torch": bytes_moved(step, batch)}, []
        use_kernels(step, kernels)
        traces["the layers' fast paths"] = bytes_moved(step, batch)
        for name in candidates(step):
            use_kernels(step, kernels := with_kernel(step, kernels, name))
            traces[f"+ {name}"] = last = bytes_moved(step, batch)
        step = mlperf_step(data, [max(NVIDIA_TABLE_SIZES)] * len(NVIDIA_TABLE_SIZES), size, META)
        use_kernels(step, kernels)
        traces["the same, if no row repeats"] = bytes_moved(step, batch)
    rows = [[name, _gigabytes(outside_products(moved)), _gigabytes(moved[PRODUCTS])] for name, moved in traces.items()]
    print(format_table([f"mlperf, batch {size:,}, bf16", "GB outside matrix products", "GB in them"], rows), end="\n\n")
    del last[PRODUCTS]
    parts = [[name, _gigabytes(moved)] for name, moved in last.most_common(6)]
    rest = last.total() - sum(moved for _, moved in last.most_common(6))
    print(format_table(["with all kernels", "GB"], [*parts, ["the rest", _gigabytes(rest)]]))


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f}"


if __name__ == "__main__":
    main()
