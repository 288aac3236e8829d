"""Arrays by their addresses, so that one call of a kernel can read any number of them.

Whatever holds an address must also hold its array, and must not be copied or pickled with the address.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic


def address_of(array: np.ndarray | None) -> int:
    """0 for None."""
    assert array is None or array.flags.c_contiguous
    return 0 if array is None else int(array.ctypes.data)


@intrinsic
def pointer_to(_: Any, address: Any, dtype: Any) -> Any:
    """In a kernel, a pointer to the elements at an address. `dtype` is a NumPy class such as `np.float32`."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate
