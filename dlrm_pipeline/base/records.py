"""Dataclasses to JSON and back, with every value checked against its declared type.

A field's `metadata["key"]` gives its name in the JSON where that differs. A class with `to_json` and `from_json`
converts itself. Keys that no field declares are ignored, so that a later release can add some.
"""

import dataclasses
import json
import types
import typing
from typing import Any, TypeVar

Record = TypeVar("Record")


def to_json(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {_key(field): to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value


def from_json(kind: type[Record], content: Any) -> Record:
    """Raises ValueError, which names the key that is missing or of the wrong type."""
    return typing.cast(Record, _parse(kind, content, "the content"))


def toml_value(value: Any) -> str:
    """Text, a number, a truth value or a list of those. JSON writes them as TOML does, but for a bare DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("key", field.name))


def _parse(kind: Any, value: Any, place: str) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else _parse(members[0], value, place)
    if origin in (list, tuple):
        return origin(_parse(members[0], item, place) for item in _require(value, list, place))
    if origin is dict:
        return {key: _parse(members[1], item, key) for key, item in _require(value, dict, place).items()}
    if hasattr(kind, "from_json"):
        return kind.from_json(_require(value, dict, place))
    if dataclasses.is_dataclass(kind):
        return _parse_fields(kind, _require(value, dict, place))
    return _require(value, (float, int) if kind is float else kind, place)


def _parse_fields(kind: Any, content: dict[str, Any]) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if (key := _key(field)) in content:
            values[field.name] = _parse(field.type, content[key], key)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"the key {key} is missing")
    return kind(**values)


def _require(value: Any, kind: Any, place: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{place} has the wrong type")
    return value
