"""Telling whether a torch model was changed after it was loaded. Its compiled copy then no longer counts."""

from operator import attrgetter

from torch import Tensor, nn


class ChangeDetector:
    """It notices a tensor or layer that is changed or replaced, but no write to a tensor's `.data`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tensors = model, list(model.state_dict(keep_vars=True).values())
        self._holders = [held for module in model.modules() for held in (module._modules, module._parameters) if held]
        self._held, self._state = [held.copy() for held in self._holders], self._current_state()

    def _current_state(self) -> list[int]:
        return [*map(attrgetter("_version"), self._tensors), *map(Tensor.data_ptr, self._tensors)]

    def differs(self, model: nn.Module) -> bool:
        try:
            return model is not self._model or self._holders != self._held or self._current_state() != self._state
        except RuntimeError:  # Dicts compare the values of two tensors only if those are not the same object.
            return True
