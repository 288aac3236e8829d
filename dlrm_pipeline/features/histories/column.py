"""The role `history`: a list of earlier values of another column, oldest first."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.durations import parse_duration
from dlrm_pipeline.columns.column import Columns, Feature, TextCells
from dlrm_pipeline.columns.guessing import Values
from dlrm_pipeline.columns.lists import Items, List, item_slots
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError, listing

# An item of a history brings along at most so many of the values of each of its attributes.
MAX_ATTRIBUTE_LENGTH = 8
ATTRIBUTE_ROLES = ("categorical", "list", "text")


@dataclass(frozen=True)
class History(List):
    """A list of earlier items. Its first feature holds the items, and each further one an attribute of them."""

    item: str = ""
    """The categorical column whose values it lists."""
    attributes: tuple[str, ...] = ()
    """The columns of side tables that each of its items brings along."""
    per: str = ""
    """If it is built from earlier rows, the column of the user."""
    time: str = ""
    """If it is built from earlier rows, the time column that tells which rows are earlier.

    One that `keeps_all` may have none, and then goes by the order of the rows.
    """
    delay: str = ""
    """If it is built from earlier rows, by how much they must be earlier."""
    keeps_all: bool = False
    """If it is built from earlier rows, whether all events are saved, and not only each user's last."""

    role = "history"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "last", True)

    @classmethod
    def guess(cls, values: Values) -> None:
        return None

    @classmethod
    def parse_flag(cls, entry: str) -> None:
        """`HistoryPreprocessing` takes --history, since a history depends on other columns."""

    def check(self, schema: Columns) -> None:
        for part, name in {"item": self.item, **({"user": self.per} if self.per else {})}.items():
            if schema.role_of(name) != "categorical":
                raise PipelineError(
                    f"The history {self.name} needs a categorical column as its {part}, and {name!r} is none. Name it "
                    "with --categorical."
                )
        has_order = schema.role_of(self.time) == "time" or (self.keeps_all and not self.time)
        if self.per and (not has_order or schema.label.role == "target"):
            raise PipelineError(
                f"The history {self.name} is built from each user's earlier clicks, so it needs a label and one time "
                "column. Name them with --label and --time."
            )
        if unfit := [name for name in self.attributes if schema.role_of(name) not in ATTRIBUTE_ROLES]:
            raise PipelineError(
                f"The attributes of the history {self.name} must be categories, lists or text, unlike "
                f"{listing(unfit)}. Remove those from its `attributes`."
            )

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        in_words = ("per", "time", "attributes", "keeps_all")
        settings = {key: value for key, value in self.settings().items() if key not in in_words}
        notes = [f"built for each {self.per} by {self.time or 'the order of the rows'}"] if self.per else []
        return settings, notes + ([f"with {listing(self.attributes, 6)}"] if self.attributes else [])

    @property
    def is_computed(self) -> bool:
        return bool(self.per)

    @property
    def event_time(self) -> str | None:
        return self.time if self.per and self.time else None

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.item, self.per, self.time) if self.per else (self.item,)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return (self.name, *(f"{self.name}.{attribute}" for attribute in self.attributes))

    def features(self, schema: Columns) -> list[Feature]:
        owners = (schema.column(name).features(schema)[0] for name in (self.item, *self.attributes))
        return [
            Feature(name, self.max_length * min(owner.length, MAX_ATTRIBUTE_LENGTH), owner.name, self.name)
            for name, owner in zip(self.feature_names, owners, strict=True)
        ]

    def parse(self, cells: TextCells, schema: Columns) -> np.ndarray:
        """The slots of the items' attributes stay empty here, as do those of a history that is not given."""
        keys = np.zeros((sum(feature.length for feature in self.features(schema)), cells.rows), np.uint64)
        if self.name in cells.texts:
            items, _, cells.key_text[self.name] = item_slots(cells.texts[self.name], self, cells.compose_accents)
            keys[: self.max_length] = items
        return keys

    def alone(self) -> "History":
        return _ItemsAlone(self.name, self.form, self.missing, self.max_length, brackets=self.brackets)


class _ItemsAlone(History):
    """The items of a history, without the columns that the history depends on."""

    def check(self, schema: Columns) -> None:
        """There is nothing that it needs."""

    def features(self, schema: Columns) -> list[Feature]:
        return Items.features(self, schema)


class HistoryFeatures(NamedTuple):
    """The features of a history, and those of the row's own item, which the history is compared with."""

    items: Feature
    candidate: Feature
    attributes: tuple[tuple[Feature, Feature], ...]
    """For each attribute of the items, its feature in the history and that of the candidate."""
    per: str
    delay: int
    """In seconds."""
    keeps_all: bool


def histories_of(schema: Schema) -> list[HistoryFeatures]:
    return [
        HistoryFeatures(
            schema.feature(column.name),
            schema.feature(column.item),
            tuple((schema.feature(f"{column.name}.{name}"), schema.feature(name)) for name in column.attributes),
            column.per,
            parse_duration(column.delay or "0", column.name),
            column.keeps_all,
        )
        for column in schema.having("history")
    ]
