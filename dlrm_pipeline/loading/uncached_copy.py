"""Copying into a buffer that only a GPU will read. An ordinary store would first read each of its cache lines."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dlrm_pipeline.base.arrays import as_bytes
from dlrm_pipeline.base.compiled import BYTE, INT32, element_pointer, kernel

_LINE = 64


def copy_uncached(target: np.ndarray, source: np.ndarray) -> None:
    """`target[:] = source` for a contiguous target of the same shape and type, with non-temporal stores."""
    assert target.flags.c_contiguous and (target.shape, target.dtype) == (source.shape, source.dtype)
    values = as_bytes(source)
    values.setflags(write=False)  # So that mapped files and arrays in memory share one compiled loop.
    _copy_bytes(as_bytes(target), values)


@kernel
def _copy_bytes(out: np.ndarray, values: np.ndarray) -> None:
    start = min(-int(np.int64(out.ctypes.data)) % _LINE, len(out))
    stop = len(out) - (len(out) - start) % _LINE
    for position in range(start):
        out[position] = values[position]
    for position in range(start, stop, _LINE):
        _copy_line(out, position, values)
    for position in range(stop, len(out)):
        out[position] = values[position]
    _finish_stores()


@intrinsic
def _copy_line(_: Any, out: Any, position: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line, reading = ir.VectorType(BYTE, _LINE), types.void(values, types.int64)
        value = builder.load(element_pointer(context, builder, reading, (arguments[2], arguments[1]), line), align=1)
        store = builder.store(value, element_pointer(context, builder, signature, arguments, line), align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        return context.get_dummy_value()

    return types.void(out, types.int64, values), generate


@intrinsic
def _finish_stores(_: Any) -> Any:
    """Non-temporal stores are not ordered with later ones, such as those that tell another thread to go on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate
