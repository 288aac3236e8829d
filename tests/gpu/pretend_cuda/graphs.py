"""CUDA graphs. A replay runs the recorded work again in the same buffers, and none of the Python around it."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpu.pretend_cuda.device import device
from tests.gpu.pretend_cuda.rules import tensors_in
from tests.gpu.pretend_cuda.tensors import compute, map_tensors


class Graph:
    def __init__(self):
        self._work, self._originals = [], {}

    def record(self, action):
        self._work.append(action)

    def record_operation(self, operation, arguments, keywords):
        """The operation runs now, to make its results' buffers. `undo_writes` takes back whatever else it does."""
        for tensor in tensors_in([*arguments, *keywords.values()]):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._originals:
                self._originals[storage.data_ptr()] = storage, storage.clone()
        results = compute(operation, arguments, keywords)
        # Aliases keep their shapes, even if those of the tensors are later changed in place.
        self.record(partial(_repeat, operation, *map_tensors(torch.Tensor.detach, (arguments, keywords, results))))
        return results

    def undo_writes(self):
        while self._originals:
            storage, original = self._originals.popitem()[1]
            storage.copy_(original)

    def replay(self):
        device.counts["replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for action in self._work:
                action()


@contextmanager
def capture(graph):
    """As on CUDA, the work within the block has no effect until it is replayed."""
    device.wait("the start of a capture")
    device.counts["captures"] += 1
    device.live_graphs.add(graph)
    device.capturing, generator_state = graph, device.generator_state
    try:
        yield
    finally:
        device.capturing, device.generator_state = None, generator_state
        with _disable_current_modes():
            graph.undo_writes()


def _repeat(operation, arguments, keywords, buffers):
    results = compute(operation, arguments, keywords)
    for buffer, result in zip(tensors_in([buffers]), tensors_in([results]), strict=True):
        if buffer.data_ptr() != result.data_ptr():
            buffer.copy_(result)
