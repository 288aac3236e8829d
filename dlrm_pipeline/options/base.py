"""Options as validated dataclasses."""

import dataclasses
import inspect
import math
import numbers
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from dlrm_pipeline.errors import PipelineError, suggestion

Function = TypeVar("Function", bound=Callable[..., Any])


def option(default: Any, description: str, group: str = "everyday", **rules: Any) -> Any:
    """Declare an option. Rules: `choices`, `least`, `above`, `most`, and `metavar` for --help."""
    return dataclasses.field(default=default, metadata={"help": description, "group": group, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    members = typing.get_args(field.type)
    return members[0] if type(None) in members else field.type


@dataclass(frozen=True, kw_only=True)
class Options:
    quiet: bool = option(False, "print nothing but warnings and errors", "output")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            object.__setattr__(self, field.name, field.default if value is None else _checked(field, value))

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise PipelineError(f"There is no option {name!r}. {suggestion(name, known)}")
        return cls(**keywords)

    def given(self, *names: str) -> list[str]:
        """The flags among `names` that differ from their defaults."""
        fields = [field for field in dataclasses.fields(self) if field.name in names]
        return [flag(field.name) for field in fields if getattr(self, field.name) != field.default]


def takes(options: type[Options]) -> Callable[[Function], Function]:
    """Spell out a function's `**keywords` in its signature and docstring, for `help` and completion."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        own = [entry for entry in signature.parameters.values() if entry.kind is not entry.VAR_KEYWORD]
        fields = [field for field in dataclasses.fields(options) if field.name not in signature.parameters]
        added = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default) for field in fields
        ]
        function.__signature__ = signature.replace(parameters=own + added)
        lines = [f"    {field.name}: {field.metadata['help']}" for field in fields]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return function

    return describe


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    kind, rules = value_type(field), field.metadata
    try:
        value = _converted(kind, value)
    except (TypeError, ValueError):
        wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
        raise PipelineError(f"{flag(field.name)} takes {wanted.get(kind, 'a list')}, not {value!r}.") from None
    if "choices" in rules and value not in rules["choices"]:
        raise PipelineError(f"{flag(field.name)} cannot be {value!r}. {suggestion(value, rules['choices'])}")
    for item in value if isinstance(value, tuple) else (value,):
        for rule, words, holds in _BOUNDS:
            if rule in rules and not holds(item, rules[rule]):
                raise PipelineError(f"{flag(field.name)} must be {words} {rules[rule]}, not {item}.")
    return value


_BOUNDS: list[tuple[str, str, Callable[[Any, Any], bool]]] = [
    ("least", "at least", lambda value, bound: value >= bound),
    ("above", "above", lambda value, bound: value > bound),
    ("most", "at most", lambda value, bound: value <= bound),
]


def _converted(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        return _sequence(typing.get_args(kind)[0], value)
    if kind is str:
        if not isinstance(value, str | os.PathLike | numbers.Real):
            raise TypeError(value)
        return str(value)
    if (kind is bool) != isinstance(value, bool):
        raise TypeError(value)
    converted = kind(value)
    if not math.isfinite(converted) or (not isinstance(value, str) and converted != value):
        raise ValueError(value)
    return converted


def _sequence(item_kind: type, value: Any) -> tuple[Any, ...]:
    """Lists come as `a,b`, as layer sizes `512-256`, as a mapping (`tags:8`) or as Python sequences."""
    if isinstance(value, Mapping):
        value = [f"{name}:{item}" for name, item in value.items()]
    elif isinstance(value, str):
        text = value.replace("-", ",") if item_kind is int else value
        value = [item.strip() for item in text.split(",") if item.strip()]
    elif isinstance(value, os.PathLike | int):
        value = [value]
    return tuple(_converted(item_kind, item) for item in value)
