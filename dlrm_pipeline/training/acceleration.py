"""Turning on the fast paths. On CUDA each is first checked against the plain step, and dropped if it fails."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dlrm_pipeline.errors import warn
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.training.cpu.choice import fastest_cpu_step
from dlrm_pipeline.training.step import Step, StepFunction

_Watched = list[tuple[Tensor, Tensor | None]]
"""Tensors, each with the rows of it that matter, or None for all."""
# Relative to the size of the update. bf16 rounds differently in the two steps; a wrong kernel is off by far more.
_TOLERANCE = 0.1
_WARM_UP_STEPS = 3


def accelerate(step: Step, batch: Tensors) -> StepFunction:
    """The fastest way to take this step that works here. `batch` has the usual size; the weights stay as they are."""
    if step.recipe.plain or step.world.device.type == "mps":
        return step
    if step.world.device.type == "cpu":
        return fastest_cpu_step(step)
    return use_checked_fast_paths(step, batch, GraphedStep if can_capture(step) else None)


def can_capture(step: Step) -> bool:
    """A graph cannot hold exchanges with other ranks or with host tables, and would freeze a user's Python state."""
    on_host = any(group.place.on_host for group in step.lookup.groups)
    return step.world.size == 1 and not on_host and not step.recipe.interaction.startswith(CUSTOM)


def use_checked_fast_paths(
    step: Step, batch: Tensors, capture: Callable[[Step, Tensors], StepFunction] | None
) -> StepFunction:
    step.set_rates(1.0)
    expected = _loss_and_updates(step, step, batch)

    def attempt(name: str, prepare: Callable[[], StepFunction]) -> StepFunction | None:
        function, reason = None, None
        try:
            function = prepare()
            if not _agree(_loss_and_updates(step, function, batch), expected):
                reason = "its update differs from the plain step's"
        except Exception as error:  # Drivers and compilers fail in many ways, and plain torch works in all of them.
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if reasons := list(filter(None, step.world.all_gather_object(reason))):
            warn(f"{name} cannot be used here ({reasons[0]}). Training goes on in plain torch, more slowly.")
            return None
        return function

    def kernels() -> StepFunction:
        step.use_fast_paths(True)
        return step

    if attempt("The fast kernels", kernels) is None:
        step.use_fast_paths(False)
    return (capture and attempt("A CUDA graph", lambda: capture(step, batch))) or step


def _loss_and_updates(step: Step, function: StepFunction, batch: Tensors) -> list[Tensor]:
    """The loss of one step, and its change to each tensor."""
    with _rolled_back(step, batch) as changed:
        before, loss = _read(changed), function(batch)
        return [loss.clone(), *(after - old for after, old in zip(_read(changed), before, strict=True))]


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    # Adam's first update is the sign of the gradient, which rounding flips where that is near zero.
    # The sum of differences, unlike their norm, is not dominated by those few.
    return all(
        bool((ours - theirs).abs().sum() <= _TOLERANCE * theirs.abs().sum() + 1e-12 * theirs.numel())
        for ours, theirs in zip(actual, expected, strict=True)
    )


@contextmanager
def _rolled_back(step: Step, batch: Tensors) -> Iterator[_Watched]:
    """Steps on `batch` within this block are undone. Yields the weights and table state that they change."""
    indices, device = step.world.padded(step.model.table_indices(batch)), step.world.device
    changed: _Watched = [(step.flat.values, None)]
    whole = [step.flat.values, *step.optimizer.state.values(), step.optimizer.steps, *step.model.buffers()]
    for group, optimizer in step.tables.items():
        tensors, rows = (optimizer.weight, *optimizer.state.values()), group.rows(indices).unique()
        changed += [(tensor, rows) for tensor in tensors]
        whole += [optimizer.steps, *(tensors if step.recipe.table_optimizer == "adam" else ())]
    watched = changed + [(tensor, None) for tensor in whole]
    before = _read(watched)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield changed
    finally:
        for (tensor, rows), values in zip(watched, before, strict=True):
            tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)


def _read(tensors: _Watched) -> list[Tensor]:
    return [tensor.clone() if rows is None else tensor[rows] for tensor, rows in tensors]


class GraphedStep:
    """Replays the whole step as one CUDA graph. A batch of another size, as the last may be, runs outside it."""

    def __init__(self, step: Step, batch: Tensors) -> None:
        self.step, self.inputs = step, {name: tensor.clone() for name, tensor in batch.items()}
        self.graph, side, main = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.current_stream()
        with _rolled_back(step, batch):
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    self._warm_up()
            finally:
                main.wait_stream(side)
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(main), torch.cuda.graph(self.graph):
            self.loss = step(self.inputs)

    def _warm_up(self) -> None:
        """Kernels compile and libraries allocate on first use, which capture forbids.

        torch 2.11 does not clean up after a failed capture: it leaks memory, and dropout raises from then on. So the
        last warm-up step raises on any wait for the device, the usual cause, before a capture begins.
        """
        for _ in range(_WARM_UP_STEPS):
            self.step(self.inputs)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch announces that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            self.step(self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def __call__(self, batch: Tensors) -> Tensor:
        if len(batch["labels"]) != len(self.inputs["labels"]):
            return self.step(batch)
        for name, tensor in self.inputs.items():
            tensor.copy_(batch[name])
        self.graph.replay()
        return self.loss.clone()
