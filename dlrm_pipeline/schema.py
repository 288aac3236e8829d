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
from typing import Any, TypeVar

from dlrm_pipeline.errors import PipelineError, listing, suggestion

Value = TypeVar("Value")

MISSING_ID, RARE_ID, FIRST_ID = 0, 1, 2
MAX_COLUMNS = 10_000
MAX_LIST_LENGTH = 1_000
# An item of a history brings along at most so many of the values of each of its attributes.
MAX_ATTRIBUTE_LENGTH = 8

# The forms that a column of each role can have in its source. The first is the default.
FORMS = {
    "label": ("", "values", "threshold", "count", "rate"),
    "target": ("raw", "amount", "amount-comma", "duration"),
    "dense": ("raw", "clipped", "logged", "amount", "amount-comma", "duration"),
    "vector": ("",),
    "categorical": ("text", "hex", "ids"),
    "list": ("auto", "|", ",", ";", " ", "^"),
    "history": ("auto", "|", ",", ";", " ", "^"),
    "text": ("",),
    "time": (
        *("iso", "day-first", "month-first", "year-first", "month-name", "web-server"),
        *("yymmddhh", "yyyymmdd", "compact", "short-compact", "epoch", "excel", "clock"),
    ),
    "clock": ("",),
    "weight": ("",),
    "ignore": ("",),
}
BRACKETS = ("[]", "{}", "()")
INPUT_ROLES = ("dense", "vector", "categorical", "list", "history", "text", "time", "clock")
OUTCOME_ROLES = ("label", "target")
LIST_ROLES = ("list", "history", "text")
ATTRIBUTE_ROLES = ("categorical", "list", "text")
# The roles that each further setting of a column applies to.
_SETTING_ROLES = {
    "missing": (*INPUT_ROLES, *OUTCOME_ROLES),
    "unit": ("dense", "target"),
    "width": ("vector",),
    "last": LIST_ROLES,
    "brackets": ("list", "history"),
    "clock": ("time",),
    "order": OUTCOME_ROLES,
    "given": OUTCOME_ROLES,
    "empty_means_no": ("label",),
    "item": ("history",),
    "attributes": ("history",),
    "per": ("history",),
    "time": ("history",),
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
    """What means a click, by the label's form: a value, `4,5` or `>=4`. None stands for the usual spellings of yes."""
    missing: tuple[str, ...] = ()
    """Further spellings of no value. In a list, the items to leave out."""
    unit: str = ""
    """The currency sign or unit that an amount may be written with."""
    width: int = 0
    """The count of numbers in a vector."""
    last: bool = False
    """Whether a list that is too long keeps its last items in place of its first."""
    brackets: str = BRACKETS[0]
    """What may enclose a list. Square brackets always may."""
    clock: str = ""
    """For a date, the column that holds its time of day."""
    order: int = 0
    """Its place among the labels, or among the targets."""
    given: str = ""
    """For an outcome that can only follow a label, that label."""
    empty_means_no: bool = False
    """For a label after the first, whose empty cells are otherwise unknown."""
    item: str = ""
    """For a history, the categorical column whose values it lists."""
    attributes: tuple[str, ...] = ()
    """For a history, the columns of side tables that each of its items brings along."""
    per: str = ""
    """For a history that is built from earlier rows, the column of the user."""
    time: str = ""
    """For such a history, the time column that tells which rows are earlier."""

    def __post_init__(self) -> None:
        if self.role not in FORMS:
            raise PipelineError(f"Column {self.name!r} has the role {self.role!r}. {suggestion(self.role, FORMS)}")
        forms = FORMS[self.role]
        object.__setattr__(self, "form", self.form or forms[0])
        for setting, example in (("missing", "?"), ("attributes", "brand")):
            if not isinstance(values := getattr(self, setting), list | tuple):
                raise PipelineError(f'Column {self.name!r} must have a list as `{setting}`, as in ["{example}"].')
            object.__setattr__(self, setting, tuple(map(str, values)))
        if self.form not in forms and self.role not in ("list", "history"):  # Any text can separate a list's items.
            raise PipelineError(f"Column {self.name!r} has the form {self.form!r}. {suggestion(self.form, forms)}")
        if not 1 <= self.max_length <= (MAX_LIST_LENGTH if self.role in LIST_ROLES else 1):
            raise PipelineError(
                f"Column {self.name!r} has a maximum length of {self.max_length:,}. Only lists and text have one, "
                f"and the limit is 1 to {MAX_LIST_LENGTH:,}."
            )
        self._check_settings()
        if self.role == "history":
            object.__setattr__(self, "last", True)

    def _check_settings(self) -> None:
        for setting, roles in _SETTING_ROLES.items():
            value, default = getattr(self, setting), getattr(Column, setting)
            if type(value) is not type(default) or (value != default and self.role not in roles):
                raise PipelineError(
                    f"Column {self.name!r} has the role {self.role}, and cannot have {setting} {value!r}."
                )
        if self.role == "vector" and not 1 <= self.width <= MAX_COLUMNS:
            raise PipelineError(
                f"The vector {self.name!r} needs a width from 1 to {MAX_COLUMNS:,}, not {self.width:,}."
            )
        if self.brackets not in BRACKETS:
            raise PipelineError(
                f"Column {self.name!r} has the brackets {self.brackets!r}. Choose from: {listing(BRACKETS)}."
            )
        if self.form in ("values", "threshold") and self.role == "label" and not self.positive:
            raise PipelineError(f"The label {self.name!r} has the form {self.form}, which needs `positive`.")

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The categorical features that this column gives."""
        if self.role == "time":
            return (f"{self.name}.hour", f"{self.name}.weekday")[: 1 if self.form == "clock" else 2]
        if self.role == "history":
            return (self.name, *(f"{self.name}.{attribute}" for attribute in self.attributes))
        return (self.name,) if self.role in ("categorical", *LIST_ROLES) else ()

    def settings(self) -> dict[str, Any]:
        """What differs from a plain column of this role."""
        plain = {field.name: field.default for field in dataclasses.fields(self)[2:]} | {"form": FORMS[self.role][0]}
        changed = {key: value for key, default in plain.items() if (value := getattr(self, key)) != default}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}


@dataclass(frozen=True)
class Feature:
    """The input of one embedding: `length` adjacent columns from `start`, of sparse.npy or, for a vector, dense.npy."""

    name: str
    start: int
    length: int
    vocabulary: str = ""
    """The feature whose vocabulary and table it uses: itself, unless it belongs to a history."""
    history: str = ""
    """The history that it belongs to. Each of that history's items then has an equal share of the slots, in order."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "vocabulary", self.vocabulary or self.name)

    @property
    def slots(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class History:
    """A list of earlier items, oldest first, and the row's own item that they are compared with."""

    items: Feature
    candidate: Feature
    attributes: tuple[tuple[Feature, Feature], ...]
    """For each attribute of the items, its feature in the history and that of the candidate."""
    per: str
    """The column of the user, if the history is built from earlier rows."""


@dataclass(frozen=True)
class Outcome:
    """Something to predict: a label of 0 or 1, or an amount."""

    name: str
    is_amount: bool = False
    given: str | None = None
    """The label without which it cannot occur. That label is an earlier outcome."""
    counts_clicks: bool = False
    """Whether each raw row is stored as a clicked and an unclicked row."""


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
        if not self.outcomes or len(self.having("weight")) > 1:
            raise PipelineError("A schema needs a label or target column, and at most one weight column.")
        self._check_outcomes()
        self._check_histories()
        if not self.dense and not self.features:
            raise PipelineError("No column is left to learn from. Name some with --dense or --categorical.")
        if self.counts_clicks and not self.weight:
            raise PipelineError(f"The label is a {self.label.form}, so the schema needs its impressions as the weight.")
        if sorted(date.clock for date in self.columns if date.clock) != sorted(
            one.name for one in self.having("clock")
        ):
            raise PipelineError("Each column with the role clock must be named as `clock` by exactly one time column.")
        names = Counter([*self.dense, *(feature.name for feature in (*self.vectors, *self.features))])
        if repeated := [name for name, count in names.items() if count > 1]:
            raise PipelineError(f"More than one column is named {listing(repeated)}. Rename one, or --ignore it.")
        if self.slot_count > MAX_COLUMNS:
            raise PipelineError(
                f"The lists and categories take {self.slot_count:,} ids a row, over the limit of "
                f"{MAX_COLUMNS:,}. Give shorter maximum lengths with --list or --history."
            )

    def _check_outcomes(self) -> None:
        counted = [column.name for column in self.having("label") if column.form in ("count", "rate")]
        if counted and len(self.outcomes) > 1:
            raise PipelineError(
                f"The label {counted[0]} counts the clicks of many impressions, which does not tell what else "
                "happened in the clicked ones. Predict it alone, or give a row for each impression."
            )
        labels = [outcome.name for outcome in self.outcomes if not outcome.is_amount]
        for index, outcome in enumerate(self.outcomes):
            if outcome.given is None or outcome.given in labels[:index]:
                continue
            if outcome.given == outcome.name:
                problem = "itself. Name the label that comes before it"
            elif outcome.given in labels:
                problem = f"{outcome.given}, a later label. Name {outcome.given} before {outcome.name} in --label"
            else:
                problem = f"{outcome.given}, which is not a label. Add it to --label"
            raise PipelineError(f"The outcome {outcome.name} cannot be given {problem}.")

    def _check_histories(self) -> None:
        roles = {column.name: column.role for column in self.columns}
        for history in self.having("history"):
            if roles.get(history.item) != "categorical":
                raise PipelineError(
                    f"The history {history.name} needs a categorical column as its item, and {history.item!r} is "
                    "none. Name it with --categorical."
                )
            if history.per and roles.get(history.per) != "categorical":
                raise PipelineError(
                    f"The history {history.name} needs a categorical column as its user, and {history.per!r} is "
                    "none. Name it with --categorical."
                )
            if history.per and (roles.get(history.time) != "time" or self.outcomes[0].is_amount):
                raise PipelineError(
                    f"The history {history.name} is built from each user's earlier clicks, so it needs a label and "
                    "one time column. Name them with --label and --time."
                )
            if unfit := [name for name in history.attributes if roles.get(name) not in ATTRIBUTE_ROLES]:
                raise PipelineError(
                    f"The attributes of the history {history.name} must be categories, lists or text, unlike "
                    f"{listing(unfit)}. Remove those from its `attributes`."
                )

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    def having(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    @cached_property
    def outcome_columns(self) -> tuple[Column, ...]:
        """The labels in their order, then the targets in theirs."""
        return tuple(sorted(self.having(*OUTCOME_ROLES), key=lambda column: (column.role == "target", column.order)))

    @cached_property
    def outcomes(self) -> tuple[Outcome, ...]:
        """The array `labels` holds the first, and the array `outcomes` any others."""
        return tuple(
            Outcome(one.name, one.role == "target", one.given or None, one.form in ("count", "rate"))
            for one in self.outcome_columns
        )

    @property
    def label(self) -> Column:
        """The column of the first outcome."""
        return self.outcome_columns[0]

    @property
    def weight(self) -> Column | None:
        return next(iter(self.having("weight")), None)

    @property
    def counts_clicks(self) -> bool:
        """Whether a raw row stands for many impressions. It is then stored as a clicked and an unclicked row."""
        return self.label.form in ("count", "rate")

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        """The numeric columns, which are the first of dense.npy."""
        return tuple(column.name for column in self.having("dense"))

    @cached_property
    def vectors(self) -> tuple[Feature, ...]:
        """The vector columns, which follow the scalars in dense.npy."""
        vectors, start = [], len(self.scalars)
        for column in self.having("vector"):
            vectors.append(Feature(column.name, start, column.width))
            start += column.width
        return tuple(vectors)

    @cached_property
    def dense(self) -> tuple[str, ...]:
        """A name for each column of dense.npy."""
        parts = (f"{vector.name}[{index}]" for vector in self.vectors for index in range(vector.length))
        return (*self.scalars, *parts)

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        features, start = [], 0
        for column in self.columns:
            for index, name in enumerate(column.feature_names):
                feature = Feature(name, start, column.max_length)
                if column.role == "history":
                    shared = self.column((column.item, *column.attributes)[index])
                    length = column.max_length * min(shared.max_length, MAX_ATTRIBUTE_LENGTH)
                    feature = Feature(name, start, length, shared.name, column.name)
                features.append(feature)
                start += feature.length
        return tuple(features)

    @cached_property
    def histories(self) -> tuple[History, ...]:
        features = {feature.name: feature for feature in self.features}
        return tuple(
            History(
                features[column.name],
                features[column.item],
                tuple((features[f"{column.name}.{name}"], features[name]) for name in column.attributes),
                column.per,
            )
            for column in self.having("history")
        )

    @property
    def history_time(self) -> str | None:
        """The time column that orders the rows for the histories that are built from them."""
        return next((column.time for column in self.columns if column.per), None)

    @cached_property
    def slot_count(self) -> int:
        return sum(feature.length for feature in self.features)

    @property
    def slot_vocabularies(self) -> list[str]:
        """For each column of sparse.npy, the feature whose ids it holds."""
        return self.per_slot([feature.vocabulary for feature in self.features])

    @cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """The arrays that hold these columns. Storage, loading, training and export all follow this."""
        numbers = {name: slice(index, index + 1) for index, name in enumerate(self.scalars)}
        numbers |= {vector.name: vector.slots for vector in self.vectors}
        arrays = {
            "dense": ArraySpec("float32", (len(self.dense),), numbers),
            "sparse": ArraySpec(
                "int32", (self.slot_count,), {feature.name: feature.slots for feature in self.features}
            ),
            "labels": ArraySpec("float32" if self.outcomes[0].is_amount else "uint8"),
        }
        if len(self.outcomes) > 1:
            arrays["outcomes"] = ArraySpec("float32", (len(self.outcomes) - 1,))
        return arrays | ({"weights": ArraySpec("float32")} if self.weight else {})

    @cached_property
    def input_arrays(self) -> tuple[str, ...]:
        """The names of the arrays that the model reads."""
        return tuple(name for name, spec in self.arrays.items() if spec.columns is not None)

    def per_slot(self, values: Sequence[Value]) -> list[Value]:
        """A value for each feature, repeated for each of its columns of sparse.npy."""
        return [value for feature, value in zip(self.features, values, strict=True) for _ in range(feature.length)]

    @property
    def inputs(self) -> list[Column]:
        """The columns that the model reads."""
        return self.having(*INPUT_ROLES)

    @property
    def reads_raw_rows(self) -> bool:
        """False for a peer's arrays whose raw values cannot be recovered."""
        return not any(column.form in ("ids", "logged") for column in self.having("dense", "categorical"))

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


def _toml_value(value: str | int | list[str]) -> str:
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
