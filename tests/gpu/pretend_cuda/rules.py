"""What CUDA refuses, and what makes the host wait for it."""

import torch

from tests.gpu.pretend_cuda.device import device

aten = torch.ops.aten
_COPIES = {aten._to_copy, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def check_operation(operation, arguments, keywords, tensors):
    """`tensors` are all those among the arguments. One of them, or the result, is on the device."""
    if operation.overloadpacket in _COPIES:
        _check_copy(operation, arguments, keywords)
    elif operation.overloadpacket in _INDEXING:
        _check_indexing(operation, *arguments[:3])
    else:
        # A factory such as `zeros_like` may take its pattern from any device.
        if keywords.get("device") is None:
            _require_one_device(operation, tensors, keywords.get("out", arguments[0]))
        if _READING_VALUES.intersection(operation.tags) and keywords.get("output_size") is None:
            device.wait(operation)


def check_allocation(tensor):
    size = tensor.untyped_storage().nbytes()
    if device.largest_allocation is not None and size > device.largest_allocation:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes.")


def _check_copy(operation, arguments, keywords):
    if operation.overloadpacket is aten.copy_:
        source, target, non_blocking = arguments[1], arguments[0].device, any(arguments[2:])
    else:
        source, target = arguments[0], keywords.get("device") or arguments[0].device
        non_blocking = keywords.get("non_blocking")
    if source.device.type == target.type:
        return
    # A graph can copy only from pinned memory, and here no memory is pinned.
    if not non_blocking or device.capturing is not None:
        device.wait(f"a copy from {source.device} to {target}")
    if source.is_cuda:
        device.largest_download = max(device.largest_download, source.nbytes)


def _check_indexing(operation, indexed, indices, values=None):
    """Indices may be on the host, at the cost of a copy. A mask must first be counted."""
    if not indexed.is_cuda:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    _require_one_device(operation, tensors_in([values]), indexed)
    if any(not index.is_cuda or index.dtype == torch.bool for index in tensors_in(indices)):
        device.wait(operation)


def _require_one_device(operation, tensors, first):
    """A tensor on the host that has no dimensions is passed as a number, unless it is to take the result."""
    written = tensors_in([first] if operation._schema.is_mutable else [])
    if any(not tensor.is_cuda and tensor.dim() for tensor in tensors) or any(not tensor.is_cuda for tensor in written):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operation}")
