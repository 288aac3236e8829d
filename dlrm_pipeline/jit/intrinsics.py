"""The low-level operations that numba lacks: on bytes, bits and addresses.

They are portable LLVM, so they become vector instructions wherever there are some. None checks bounds: text buffers
carry `PADDING` spare bytes, so that a wide load at their end is safe.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dlrm_pipeline.jit.compiling import inline, kernel

PADDING = 128
BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def element_pointer(context: Any, builder: Any, signature: Any, arguments: Any, target: Any) -> Any:
    """A pointer to `target`, at flat index `arguments[1]` of `arguments[0]`, a contiguous array or a pointer."""
    data = arguments[0]
    if isinstance(signature.args[0], types.Array):
        data = context.make_array(signature.args[0])(context, builder, data).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), target.as_pointer())


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, lanes), None))


@intrinsic
def load_word(_: Any, data: Any, position: Any) -> Any:
    """Eight bytes from any position, as a little-endian number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(element_pointer(context, builder, signature, arguments, WORD), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def match_bytes(_: Any, data: Any, position: Any, value: Any) -> Any:
    """Bit i is set where `data[position + i] == value`, for 64 bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, signature, arguments, ir.VectorType(BYTE, 64))
        wanted = broadcast(builder, builder.trunc(arguments[2], BYTE), 64)
        return builder.bitcast(builder.icmp_unsigned("==", builder.load(pointer, align=1), wanted), WORD)

    return types.uint64(data, types.int64, types.int64), generate


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load the cache line at a flat index of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, signature, arguments, BYTE)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT32(0), INT32(3), INT32(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@inline
def mix(word: Any) -> Any:
    """SplitMix64's finalizer: a one-to-one scramble of 64 bits."""
    word = np.uint64(word)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _mix_into(words: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(words)):
        out[index] = mix(words[index])


def mix_array(words: np.ndarray) -> np.ndarray:
    """`mix` of each element."""
    out = np.empty(words.shape, np.uint64)
    _mix_into(words.astype(np.uint64).ravel(), out.ravel())
    return out


def address_of(array: np.ndarray | None) -> int:
    """0 for None. Whatever holds the address must hold the array too, and must not be copied or pickled."""
    assert array is None or array.flags.c_contiguous
    return 0 if array is None else int(array.ctypes.data)


@intrinsic
def pointer_to(_: Any, address: Any, dtype: Any) -> Any:
    """In a kernel, a pointer to the elements at an address. `dtype` is a NumPy class such as `np.float32`."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate
