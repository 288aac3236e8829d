"""The ranks of a job under torchrun, and what they exchange."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as distributed
from torch import Tensor

from dlrm_pipeline.base.process import memory_limits
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.devices import choose_device
from dlrm_pipeline.training.world import World

# The others wait in the control group while one rank copies a dataset or writes a checkpoint, which may take hours.
# A rank that dies closes its connections, so they do not need the timeout to notice.
Result = TypeVar("Result")
_CONTROL_TIMEOUT = timedelta(days=7)


@dataclass
class Ranks(World):
    control: Any = None
    """A gloo group for small messages between hosts, which then never wait for a GPU."""
    _exchanges: bool = field(default=True, init=False)

    def free_host_memory(self) -> int:
        """What every rank may still take, if those under one limit share it evenly."""
        machine = self.rank - int(os.environ.get("LOCAL_RANK", 0))
        limits = {(machine, name): limit for name, limit in memory_limits().items()}
        sharers = Counter(name for names in self.all_gather_object(list(limits)) for name in names)
        own = min(limit.size // sharers[name] - limit.taken for name, limit in limits.items())
        return max(int(min(self.all_gather_object(own))), 0)

    @contextmanager
    def without_exchanges(self) -> Iterator[None]:
        self._exchanges = False
        try:
            yield
        finally:
            self._exchanges = True

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self._exchanges:
            with _exchange():
                distributed.all_reduce(tensor)
        return tensor

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """The sizes count along the first dimension."""
        shape = sum(received_sizes), *sent.shape[1:]
        if not self._exchanges:
            return sent.new_zeros(shape)
        received = sent.new_empty(shape)
        with _exchange():
            distributed.all_to_all_single(received, sent.contiguous(), received_sizes, sent_sizes)
        return received

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        with _exchange():
            distributed.all_gather_object(values, value, group=self.control)
        return values

    def run_on_all_ranks(self, action: Callable[[], Result]) -> Result:
        result, failure = _attempt(action)
        _raise_everywhere(next((error for error in self.all_gather_object(failure) if error), None))
        return cast(Result, result)

    def run_on_leader(self, action: Callable[[], Result]) -> Result:
        outcome: list[Any] = list(_attempt(action)) if self.is_leader else [None, None]
        with _exchange():
            distributed.broadcast_object_list(outcome, src=0, group=self.control)
        _raise_everywhere(outcome[1])
        return cast(Result, outcome[0])


def _attempt(action: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    try:
        return action(), None
    except (PipelineError, OSError) as error:
        return None, error


def _raise_everywhere(failure: Any) -> None:
    if failure:
        failure.on_every_rank = True
        raise failure


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PipelineError(
            f"Lost contact with another rank ({str(error).splitlines()[0][:200]}). Start all again with --resume."
        ) from error


@contextmanager
def join_ranks(gpu: bool) -> Iterator[World]:
    device = choose_device(gpu, int(os.environ.get("LOCAL_RANK", 0)))
    is_ours = not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group("nccl" if gpu else "gloo")
    try:
        control = distributed.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size(), control)
    except BaseException as error:
        # Destroying an NCCL group waits for the other ranks. After an error of this rank alone they never come, so the
        # process exits without it, and torchrun then ends the others.
        if is_ours and (not gpu or getattr(error, "on_every_rank", False)):
            distributed.destroy_process_group()
        raise
    if is_ours:
        distributed.destroy_process_group()
