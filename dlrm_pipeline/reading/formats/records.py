"""Nested dicts as rows, whether they come from JSON or from Python: the key `b` under `a` is the column `a.b`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.errors import PipelineError

_MAX_DEPTH = 32


def flattened(found: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A list of objects gives a list for each of their keys, and a list of lists gives all their items."""
    for key, value in found.items():
        if isinstance(value, dict | list) and depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            lists: dict[str, list[Any]] = {}
            for item in value:
                for name, inner in flattened({key: item}, prefix, depth + 1):
                    lists.setdefault(name, []).extend(inner if isinstance(inner, list) else [inner])
            yield from lists.items()
        else:
            yield f"{prefix}{key}", value


def flat_rows(rows: Sequence[Mapping[Any, Any]], known: Sequence[Column]) -> Sequence[Mapping[Any, Any]]:
    """A known column below a key that the rows have is missing where they lack it, as under an object that is None."""
    values = list(chain.from_iterable(row.values() for row in rows))
    kinds = set(map(type, values))  # Several times faster than a test of each value, and this is on a request's path.
    if list in kinds:
        kinds |= {type(value[0]) for value in values if type(value) is list and value}
    has_objects = any(issubclass(kind, dict) for kind in kinds)
    keys = set().union(*rows) if any("." in column.name for column in known) else set()
    below = [column.name for column in known if column.name not in keys and column.name.partition(".")[0] in keys]
    if not has_objects and not below:
        return rows
    try:
        flat = [dict.fromkeys(below) | dict(flattened(row)) for row in rows]
    except ValueError as error:
        raise PipelineError(f"A row of the list cannot be read: {error}.") from error
    filled = {key for row in flat for key, value in row.items() if has_value(value)}
    names = column_keys({key: key in filled for row in flat for key in row})
    return [{name: row.get(name) for name in names} for row in flat]


def has_value(value: Any) -> bool:
    return value is not None and not (isinstance(value, list) and not value)


def column_keys(filled: Mapping[str, bool]) -> list[str]:
    """`filled` says whether each key ever has a value. A null in place of an object is no column of its own."""
    parents = {key[:end] for key in filled for end, mark in enumerate(key) if mark == "."}
    return [key for key in filled if filled[key] or key not in parents]
