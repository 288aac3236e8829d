"""Tensors that say they are on CUDA. Each keeps its values in a CPU tensor, on which its operations run."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from tests.gpu.pretend_cuda import rules
from tests.gpu.pretend_cuda.device import device

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, backing):
        layout = backing.shape, backing.stride(), backing.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=backing.dtype, device=CUDA)
        tensor.backing = backing
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return _dispatch(operation, arguments, keywords or {})

    # The methods below do not pass through torch's dispatcher.

    def __repr__(self):
        return f"CudaTensor({self.backing})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.backing.data_ptr()

    def record_stream(self, stream):
        pass

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.backing = other.backing


class Interception(TorchDispatchMode):
    """It sees the operations that make a CUDA tensor from none, such as `zeros` and `to`."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        return _dispatch(operation, arguments, keywords or {})


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def compute(operation, arguments, keywords):
    """Run an operation on backing tensors."""
    if operation.overloadpacket in _PRODUCTS and arguments[-1].dtype == torch.bfloat16:
        device.counts["bf16 products"] += 1
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    with _device_generator() if is_random else nullcontext(), torch._C._DisableAutocast():
        return operation(*arguments, **keywords)


def _dispatch(operation, arguments, keywords):
    if keywords.get("pin_memory"):
        device.counts["pinned buffers"] += 1
        keywords = keywords | {"pin_memory": False}
    tensors, target = list(rules.tensors_in([*arguments, *keywords.values()])), keywords.get("device")
    reads_device = any(isinstance(tensor, CudaTensor) for tensor in tensors)
    ends_on_device = reads_device if target is None else target.type == "cuda"
    if not reads_device and not ends_on_device:
        return operation(*arguments, **keywords)

    device.counts["operations"] += 1
    rules.check_operation(operation, arguments, keywords, tensors)
    on_host = map_tensors(_as_operand, (arguments, keywords if target is None else keywords | {"device": CPU}))
    changes_view = torch.Tag.inplace_view in operation.tags
    if device.capturing is None or operation.is_view or changes_view:
        result = compute(operation, *on_host)
    else:
        result = device.capturing.record_operation(operation, *on_host)

    if changes_view:
        return return_and_correct_aliasing(operation, arguments, keywords, arguments[0])
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        return keywords.get("out", arguments[0])
    if not ends_on_device:
        return result
    for tensor in () if operation.is_view else rules.tensors_in([result]):
        rules.check_allocation(tensor)
    return map_tensors(CudaTensor, result)


def _as_operand(tensor):
    """A graph keeps the value that a number on the host had at its capture."""
    if isinstance(tensor, CudaTensor):
        return tensor.backing
    return tensor if device.capturing is None else tensor.clone()


@contextmanager
def _device_generator():
    """The device has random numbers of its own, so a checkpoint that leaves them out resumes differently."""
    of_host = torch.get_rng_state()
    torch.set_rng_state(device.generator_state)
    try:
        yield
    finally:
        device.generator_state = torch.get_rng_state()
        torch.set_rng_state(of_host)
