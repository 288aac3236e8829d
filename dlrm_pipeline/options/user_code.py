"""The options that take Python objects. A run folder holds no code, so a recipe records their names alone."""

from collections.abc import Mapping
from typing import Any

from dlrm_pipeline.errors import PipelineError

CUSTOM = "custom "
"""Begins the value of such an option in a recipe. The name of the class or function follows."""
MODULE_OPTIONS = ("model", "interaction")
CODE_OPTIONS = (*MODULE_OPTIONS, "loss")

UserCode = Mapping[str, Any]
"""The objects that the user gave, by their option."""


class CodeName(str):
    """A recorded name that brings its object along, so that a run's options can be both saved as text and reused."""

    __slots__ = ("code",)
    code: Any

    @classmethod
    def of(cls, name: str, code: Any) -> "CodeName":
        (named := cls(name)).code = code
        return named

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def pop_user_code(keywords: dict[str, Any]) -> UserCode:
    """Remove the user's objects from the keywords, where the options would expect names."""
    code = {}
    for name in CODE_OPTIONS:
        given = keywords.pop(name, None)
        given = given.code if isinstance(given, CodeName) else given
        if callable(given):
            code[name] = given
        elif str(given).startswith(CUSTOM):
            raise missing_code(name, given)
        elif name in MODULE_OPTIONS:
            keywords[name] = given
        elif given is not None:
            raise PipelineError(f"loss= takes a function of logits and labels, not {given!r}.")
    if code.keys() >= set(MODULE_OPTIONS):
        raise PipelineError("model= takes the place of the interaction too. Leave out interaction=.")
    return code


def missing_code(name: str, recorded: str) -> PipelineError:
    return PipelineError(
        f"This run has the {name} {recorded}, and files hold no code. In Python, pass the same one as {name}=."
        + (" export then makes a model that needs no code." if name in MODULE_OPTIONS else "")
    )


def loss_name(loss: Any) -> str:
    return CUSTOM + getattr(loss, "__name__", type(loss).__name__)
