"""Options as dataclass fields. One field gives a Python keyword, a flag, its help text and its checks."""

import dataclasses
import inspect
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from dlrm_pipeline.errors import PipelineError, suggestion

Function = TypeVar("Function", bound=Callable[..., Any])
# Numbers end up in int64 and float32 values.
_LIMITS = {int: 2**63 - 1, float: 1e30}


@dataclass(frozen=True)
class Option:
    """All that is declared about an option. `name`, `kind` and `default` come from its field."""

    help: str
    group: str = "everyday"
    """Its heading in --help."""
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    tags: tuple[str, ...] = ()
    """Marks that other code selects options by. The class that declares the option explains them."""
    repeatable: bool = False
    """Whether each use of the flag gives one entry, which commas do not split."""
    parse: Callable[[Any], Any] | None = None
    """Converts a value whose type is the option's own."""
    needs: tuple[str, Callable[[Any], bool]] | None = None
    """Without what the option has no effect: in words, and as a test of the other options."""
    name: str = ""
    kind: Any = None
    default: Any = None

    def convert(self, value: Any) -> Any:
        """A flag's text or a keyword's value as the declared type, within the declared bounds."""
        if self.parse:
            return self.parse(value)
        if self.repeatable and isinstance(value, str | numbers.Real):
            value = [value]
        elif self.repeatable and isinstance(value, Mapping):
            value = [f"{name}={item}" for name, item in value.items()]
        try:
            value = _convert(self.kind, value)
        except (TypeError, ValueError, OverflowError):
            wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
            raise PipelineError(f"{flag(self.name)} takes {wanted.get(self.kind, 'a list')}, not {value!r}.") from None
        if self.choices and value not in self.choices:
            raise PipelineError(f"{flag(self.name)} cannot be {value!r}. {suggestion(value, self.choices)}")
        for item in value if isinstance(value, tuple) else (value,):
            if type(item) in _LIMITS:
                self._check_bounds(item)
        return value

    def _check_bounds(self, value: float) -> None:
        most = _LIMITS[type(value)] if self.most is None else self.most
        if self.least is not None and not value >= self.least:
            raise PipelineError(f"{flag(self.name)} must be at least {self.least}, not {value}.")
        if self.above is not None and not value > self.above:
            raise PipelineError(f"{flag(self.name)} must be above {self.above}, not {value}.")
        if not value <= most:
            raise PipelineError(f"{flag(self.name)} must be at most {most}, not {value}.")


def option(default: Any, description: str, group: str = "everyday", **details: Any) -> Any:
    """Declare an option as a dataclass field. `details` are fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(description, group, **details)})


def options_of(owner: Any, tag: str | None = None) -> dict[str, Option]:
    """The options that a dataclass declares, or those of them with a tag."""
    declared = {}
    for field in dataclasses.fields(owner):
        if (details := field.metadata.get("option")) and (tag is None or tag in details.tags):
            members = typing.get_args(field.type)
            kind = members[0] if type(None) in members else field.type
            declared[field.name] = dataclasses.replace(details, name=field.name, kind=kind, default=field.default)
    return declared


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    quiet: bool = option(False, "print nothing but warnings and errors", "output")

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Every keyword that `parse` takes."""
        return options_of(cls)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Convert and check keywords. A value of None stands for the option's default."""
        return cls(**cls._convert(keywords))

    @classmethod
    def _convert(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        declared = cls.declared() if keywords else {}
        for name in keywords:
            if name not in declared:
                raise PipelineError(f"There is no option {name!r}. {suggestion(name, declared)}")
        return {name: declared[name].convert(value) for name, value in keywords.items() if value is not None}

    def changed_flags(self, *names: str) -> list[str]:
        """The flags among `names` whose values differ from their defaults."""
        declared = options_of(self)
        return [flag(name) for name in names if getattr(self, name) != declared[name].default]


def with_options(options: type[Options]) -> Callable[[Function], Function]:
    """Spell out a function's `**keywords` in its signature and docstring, for `help` and completion."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        explicit = [entry for entry in signature.parameters.values() if entry.kind is not entry.VAR_KEYWORD]
        added = [entry for name, entry in options.declared().items() if name not in signature.parameters]
        keywords = [inspect.Parameter(one.name, inspect.Parameter.KEYWORD_ONLY, default=one.default) for one in added]
        function.__signature__ = signature.replace(parameters=explicit + keywords)
        lines = [f"    {entry.name}: {entry.help}" for entry in added]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
        return function

    return describe


def _convert(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        return _convert_list(typing.get_args(kind)[0], value)
    if kind is str:
        if not isinstance(value, str | os.PathLike | numbers.Real):
            raise TypeError(value)
        os.fsencode(str(value))  # Text that no file name could hold raises here.
        return str(value)
    if (kind is bool) != isinstance(value, bool):
        raise TypeError(value)
    converted = kind(value)
    if not isinstance(value, str) and converted != value:
        raise ValueError(value)
    return converted


def _convert_list(item_kind: type, value: Any) -> tuple[Any, ...]:
    """Lists come as `a,b`, as layer sizes `512-256`, as a mapping (`tags:8`) or as Python sequences."""
    if isinstance(value, Mapping):
        value = [f"{name}:{item}" for name, item in value.items()]
    elif isinstance(value, str) and item_kind is int:
        # A dash between two digits separates sizes. Any other dash is a sign, which the bounds refuse.
        value = re.sub(r"(?<=\d)\s*-(?=\s*\d)", ",", value).replace(",", " ").split()
    elif isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    elif isinstance(value, os.PathLike | int):
        value = [value]
    return tuple(_convert(item_kind, item) for item in value)
