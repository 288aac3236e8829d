"""Threads that work on each step together, by taking its tasks from one queue.

Threads wait for tasks and never for each other, so one that has lost its core holds up only a task that it has begun.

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

from dlrm_pipeline.jit.compiling import inline
from dlrm_pipeline.jit.intrinsics import INT32, WORD, element_pointer

# Positions in the queue's array, each on a cache line of its own. The first three count the tasks of all steps so far.
_READY, _TAKEN, _FINISHED, _EARLY_TASKS, _STEP_TASKS = range(0, 40, 8)
_POLLS_BEFORE_SLEEP, _UNTIL_STEP_ENDS = 2000, -1
NO_TASK = -1


@intrinsic
def _fetch_and_add(_: Any, queue: Any, position: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, signature, arguments, WORD)
        return builder.atomic_rmw("add", pointer, arguments[2], "acq_rel")

    return types.int64(queue, types.int64, types.int64), generate


@intrinsic
def _compare_and_swap(_: Any, queue: Any, position: Any, expected: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = element_pointer(context, builder, signature, arguments, WORD)
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[2:], "acq_rel", "acquire"), 1)

    return types.boolean(queue, types.int64, types.int64, types.int64), generate


@intrinsic
def _read(_: Any, queue: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(element_pointer(context, builder, signature, arguments, WORD), "acquire", 8)

    return types.int64(queue, types.int64), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, []), "sched_yield"), [])

    return types.void(), generate


@inline
def next_task(queue: np.ndarray, has_finished_one: bool, polls: int) -> int:
    """Report any task that this thread has just finished, and take another.

    Returns its number within the step, or `NO_TASK` if the thread is to leave. Between polls, any other thread that
    wants the core gets it.
    """
    early, per_step, leads = queue[_EARLY_TASKS], queue[_STEP_TASKS], polls == _UNTIL_STEP_ENDS
    if leads and not has_finished_one:
        _fetch_and_add(queue, _READY, early)
    elif has_finished_one and (_fetch_and_add(queue, _FINISHED, 1) + 1) % per_step == early:
        _fetch_and_add(queue, _READY, per_step - early)
    while polls:
        taken, ready = _read(queue, _TAKEN), _read(queue, _READY)
        if taken < ready:
            if _compare_and_swap(queue, _TAKEN, taken, taken + 1):
                return int(taken % per_step)
        elif leads and ready % per_step == 0 and _read(queue, _FINISHED) == ready:
            break
        else:
            polls -= not leads
            _yield_core()
    return NO_TASK


class Team:
    """Each member is a kernel that takes the queue and a count of polls, and does the tasks that `next_task` gives it.

    The first member runs on the caller's thread. A step's late tasks begin once all its early ones are finished.
    """

    def __init__(self, members: Sequence[Callable[[np.ndarray, int], None]], early_tasks: int, late_tasks: int) -> None:
        self._first, self._queue, self._is_closed = members[0], np.zeros(_STEP_TASKS + 1, np.int64), False
        self._queue[[_EARLY_TASKS, _STEP_TASKS]] = early_tasks, early_tasks + late_tasks
        self._first(self._queue, 0)  # No step has begun, so this only compiles.
        self._wakers = [threading.Event() for _ in members[1:]]
        for pair in zip(members[1:], self._wakers, strict=True):
            threading.Thread(target=self._help, args=pair, name="fused step", daemon=True).start()

    def _help(self, member: Callable[[np.ndarray, int], None], waker: threading.Event) -> None:
        while waker.wait():
            waker.clear()
            if self._is_closed:
                return
            member(self._queue, _POLLS_BEFORE_SLEEP)

    def take_step(self) -> None:
        self._wake()
        self._first(self._queue, _UNTIL_STEP_ENDS)

    def close(self) -> None:
        self._is_closed = True
        self._wake()

    def _wake(self) -> None:
        for waker in self._wakers:
            if not waker.is_set():
                waker.set()
