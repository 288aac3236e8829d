"""Telling whether a torch model was changed after it was loaded. Its compiled copy then no longer counts."""

from operator import attrgetter, is_

from torch import Tensor, nn


class ChangeDetector:
    """It notices a tensor or layer that is changed or replaced, but no write to a tensor's `.data`."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = list(model.state_dict(keep_vars=True).values())
        self._holders = [held for module in model.modules() for held in (module._modules, module._parameters) if held]
        self._parts, self._state = self._current_parts(), self._current_state()

    def _current_parts(self) -> list[object]:
        return [part for held in self._holders for part in held.values()]

    def _current_state(self) -> list[int]:
        return [*map(attrgetter("_version"), self._tensors), *map(Tensor.data_ptr, self._tensors)]

    def has_changed(self) -> bool:
        parts = self._current_parts()
        has_same_parts = len(parts) == len(self._parts) and all(map(is_, parts, self._parts))
        return not has_same_parts or self._current_state() != self._state
