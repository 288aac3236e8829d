"""Choosing how to take a step on CUDA. Trial steps check each fast path against the plain step, and time each kernel.

Every decision rests on results that all ranks have shared, so all take the same path and make the same exchanges.
"""

import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from subprocess import CalledProcessError

import torch
from torch import Tensor

from dlrm_pipeline.backends.cpu.updates import NumbaRowOptimizer
from dlrm_pipeline.errors import warn
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.training.step import Step, StepFunction

_Watched = list[tuple[Tensor, Tensor | None]]
"""Tensors, each with the rows of it that matter, or None for all."""
# Relative to the size of the update. bf16 rounds differently in the two steps; a wrong kernel is off by far more.
_TOLERANCE = 0.1


def loss_and_updates(step: Step, function: StepFunction, batch: Tensors) -> list[Tensor]:
    """The loss of one step, and its change to each tensor."""
    with rolled_back(step, batch) as changed:
        before, loss = _read(changed), function(batch)
        return [loss.clone(), *(after - old for after, old in zip(_read(changed), before, strict=True))]


def agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    # Adam's first update is the sign of the gradient, which rounding flips where that is near zero.
    # The sum of differences, unlike their norm, is not dominated by those few.
    return all(
        bool((ours - theirs).abs().sum() <= _TOLERANCE * theirs.abs().sum() + 1e-12 * theirs.numel())
        for ours, theirs in zip(actual, expected, strict=True)
    )


@contextmanager
def rolled_back(step: Step, batch: Tensors) -> Iterator[_Watched]:
    """Steps on `batch` within this block are undone. Yields the weights and table state that they change."""
    updated, device = step.lookup.updated_rows(step.model.table_indices(step.model.adapted(batch))), step.world.device
    changed: _Watched = [(step.flat.values, None)]
    whole = [step.flat.values, *step.optimizer.state.values(), step.optimizer.steps, *step.model.buffers()]
    for group, optimizer in step.tables.items():
        tensors, rows = (optimizer.weight, *optimizer.state.values()), updated[group].unique()
        changed += [(tensor, rows) for tensor in tensors]
        whole += [optimizer.steps, *(tensors if step.recipe.table_optimizer == "adam" else ())]
    watched = changed + [(tensor, None) for tensor in whole]
    before = _read(watched)
    # A user's module may count its steps in a plain attribute.
    custom = step.model.body.modules() if step.recipe.user_module else ()
    attributes = [(module, vars(module).copy()) for module in custom]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield changed
    finally:
        for (tensor, rows), values in zip(watched, before, strict=True):
            tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)
        for module, saved in attributes:
            module.__dict__ = saved


def _read(tensors: _Watched) -> list[Tensor]:
    return [tensor.clone() if rows is None else tensor[rows] for tensor, rows in tensors]


Capture = Callable[[Step, Tensors], StepFunction]
_ROUNDS, _ROUND_SECONDS, _MAX_ROUND_STEPS = 3, 0.03, 50


@dataclass(frozen=True)
class TunedStep:
    """A `StepFunction`, and how it was chosen."""

    function: StepFunction
    kernels: list[str]
    is_graphed: bool
    timings: dict[tuple[str, ...], float]
    """The seconds of a step with each set of kernels that was timed."""

    def __call__(self, batch: Tensors) -> Tensor:
        return self.function(batch)

    def describe(self) -> str:
        graph = "in a CUDA graph" if self.is_graphed else "with no CUDA graph"
        if not (self.kernels and self.timings):
            return f"Using {', '.join(self.kernels) or 'no Triton kernel'}, {graph}."
        ours, plain = (1000 * self.timings[names] for names in (tuple(self.kernels), ()))
        return f"Using {', '.join(self.kernels)}, {graph}: {ours:.2f} ms a step, and {plain:.2f} without those kernels."


@dataclass
class TuningMemory:
    """What one job has found out about its devices."""

    fastest_kernels: dict[Hashable, list[str]] = field(default_factory=dict)
    """For each shape of step that it has timed."""
    warnings: set[str] = field(default_factory=set)
    """What it has already said that they cannot do."""
    has_tuned: bool = False


class Tuner:
    def __init__(self, step: Step, batch: Tensors, capture: Capture | None, memory: TuningMemory | None = None) -> None:
        """`step` is still the plain one. Its weights and its optimizers' state stay as they are."""
        self.step, self.batch, self.capture, self.memory = step, batch, capture, memory or TuningMemory()
        self.timings: dict[tuple[str, ...], float] = {}
        step.set_rates(1.0)
        self._expected = loss_and_updates(step, step, batch)

    def fastest(self) -> TunedStep:
        self.memory.has_tuned = True
        self.step.use_fast_paths(True, NumbaRowOptimizer)
        if self._is_right("The layers' fast paths", self.step):
            kernels = self._choose_kernels()
        else:
            self.step.use_fast_paths(False)
            kernels = []
        graphed = self._graphed()
        return TunedStep(graphed or self.step, kernels, graphed is not None, self.timings)

    def _choose_kernels(self) -> list[str]:
        """Add each kernel in turn to those that were kept, and keep it if the step is then faster.

        A step of the same shape as an earlier one, as in another fold, takes that one's kernels if they are right.
        """
        step = self.step
        if not self._succeeds("Triton", lambda: start_triton(step.world.device)):
            return []
        from dlrm_pipeline.backends.cuda.kernel_choice import candidates, use_kernels, with_kernel

        layers = tuple(parameter.shape for parameter in step.flat.parameters.values())
        shape = layers, step.recipe.embedding_dim, step.recipe.batch_size, step.dtype, *candidates(step)
        if (kept := self.memory.fastest_kernels.get(shape)) is not None:
            use_kernels(step, kept)
            if self._is_right("An earlier model's choice of kernels", step):
                return kept
        use_kernels(step, kept := [])
        self.timings[()] = self._seconds(self._graphed() or step)
        for name in candidates(step):
            use_kernels(step, tried := with_kernel(step, kept, name))
            if (seconds := self._seconds_if_right(f"The {name} kernel")) is not None:
                self.timings[tuple(tried)] = seconds
                kept = tried if seconds < self.timings[tuple(kept)] else kept
        use_kernels(step, kept)
        self.memory.fastest_kernels[shape] = kept
        return kept

    def _seconds_if_right(self, name: str) -> float | None:
        """A step is timed as it would run. Outside a graph, a small batch's time is that of Python."""
        if not self._is_right(name, self.step):
            return None
        function = self._captured(f"{name} in a CUDA graph", self.capture) if self.capture else self.step
        return None if function is None else self._seconds(function)

    def _graphed(self) -> StepFunction | None:
        """The step as a CUDA graph, if that works. After one failure, no graph is tried again."""
        graphed = self._captured("A CUDA graph", self.capture) if self.capture else None
        if graphed is None:
            self.capture = None
        return graphed

    def _captured(self, name: str, capture: Capture) -> StepFunction | None:
        made: list[StepFunction] = []
        is_captured = self._succeeds(name, lambda: made.append(capture(self.step, self.batch)))
        return made[0] if is_captured and self._is_right(name, made[0]) else None

    def _is_right(self, name: str, function: StepFunction) -> bool:
        def rehearse() -> None:
            with self.step.world.without_exchanges(), rolled_back(self.step, self.batch):
                function(self.batch)

        def compare() -> None:
            if not agree(loss_and_updates(self.step, function, self.batch), self._expected):
                raise _Unusable("its update differs from the plain step's")

        # A rank that failed in the middle of a step would leave the others waiting, so each first steps alone.
        return (self.step.world.size == 1 or self._succeeds(name, rehearse)) and self._succeeds(name, compare)

    def _succeeds(self, name: str, action: Callable[[], object]) -> bool:
        """Whether the action succeeds on every rank. A failure is a warning, which a job gives once."""
        reason = None
        try:
            action()
        except _Unusable as error:
            reason = str(error)
        except Exception as error:  # Drivers and compilers fail in many ways, and plain torch works in all of them.
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        reasons = list(filter(None, self.step.world.all_gather_object(reason)))
        if reasons and (failure := f"{name} cannot be used here ({reasons[0]})") not in self.memory.warnings:
            self.memory.warnings.add(failure)
            warn(f"{failure}. Training goes on without it, and may be slower.")
        return not reasons

    def _seconds(self, function: StepFunction) -> float:
        """The time of one step: the best of a few rounds, on the slowest rank."""
        synchronize = torch.get_device_module(self.step.world.device).synchronize

        def mean_of(steps: int) -> float:
            synchronize()
            started = time.perf_counter()
            for _ in range(steps):
                function(self.batch)
            synchronize()
            return float(max(self.step.world.all_gather_object(time.perf_counter() - started))) / steps

        self.step.set_rates(0.0)  # Many steps on one batch could diverge.
        with rolled_back(self.step, self.batch):
            steps = min(int(_ROUND_SECONDS / mean_of(1)) + 1, _MAX_ROUND_STEPS)
            seconds = min(mean_of(steps) for _ in range(_ROUNDS))
        self.step.set_rates(1.0)
        return seconds


def start_triton(device: torch.device) -> None:
    """Raise if Triton cannot run here. Each kernel would otherwise fail in turn, in the words of a compiler."""
    driver = import_module("triton").runtime.driver
    if torch.cuda.get_device_capability(device) < (7, 0):
        raise _Unusable("it needs a GPU of compute capability 7.0 or later")
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise _Unusable("it needs a C compiler: install gcc, or name one in CC")
    try:
        driver.active  # noqa: B018 - The first use compiles Triton's extension module.
    except CalledProcessError as error:
        raise _Unusable("the C compiler cannot build its module, which needs Python's headers (python3-dev)") from error


class _Unusable(Exception):
    pass
