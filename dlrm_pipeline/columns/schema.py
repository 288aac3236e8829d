"""The schema: a dataset's columns, the arrays that hold them, and the TOML file that describes them."""

import dataclasses
import math
import tomllib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any, TypeVar

from dlrm_pipeline import registry
from dlrm_pipeline.base.records import toml_value
from dlrm_pipeline.columns.column import MAX_COLUMNS, Column, Feature, Input, make_column
from dlrm_pipeline.columns.outcomes import OutcomeColumn
from dlrm_pipeline.errors import PipelineError, listing

Value = TypeVar("Value")

MISSING_ID, RARE_ID, FIRST_ID = 0, 1, 2

CRITEO_DENSE = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))


@dataclass(frozen=True)
class Outcome:
    """Something to predict: a label of 0 or 1, or a regression target."""

    name: str
    is_regression: bool = False
    given: str | None = None
    """The label without which it cannot occur. That label is an earlier outcome."""
    counts_clicks: bool = False
    """Whether each raw row is stored as a clicked and an unclicked row."""


@dataclass(frozen=True)
class ArraySpec:
    """One array of a split: the file `NAME.npy`, and the entry `NAME` of every batch."""

    dtype: str
    row_shape: tuple[int, ...] = ()
    columns: dict[str, slice] = dataclasses.field(default_factory=dict)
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
        for column in self.columns:
            column.check(self)
        if not self.dense and not self.features:
            raise PipelineError("No column is left to learn from. Name some with --dense or --categorical.")
        if self.counts_clicks and not self.weight:
            raise PipelineError(f"The label is a {self.label.form}, so the schema needs its impressions as the weight.")
        clocks = sorted(date.clock for date in self.having("time") if date.clock)
        if clocks != sorted(one.name for one in self.having("clock")):
            raise PipelineError("Each column with the role clock must be named as `clock` by exactly one time column.")
        wide = [column.name for column in self.numeric if not column.is_scalar]
        names = Counter([*self.dense, *wide, *(feature.name for feature in self.features)])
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
        labels = [outcome.name for outcome in self.outcomes if not outcome.is_regression]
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

    def column(self, name: str) -> Any:
        return next(column for column in self.columns if column.name == name)

    def role_of(self, name: str) -> str | None:
        return next((column.role for column in self.columns if column.name == name), None)

    def feature(self, name: str) -> Feature:
        return next(feature for feature in self.features if feature.name == name)

    def having(self, *roles: str) -> list[Any]:
        """The columns of these roles, each an instance of its role's class."""
        return [column for column in self.columns if column.role in roles]

    @cached_property
    def outcome_columns(self) -> tuple[Any, ...]:
        """The labels in their order, then the targets in theirs."""
        columns = (column for column in self.columns if isinstance(column, OutcomeColumn))
        return tuple(sorted(columns, key=lambda column: (column.role == "target", column.order)))

    @cached_property
    def outcomes(self) -> tuple[Outcome, ...]:
        """The array `labels` holds the first, and the array `outcomes` any others."""
        return tuple(
            Outcome(one.name, one.role == "target", one.given or None, one.form in ("count", "rate"))
            for one in self.outcome_columns
        )

    @property
    def label(self) -> Any:
        """The column of the first outcome."""
        return self.outcome_columns[0]

    @property
    def has_classes(self) -> bool:
        """Whether the first outcome tells clicked rows from unclicked ones."""
        return bool(self.label.role == "label")

    @property
    def task(self) -> registry.Task:
        return registry.TASKS[self.label.role]

    @property
    def weight(self) -> Column | None:
        return next(iter(self.having("weight")), None)

    @property
    def counts_clicks(self) -> bool:
        """Whether a raw row stands for many impressions. It is then stored as a clicked and an unclicked row."""
        return self.label.form in ("count", "rate")

    @cached_property
    def inputs(self) -> list[Input]:
        """The columns that the model reads."""
        return [column for column in self.columns if isinstance(column, Input)]

    @cached_property
    def numeric(self) -> list[Input]:
        """The columns of dense.npy: the single numbers, the others that the bottom MLP reads, and then the rest."""
        columns = (column for column in self.inputs if column.array == "dense")
        return sorted(columns, key=lambda column: (not column.is_scalar, not column.feeds_bottom))

    @cached_property
    def bottom_numbers(self) -> tuple[str, ...]:
        """The first of `dense`: those that the bottom MLP reads."""
        return self.dense[: sum(one.number_count for one in self.numeric if one.is_scalar or one.feeds_bottom)]

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.numeric if column.is_scalar)

    @cached_property
    def dense(self) -> tuple[str, ...]:
        """A name for each column of dense.npy."""
        wide = self.numeric[len(self.scalars) :]
        return (*self.scalars, *(f"{column.name}[{index}]" for column in wide for index in range(column.number_count)))

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        features = [feature for column in self.inputs for feature in column.features(self)]
        starts = accumulate((feature.length for feature in features), initial=0)
        return tuple(dataclasses.replace(one, start=start) for one, start in zip(features, starts, strict=False))

    @cached_property
    def array_slices(self) -> dict[str, tuple[str, slice]]:
        """For each column that has values of its own in an array, that array and its adjacent columns there."""
        places = {name: ("dense", slots) for name, slots in self.arrays["dense"].columns.items()}
        for name, features in groupby(self.features, lambda feature: feature.column):
            own = list(features)
            places[name] = "sparse", slice(own[0].start, own[-1].slots.stop)
        return {column.name: places[column.name] for column in self.inputs if column.name in places}

    @cached_property
    def event_time(self) -> str | None:
        """The time column that orders the rows, for the columns that are computed from earlier rows."""
        return next(filter(None, (column.event_time for column in self.inputs)), None)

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
        edges = pairwise(accumulate((column.number_count for column in self.numeric), initial=0))
        numbers = {column.name: slice(*pair) for column, pair in zip(self.numeric, edges, strict=True)}
        arrays = {
            "dense": ArraySpec("float32", (len(self.dense),), numbers),
            "sparse": ArraySpec(
                "int32", (self.slot_count,), {feature.name: feature.slots for feature in self.features}
            ),
            "labels": ArraySpec("float32" if self.outcomes[0].is_regression else "uint8"),
        }
        if len(self.outcomes) > 1:
            arrays["outcomes"] = ArraySpec("float32", (len(self.outcomes) - 1,))
        return arrays | ({"weights": ArraySpec("float32")} if self.weight else {})

    input_arrays = ("dense", "sparse")
    """The names of the arrays that the model reads."""

    def with_dependents(self, names: Collection[str]) -> frozenset[str]:
        """These columns or features, and all that are made from them. A date and its time of day go together."""
        found = set(names)
        for date in (date for date in self.having("time") if date.clock and found & {date.name, date.clock}):
            found |= {date.name, date.clock}
        found |= {column.name for column in self.inputs if found.intersection(column.sources)}
        return frozenset(found | {one.name for one in self.features if found & {one.column, one.vocabulary}})

    def per_slot(self, values: Sequence[Value]) -> list[Value]:
        """A value for each feature, repeated for each of its columns of sparse.npy."""
        return [value for feature, value in zip(self.features, values, strict=True) for _ in range(feature.length)]

    @property
    def reads_raw_rows(self) -> bool:
        """Whether raw rows can be encoded. They cannot if the raw values of a peer's arrays are unknown."""
        return not any(column.form in ("ids", "logged") for column in self.having("dense", "categorical"))

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {column.name: {"role": column.role, **column.settings()} for column in self.columns}

    @classmethod
    def from_json(cls, content: dict[str, dict[str, Any]]) -> "Schema":
        try:
            return cls(tuple(make_column(name, **settings) for name, settings in content.items()))
        except (TypeError, PipelineError) as error:
            raise ValueError(f"its schema is not valid: {error}") from error

    def to_toml(self) -> str:
        lines = [f"# Edit, then pass back with --schema. Roles: {', '.join(registry.ROLES)}.", "[columns]"]
        for name, settings in self.to_json().items():
            pairs = ", ".join(f"{key} = {toml_value(value)}" for key, value in settings.items())
            lines.append(f"{toml_value(name)} = {{ {pairs} }}")
        return "\n".join(lines) + "\n"


def read_columns(path: Path) -> list[Column]:
    """The columns of a schema file."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if set(content) != {"columns"}:
            raise ValueError("it must hold one table, [columns]")
        return [make_column(name, **settings) for name, settings in content["columns"].items()]
    except (OSError, ValueError, TypeError, AttributeError, PipelineError) as error:
        raise PipelineError(
            f"Cannot use the schema {path}: {str(error).rstrip('.')}. Start from a dataset's schema.toml."
        ) from error


def criteo_columns(dense_form: str = "raw", category_form: str = "text", modulo: int = 0) -> list[Column]:
    return [
        make_column("label", "label"),
        *(make_column(name, "dense", dense_form) for name in CRITEO_DENSE),
        *(make_column(name, "categorical", category_form, modulo=modulo) for name in CRITEO_CATEGORICAL),
    ]


def schema_of_inputs(columns: Sequence[Input]) -> Schema:
    """A schema with which to read these columns, and nothing else, from rows that have no labels."""
    label = make_column("_" * (1 + max(len(column.name) for column in columns)), "label")
    return Schema((label, *(column.alone() for column in columns)))
