"""Matching a schema's columns to those of an input. This depends on names alone, so it is done once for each set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from dlrm_pipeline.columns.column import Column, Input
from dlrm_pipeline.columns.outcomes import OutcomeColumn
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import AbsentColumns, listing, suggestion
from dlrm_pipeline.reading.header import bare_name
from dlrm_pipeline.reading.source import FieldRequest


@dataclass(frozen=True)
class ColumnRequest:
    """What to read from each input."""

    schema: Schema
    labelled: bool = True
    keep: tuple[str, ...] = ()
    """Columns to pass through as they are."""
    had_decimal_comma: bool = False
    """Whether the training rows had one. If so, 1.234 is ambiguous."""
    compose_accents: bool = False
    """Whether text is put in Unicode's form NFC before its key is made."""
    needs_all_outcomes: bool = True
    """If not, an outcome after the first may be absent, and is then empty."""
    time: str | None = None
    """The time column whose seconds are wanted too."""
    group: str | None = None
    """A column of any role whose keys are wanted too."""
    added_cells: int = 0
    """About how many more cells each row will get later. Blocks then have fewer rows."""
    optional: frozenset[str] = frozenset()
    """The inputs that are read as missing if they are absent."""
    skipped: frozenset[str] = frozenset()
    """Those that are read as missing in any case."""


@dataclass(frozen=True)
class Binding:
    """Where the wanted columns are among an input's. It never changes, so threads can share it."""

    names: tuple[str, ...]
    """The input's columns, under the schema's names if it has none of its own."""
    fields: dict[str, int]
    """The position of each wanted column."""
    parsed: tuple[Column, ...]
    """The inputs and outcomes that are read as text, and whose numbers or keys are parsed from that."""
    scanned: tuple[Input, ...]
    """The inputs whose numbers or keys the scanner gives."""
    request: FieldRequest
    """Its numbers end with any weight, and its keys with the labels that are read so.

    Its texts are the parsed columns, any group, and then the columns to keep.
    """
    number_fields: tuple[int, ...]
    """The fields whose numbers have the source's decimal mark, whether they are read as numbers or as text."""
    unused: tuple[str, ...]
    """The input's columns that the schema does not mention."""
    blank: frozenset[str]
    """The inputs that are not read, and so have no value in any row."""


def find_column(name: str, columns: Sequence[str]) -> int | None:
    """A column by its name, or else as we write it for spreadsheets, without RecBole's type, or in another case."""
    for spelling in (name, f"'{name}", bare_name(name)):
        if spelling in columns:
            return columns.index(spelling)
    matches = [index for index, column in enumerate(columns) if column.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def spelled_as(name: str, columns: Sequence[str]) -> str:
    """The name as it is among `columns`, if it is there."""
    return name if (index := find_column(name, columns)) is None else columns[index]


@lru_cache(maxsize=256)
def bind_columns(wanted: ColumnRequest, columns: tuple[str, ...], named: bool) -> Binding:
    """The message of an error follows the input's name."""
    schema = wanted.schema
    names = columns if named else names_by_position(schema.columns, columns)
    blank = schema.with_dependents(wanted.skipped | {one for one in wanted.optional if find_column(one, names) is None})
    # The numbers are asked for in the order of dense.npy, which is not always that of the schema's columns.
    in_order = (*schema.numeric, *(one for one in schema.inputs if one.array != "dense"))
    inputs = [one for one in in_order if one.name not in blank]
    inputs = [one for one in inputs if not one.is_computed or find_column(one.name, names) is not None]
    outcomes = tuple(one for one in schema.outcome_columns if wanted.labelled and not one.is_computed)
    if not wanted.needs_all_outcomes:
        outcomes = (*outcomes[:1], *(one for one in outcomes[1:] if find_column(one.name, names) is not None))
    scanned = tuple(column for column in inputs if column.is_scanned)
    parsed = (*(one for one in inputs if not one.is_scanned), *(one for one in outcomes if not is_read_as_key(one)))
    numbers, keys = ([column.name for column in scanned if column.array == array] for array in schema.input_arrays)
    numbers += [schema.weight.name] if wanted.labelled and schema.weight else []
    keys += [column.name for column in outcomes if is_read_as_key(column)]
    raw = [*filter(None, [wanted.group]), *wanted.keep]
    texts = [*(column.name for column in parsed), *raw]
    fields = _find_all([*numbers, *keys, *texts], names, schema)
    request = FieldRequest(
        tuple(fields[name] for name in numbers),
        tuple(fields[name] for name in keys),
        tuple(fields[name] for name in texts),
        len(schema.dense)
        + bool(wanted.labelled and schema.weight)
        + schema.slot_count
        + len(raw)
        + wanted.added_cells
        + 1,
        wanted.compose_accents,
    )
    known = {find_column(column.name, names) for column in schema.columns}
    unused = tuple(name for field, name in enumerate(names) if field not in known)
    numbers += [one.name for one in parsed if one.role in ("dense", "label", "target") and "amount" not in one.form]
    return Binding(names, fields, parsed, scanned, request, tuple(fields[name] for name in numbers), unused, blank)


def names_by_position(known: Sequence[Column], names: tuple[str, ...]) -> tuple[str, ...]:
    """An input with no header takes the names of the known columns, with or without the outcomes."""
    columns = [column for column in known if not column.is_computed]
    unlabelled = [column for column in columns if not isinstance(column, OutcomeColumn)]
    if all(column.name in names for column in unlabelled):
        return names
    index = names[:1] if names[0].startswith("Unnamed") and columns[0].name != names[0] else ()
    for candidate in (columns, unlabelled, [column for column in columns if isinstance(column, Input)]):
        if len(index) + len(candidate) == len(names):
            return (*index, *(column.name for column in candidate))
    return names


def _find_all(wanted: list[str], names: tuple[str, ...], schema: Schema) -> dict[str, int]:
    fields = {name: field for name in wanted if (field := find_column(name, names)) is not None}
    if missing := [name for name in dict.fromkeys(wanted) if name not in fields]:
        others = [name for name in names if name not in wanted] or names
        what = next((f"{one.role} column" for one in schema.outcome_columns if missing == [one.name]), "column")
        hint = suggestion(missing[0], others, lead="Its columns include")
        remedy = "Add or rename it" + (", or name a table of clicks with --clicks" if what == "label column" else "")
        raise AbsentColumns(f"has no {what} {listing(missing)}. {remedy}. {hint}", missing)
    return fields


def is_read_as_key(label: Column) -> bool:
    """A label is read as a key or, where it is a number, as text."""
    return label.role == "label" and label.form in ("", "values")
