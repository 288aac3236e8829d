"""The processes that train together under torchrun. Alone, every exchange is a no-op."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model.placement import choose_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None
    """A gloo group for small messages between hosts, which then never wait for a GPU."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def ranks_here(self) -> range:
        first = self.rank - int(os.environ.get("LOCAL_RANK", 0)) if self.size > 1 else 0
        return range(first, first + (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.size > 1 else 1))

    def share_rows(self, rows: int) -> int:
        """Every rank takes as many of a batch's rows. The last ones' may run past its end."""
        return -(-rows // self.size)

    def padded(self, tensor: Tensor) -> Tensor:
        """A batch's tensor with rows of zeros added, to a multiple of the ranks."""
        extra = self.share_rows(len(tensor)) * self.size - len(tensor)
        return torch.cat([tensor, tensor.new_zeros(extra, *tensor.shape[1:])]) if extra else tensor

    def share(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self.padded(tensor).chunk(self.size)[self.rank]

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _exchange():
                distributed.all_reduce(tensor)
        return tensor

    def join_shares(self, share: Tensor, rows: int) -> Tensor:
        if self.size == 1:
            return share
        parts = [torch.empty_like(share) for _ in range(self.size)]
        with _exchange():
            distributed.all_gather(parts, share.contiguous())
        return torch.cat(parts)[:rows]

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes))
        with _exchange():
            distributed.all_to_all_single(received, sent, received_sizes, sent_sizes)
        return received

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with _exchange():
                distributed.all_gather_object(values, value, group=self.control)
        return values

    def together(self, action: Callable[[], Result]) -> Result:
        """Run an action on every rank. If it fails on one it fails on all, so none is left waiting."""
        if self.size == 1:
            return action()
        result: Any = None
        try:
            result, failure = action(), None
        except (PipelineError, OSError) as error:
            failure = error
        if failures := [error for error in self.gather(failure) if error]:
            failures[0].on_every_rank = True
            raise failures[0]
        return result

    def by_leader(self, action: Callable[[], Result]) -> Result:
        """Run an action on the first rank alone, and give all its result."""
        return self.gather(self.together(action if self.leads else lambda: None))[0]


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PipelineError(
            f"Lost contact with another rank ({str(error).splitlines()[0][:200]}). Start all again with --resume."
        ) from error


@contextmanager
def join_world(gpu: bool) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(choose_device(gpu))
        return
    device = choose_device(gpu, int(os.environ.get("LOCAL_RANK", 0)))
    is_ours = not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group("nccl" if gpu else "gloo")
    try:
        control = distributed.new_group(backend="gloo") if gpu else None
        yield World(device, distributed.get_rank(), distributed.get_world_size(), control)
    finally:
        if is_ours:
            distributed.destroy_process_group()
