"""Matching a schema's columns to those of an input. This depends on names alone, so it is done once for each set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from dlrm_pipeline.errors import PipelineError, listing, suggestion
from dlrm_pipeline.reading.source import FieldRequest
from dlrm_pipeline.schema import Column, Schema


@dataclass(frozen=True)
class ColumnRequest:
    """What to read from each input."""

    schema: Schema
    labelled: bool = True
    keep: tuple[str, ...] = ()
    """Columns to pass through as they are."""
    had_decimal_comma: bool = False
    """Whether the training rows had one. If so, 1.234 is ambiguous."""


@dataclass(frozen=True)
class Binding:
    """Where the wanted columns are among an input's. It never changes, so threads can share it."""

    names: tuple[str, ...]
    """The input's columns, under the schema's names if it has none of its own."""
    fields: dict[str, int]
    """The position of each wanted column."""
    derived: tuple[Column, ...]
    """The lists and times: they are read as text, and their keys are derived from that."""
    request: FieldRequest
    unused: tuple[str, ...]
    """The input's columns that the schema does not mention."""


def find_column(name: str, columns: Sequence[str]) -> int | None:
    """A column by its name, or failing that by its name in another case."""
    if name in columns:
        return columns.index(name)
    matches = [index for index, column in enumerate(columns) if column.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


@lru_cache(maxsize=256)
def bind_columns(wanted: ColumnRequest, columns: tuple[str, ...], named: bool) -> Binding:
    """The message of an error follows the input's name."""
    schema = wanted.schema
    names = columns if named else _names_by_position(schema, columns)
    numbers = [*schema.dense, *([schema.weight.name] if wanted.labelled and schema.weight else [])]
    keys = [column.name for column in (*schema.having("categorical"), *([schema.label] if wanted.labelled else []))]
    derived = tuple(schema.having("list", "time"))
    texts = [*(column.name for column in derived), *wanted.keep]
    fields = _find_all([*numbers, *keys, *texts], names, schema)
    request = FieldRequest(
        tuple(fields[name] for name in numbers),
        tuple(fields[name] for name in keys),
        tuple(fields[name] for name in texts),
        len(numbers) + schema.slot_count + len(wanted.keep) + 1,
    )
    known = [column.name for column in schema.columns]
    return Binding(names, fields, derived, request, tuple(name for name in names if find_column(name, known) is None))


def _names_by_position(schema: Schema, names: tuple[str, ...]) -> tuple[str, ...]:
    """An input with no header takes the schema's names, with or without the label."""
    unlabelled = [column for column in schema.columns if column.role != "label"]
    if all(column.name in names for column in unlabelled):
        return names
    index = names[:1] if names[0].startswith("Unnamed") and schema.columns[0].name != names[0] else ()
    for candidate in (schema.columns, unlabelled, schema.inputs):
        if len(index) + len(candidate) == len(names):
            return (*index, *(column.name for column in candidate))
    return names


def _find_all(wanted: list[str], names: tuple[str, ...], schema: Schema) -> dict[str, int]:
    fields = {name: field for name in wanted if (field := find_column(name, names)) is not None}
    if missing := [name for name in wanted if name not in fields]:
        others = [name for name in names if name not in wanted] or names
        what = "label column" if missing == [schema.label.name] else "column"
        hint = suggestion(missing[0], others).replace("Choose from", "It has")
        raise PipelineError(f"has no {what} {listing(missing)}. Add or rename it. {hint}")
    return fields
