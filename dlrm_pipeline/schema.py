"""Columns and their roles, the arrays that hold them, and the TOML file that describes them."""

import dataclasses
import json
import math
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dlrm_pipeline.errors import PipelineError, listing, suggestion

MISSING_ID, RARE_ID, FIRST_ID = 0, 1, 2
MAX_COLUMNS = 10_000
MAX_LIST_LENGTH = 1_000

# The forms that a column of each role can have in its source. The first is the default.
FORMS = {
    "label": ("",),
    "dense": ("raw", "clipped", "logged"),
    "categorical": ("text", "hex", "ids"),
    "list": ("auto", "|", ",", ";", " ", "^"),
    "time": ("iso", "day-first", "month-first", "yymmddhh", "yyyymmdd", "epoch"),
    "weight": ("",),
    "ignore": ("",),
}
CRITEO_DENSE = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))


@dataclass(frozen=True)
class Column:
    name: str
    role: str
    form: str = ""
    max_length: int = 1
    modulo: int = 0
    positive: str | None = None
    """For a label with two values of its own. None stands for the usual spellings of yes and no."""

    def __post_init__(self) -> None:
        if self.role not in FORMS:
            raise PipelineError(f"Column {self.name!r} has the role {self.role!r}. {suggestion(self.role, FORMS)}")
        forms = FORMS[self.role]
        object.__setattr__(self, "form", self.form or forms[0])
        if self.form not in forms:
            raise PipelineError(f"Column {self.name!r} has the form {self.form!r}. {suggestion(self.form, forms)}")
        if not 1 <= self.max_length <= (MAX_LIST_LENGTH if self.role == "list" else 1):
            raise PipelineError(
                f"Column {self.name!r} has a maximum length of {self.max_length:,}. Only a list has one, and "
                f"the limit is 1 to {MAX_LIST_LENGTH:,}."
            )

    def settings(self) -> dict[str, Any]:
        """What differs from a plain column of this role."""
        plain = dataclasses.asdict(Column(self.name, self.role))
        return {key: value for key, value in dataclasses.asdict(self).items() if value != plain[key]}


@dataclass(frozen=True)
class Feature:
    """One embedding table's input: `length` adjacent columns of sparse.npy, from `start`."""

    name: str
    start: int
    length: int

    @property
    def slots(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class ArraySpec:
    """One array of a split: the file `NAME.npy`, and the entry `NAME` of every batch."""

    dtype: str
    row_shape: tuple[int, ...] = ()
    columns: dict[str, slice] | None = None
    """For an input of the model, which of the array's columns belong to each named feature."""

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        if len(self.having("label")) != 1 or len(self.having("weight")) > 1:
            raise PipelineError("A schema needs exactly one label column, and at most one weight column.")
        if not self.dense and not self.features:
            raise PipelineError("No column is left to learn from. Name some with --dense or --categorical.")
        names = Counter([*self.dense, *(feature.name for feature in self.features)])
        if repeated := [name for name, count in names.items() if count > 1]:
            raise PipelineError(f"More than one column is named {listing(repeated)}. Rename one, or --ignore it.")
        if self.slot_count > MAX_COLUMNS:
            raise PipelineError(
                f"The lists and categories take {self.slot_count:,} ids a row, over the limit of "
                f"{MAX_COLUMNS:,}. Give shorter maximum lengths with --list."
            )

    def having(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    @property
    def label(self) -> Column:
        return self.having("label")[0]

    @property
    def weight(self) -> Column | None:
        return next(iter(self.having("weight")), None)

    @cached_property
    def dense(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.having("dense"))

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        features, start = [], 0
        for column in self.having("categorical", "list", "time"):
            for suffix in (".hour", ".weekday") if column.role == "time" else ("",):
                features.append(Feature(column.name + suffix, start, column.max_length))
                start += column.max_length
        return tuple(features)

    @cached_property
    def slot_count(self) -> int:
        return sum(feature.length for feature in self.features)

    @cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """The arrays that hold these columns. Storage, loading, training and export all follow this."""
        numbers = {name: slice(index, index + 1) for index, name in enumerate(self.dense)}
        arrays = {
            "dense": ArraySpec("float32", (len(numbers),), numbers),
            "sparse": ArraySpec(
                "int32", (self.slot_count,), {feature.name: feature.slots for feature in self.features}
            ),
            "labels": ArraySpec("uint8"),
        }
        return arrays | ({"weights": ArraySpec("float32")} if self.weight else {})

    @cached_property
    def input_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that the model reads."""
        return tuple(name for name, spec in self.arrays.items() if spec.columns is not None)

    def per_slot(self, values: Sequence[int]) -> list[int]:
        """A value for each feature, repeated for each of its columns of sparse.npy."""
        return [value for feature, value in zip(self.features, values, strict=True) for _ in range(feature.length)]

    @property
    def inputs(self) -> list[Column]:
        """The columns that the model reads."""
        return self.having("dense", "categorical", "list", "time")

    @property
    def reads_raw_rows(self) -> bool:
        """False for a peer's arrays whose raw values cannot be recovered."""
        return not any(column.form in ("ids", "logged") for column in self.columns)

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {column.name: {"role": column.role, **column.settings()} for column in self.columns}

    @classmethod
    def from_json(cls, content: dict[str, dict[str, Any]]) -> "Schema":
        try:
            return cls(tuple(Column(name, **settings) for name, settings in content.items()))
        except (TypeError, PipelineError) as error:
            raise ValueError(f"its schema is not valid: {error}") from error

    def to_toml(self) -> str:
        lines = [f"# Edit, then pass back with --schema. Roles: {', '.join(FORMS)}.", "[columns]"]
        for name, settings in self.to_json().items():
            pairs = ", ".join(f"{key} = {_toml_value(value)}" for key, value in settings.items())
            lines.append(f"{_toml_value(name)} = {{ {pairs} }}")
        return "\n".join(lines) + "\n"


def _toml_value(value: str | int) -> str:
    # JSON's escapes are TOML's, except that TOML also forbids a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_columns(path: Path) -> list[Column]:
    """The columns of a schema file."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if set(content) != {"columns"}:
            raise ValueError("it must hold one table, [columns]")
        columns = [Column(name, **settings) for name, settings in content["columns"].items()]
    except (OSError, ValueError, TypeError, AttributeError, PipelineError) as error:
        raise PipelineError(
            f"Cannot use the schema {path}: {str(error).rstrip('.')}. Start from a dataset's schema.toml."
        ) from error
    return [
        column if column.positive is None else dataclasses.replace(column, positive=str(column.positive))
        for column in columns
    ]


def criteo_columns(dense_form: str = "raw", category_form: str = "text", modulo: int = 0) -> list[Column]:
    return [
        Column("label", "label"),
        *(Column(name, "dense", dense_form) for name in CRITEO_DENSE),
        *(Column(name, "categorical", category_form, modulo=modulo) for name in CRITEO_CATEGORICAL),
    ]
