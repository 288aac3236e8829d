"""The processes that train together. Here there is one process, so every exchange gives back what it got."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlrm_pipeline import registry
from dlrm_pipeline.model.devices import choose_device

Result = TypeVar("Result")


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def free_host_memory(self) -> int | None:
        """What one rank may take. None stands for all that is free."""
        return None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor, in place."""
        return tensor

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]

    def run_on_all_ranks(self, action: Callable[[], Result]) -> Result:
        """Run an action on every rank. If it fails on one it fails on all, so none is left waiting."""
        return action()

    def run_on_leader(self, action: Callable[[], Result]) -> Result:
        """Run an action on the first rank alone, and give every rank its result or its error."""
        return action()

    def without_exchanges(self) -> AbstractContextManager[None]:
        """Within the block a training step waits for no other rank. Its shapes are right, and its values are not."""
        return nullcontext()


def join_world(gpu: bool) -> AbstractContextManager[World]:
    """The ranks that torchrun has started, or else this process alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return nullcontext(World(choose_device(gpu)))
    ranks: AbstractContextManager[World] = registry.find(registry.RANKS)(gpu)
    return ranks
