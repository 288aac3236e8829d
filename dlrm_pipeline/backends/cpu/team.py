"""Threads that work on each step together, and the counters by which they wait for each other.

A step may last a millisecond, and waking a thread that sleeps takes a tenth of that. So between steps a helper thread
stays in compiled code and polls a counter. It sleeps only when no step has come for a while, as during validation.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import INT32, WORD, element_pointer

# Positions in the array of counters, each on a cache line of its own.
STEPS_BEGUN, ARRIVALS, NEXT_TASK, CLOSED = range(0, 32, 8)
FOREVER = 2**62
_POLLS_BEFORE_SLEEP = 2000


@intrinsic
def fetch_and_add(_: Any, counters: Any, position: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, signature, arguments, WORD)
        return builder.atomic_rmw("add", pointer, arguments[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), generate


@intrinsic
def _read(_: Any, counters: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(element_pointer(context, builder, signature, arguments, WORD), "acquire", 8)

    return types.int64(counters, types.int64), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, []), "sched_yield"), [])

    return types.void(), generate


@inline
def wait_for(counters: np.ndarray, position: int, value: int, polls: int) -> bool:
    """Whether the counter reached the value. Between polls, any other thread that wants the core gets it."""
    while _read(counters, position) < value:
        if not polls or _read(counters, CLOSED):
            return False
        polls -= 1
        _yield_core()
    return True


@kernel
def _increment(counters: np.ndarray, position: int) -> None:
    fetch_and_add(counters, position, 1)


class Team:
    """Each member is a kernel that takes the counters and a count of polls, and works until they bring no new step.

    The first member runs on the caller's thread.
    """

    def __init__(self, members: Sequence[Callable[[np.ndarray, int], None]]) -> None:
        self._first, self._counters = members[0], np.zeros(CLOSED + 1, np.int64)
        self._first(self._counters, 0)  # No step has begun, so this only compiles.
        _increment(np.zeros(1, np.int64), 0)
        self._wakers = [threading.Event() for _ in members[1:]]
        for pair in zip(members[1:], self._wakers, strict=True):
            threading.Thread(target=self._help, args=pair, name="fused step", daemon=True).start()

    def _help(self, member: Callable[[np.ndarray, int], None], waker: threading.Event) -> None:
        while waker.wait():
            waker.clear()
            if self._counters[CLOSED]:
                return
            member(self._counters, _POLLS_BEFORE_SLEEP)

    def take_step(self) -> None:
        self._counters[ARRIVALS] = self._counters[NEXT_TASK] = 0
        _increment(self._counters, STEPS_BEGUN)
        for waker in self._wakers:
            if not waker.is_set():
                waker.set()
        self._first(self._counters, 0)

    def close(self) -> None:
        self._counters[CLOSED] = 1
        for waker in self._wakers:
            waker.set()
