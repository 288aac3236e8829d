"""Turning on the fast paths. On a GPU each is first checked against the plain step, and dropped if it fails."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from dlrm_pipeline.errors import warn
from dlrm_pipeline.loading.collate import Batch
from dlrm_pipeline.training.step import Step, read

Runner = Callable[[Batch], Tensor]
# Relative to the size of the update. bf16 rounds differently in the two steps; a wrong kernel is off by far more.
_TOLERANCE = 0.1
_WARM_UP_STEPS = 3


def accelerate(step: Step, batch: Batch) -> Runner:
    """The fastest way to take this step that works here. `batch` has the usual size; the weights stay as they are."""
    if step.world.device.type == "cpu":
        _keep_freed_memory()
        step.use_fast_paths(True)
        return step
    return checked(step, batch, GraphedStep if _can_capture(step) else None)


def _can_capture(step: Step) -> bool:
    """Exchanges with other ranks and with host tables stay outside graphs."""
    return step.world.size == 1 and not any(group.place.on_host for group in step.lookup.groups)


def checked(step: Step, batch: Batch, capture: Callable[[Step, Batch], Runner] | None) -> Runner:
    step.set_rates(1.0)
    expected = _outcome(step, step, batch)

    def attempt(name: str, prepare: Callable[[], Runner]) -> Runner | None:
        runner, reason = None, None
        try:
            runner = prepare()
            if not _agree(_outcome(step, runner, batch), expected):
                reason = "its update differs from the plain step's"
        except Exception as error:  # Drivers and compilers fail in many ways, and plain torch serves in all.
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if reasons := [found for found in step.world.gather(reason) if found]:
            warn(f"{name} cannot be used here ({reasons[0]}). Training goes on in plain torch, more slowly.")
            return None
        return runner

    def kernels() -> Runner:
        step.use_fast_paths(True)
        return step

    if attempt("The fast kernels", kernels) is None:
        step.use_fast_paths(False)
    return (capture and attempt("A CUDA graph", lambda: capture(step, batch))) or step


def _outcome(step: Step, runner: Runner, batch: Batch) -> list[Tensor]:
    """The loss of one step, and its change to each tensor."""
    with step.trial(batch) as changed:
        before, loss = read(changed), runner(batch)
        return [loss.clone(), *(after - old for after, old in zip(read(changed), before, strict=True))]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    # Adam's first update is the sign of the gradient, which rounding flips where that is near zero.
    # The sum of differences, unlike their norm, is not swayed by those few.
    return all(
        bool((ours - theirs).abs().sum() <= _TOLERANCE * theirs.abs().sum() + 1e-12 * theirs.numel())
        for ours, theirs in zip(found, expected, strict=True)
    )


class GraphedStep:
    """Replays the whole step as one CUDA graph. A batch of another size, as the last may be, runs outside it."""

    def __init__(self, step: Step, batch: Batch) -> None:
        self.step = step
        self.inputs = Batch._make(None if part is None else part.clone() for part in batch)
        self.graph, side, main = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.current_stream()
        with step.trial(batch):
            side.wait_stream(main)
            with torch.cuda.stream(side):  # Kernels compile and libraries allocate on first use, which capture forbids.
                for _ in range(_WARM_UP_STEPS):
                    step(self.inputs)
            main.wait_stream(side)
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(main), torch.cuda.graph(self.graph):
            self.loss = step(self.inputs)

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.label) != len(self.inputs.label):
            return self.step(batch)
        for held, part in zip(self.inputs, batch, strict=True):
            if held is not None and part is not None:
                held.copy_(part)
        self.graph.replay()
        return self.loss.clone()


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and each step then pays to fault them in again."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
            library.mallopt(mmap_threshold, 32 << 20)
            library.mallopt(trim_threshold, 256 << 20)
