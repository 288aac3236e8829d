"""What stands in for `torch.cuda`."""

import threading
from contextlib import contextmanager

import torch

from tests.gpu.pretend_cuda import graphs
from tests.gpu.pretend_cuda.device import device
from tests.gpu.pretend_cuda.tensors import CUDA, Interception

_thread = threading.local()


class Stream:
    """All work is finished when its call returns, so there is never anything to wait for."""

    device = CUDA

    def __init__(self, _=None):
        device.counts["streams"] += 1

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self):
        return Event()


class Event:
    def synchronize(self):
        pass


@contextmanager
def _on_stream(_):
    """On leaving the block, CUDA goes back to the thread's own device. That is the first, unless the thread set one."""
    if not hasattr(_thread, "device"):
        device.counts["streams entered with no device set"] += 1
    yield


def _seed(seed):
    device.generator_state = torch.Generator().manual_seed(seed).get_state()


_MAIN_STREAM = Stream()
_TORCH_CUDA = {
    "_lazy_init": lambda: None,
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "set_device": lambda chosen: setattr(_thread, "device", chosen),
    "get_device_name": lambda _=None: "pretend CUDA device",
    "get_device_capability": lambda _=None: (8, 0),
    "is_bf16_supported": lambda including_emulation=True: True,
    "mem_get_info": lambda _=None: (device.free_memory, device.free_memory),
    "empty_cache": lambda: None,
    "synchronize": lambda _=None: device.wait("synchronize"),
    "get_sync_debug_mode": lambda: device.sync_debug_mode,
    "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "get_rng_state": lambda _=None: device.generator_state.clone(),
    "set_rng_state": lambda state, _=None: setattr(device, "generator_state", state.clone()),
    "Stream": Stream,
    "current_stream": lambda _=None: _MAIN_STREAM,
    "stream": _on_stream,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
}


def install():
    vars(torch.cuda).update(_TORCH_CUDA)
    torch.backends.cuda.is_built = lambda: True
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    # A parameter cannot change its class, so moving a module must make new ones.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    _seed(0)
    _intercept_in_this_thread()
    _intercept_in_new_threads()


def _intercept_in_this_thread():
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then fills a CPU tensor, and moves it as any other.
    torch.autograd.set_multithreading_enabled(False)
    Interception().__enter__()


def _intercept_in_new_threads():
    start = threading.Thread.start

    def start_intercepted(thread):
        run = thread.run

        def run_intercepted():
            _intercept_in_this_thread()
            run()

        thread.run = run_intercepted
        start(thread)

    threading.Thread.start = start_intercepted
