"""`Column`, whose subclasses are the roles that a column can have.

A role's class is all that the pipeline knows of it. Its fields are the settings that are saved with it. It says how the
role is recognised, which numbers or ids a cell gives, and how they are parsed. Numbers then go through the bottom MLP,
and ids get a vocabulary and an embedding table.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.cells.key_text import KeyText
from dlrm_pipeline.cells.numbers import with_nulls
from dlrm_pipeline.columns.guessing import Values
from dlrm_pipeline.errors import PipelineError, listing, suggestion, typed

MAX_COLUMNS = 10_000
BAD_CELL_REMEDY = "Correct it, or name it with --missing when preprocessing"
# A schema may keep these for a column whose role has no use for them, as when a label is changed to `ignore`.
_SETTINGS_LEFT_BEHIND = ("positive", "modulo")
# A column of any role may state these default values.
_IDLE_SETTINGS: Any = (("max_length", 1), ("missing", []), ("last", False), ("unit", ""), ("brackets", "[]"))


class Guess(NamedTuple):
    """A column with the role that was chosen for it."""

    column: Any
    reason: str
    doubt: str = ""
    """A warning that names the column and the flag for the other reading."""

    def with_settings(self, **settings: Any) -> "Guess":
        return self._replace(column=dataclasses.replace(self.column, **settings))


class Flag(NamedTuple):
    """One column that a flag names, with the settings that the flag gives it."""

    name: str
    option: str
    form: str = ""
    max_length: int = 1
    last: bool = False

    @property
    def role(self) -> str:
        return "weight" if self.option == "impressions" else self.option


@dataclass(frozen=True)
class Feature:
    """The input of one embedding: `length` adjacent columns of sparse.npy, from `start` on."""

    name: str
    length: int
    vocabulary: str
    """The feature whose vocabulary and table it uses. For most features, that is the feature itself."""
    column: str
    start: int = 0

    @property
    def is_borrowing(self) -> bool:
        """Whether it uses the vocabulary of another feature. A `NetworkPart` then says what becomes of its vectors."""
        return self.vocabulary != self.name

    @property
    def slots(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass
class TextCells:
    """The columns of a block of rows that are read as text, and what parsing them finds."""

    rows: int
    texts: dict[str, Any]
    """An Arrow array for each column, by its name."""
    marks_of: Callable[[str], tuple[str, bool]]
    """Gives a column's decimal mark, and whether the other mark groups its thousands."""
    is_decimal_given: bool
    compose_accents: bool
    reject: Callable[[str, np.ndarray, str, str], None]
    """Takes a column's name, a mask of the rows whose cell is bad, words that follow the value, and the remedy."""
    notes: Counter[str]
    """Counts for warnings, keyed by the text that follows the count."""
    seconds: dict[str, np.ndarray] = field(default_factory=dict)
    """The seconds since 1970 of each time column."""
    key_text: dict[str, KeyText] = field(default_factory=dict)
    """The text behind the keys of each column, which the vocabulary keeps for long values."""

    def values(self, name: str, missing: tuple[str, ...]) -> tuple[Any, Any]:
        """An Arrow array of a column's values, with null for those in `missing`, and an index from rows to them."""
        from dlrm_pipeline.cells import arrow  # Plain text files are read without Arrow, which is slow to import.

        values, by_row = arrow.values_and_rows(self.texts[name])
        return with_nulls(values, missing), by_row


class Columns(Protocol):
    """What a column may ask of the schema that it is in."""

    def column(self, name: str) -> Any: ...
    def role_of(self, name: str) -> str | None: ...
    def having(self, *roles: str) -> list[Any]: ...

    @property
    def label(self) -> Any: ...


@dataclass(frozen=True)
class Column:
    name: str
    form: str = ""
    """How the cells are written. The default is the first of `forms`."""

    role: ClassVar[str]
    forms: ClassVar[tuple[str, ...]] = ("",)
    takes_any_form: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "form", self.form or self.forms[0])
        if self.form not in self.forms and not self.takes_any_form:
            raise PipelineError(f"Column {self.name!r} has the form {self.form!r}. {suggestion(self.form, self.forms)}")
        for setting in dataclasses.fields(self)[2:]:
            value, default = getattr(self, setting.name), setting.default
            if isinstance(default, tuple):
                if not isinstance(value, list | tuple):
                    raise PipelineError(f'Column {self.name!r} must have a list as `{setting.name}`, as in ["a"].')
                object.__setattr__(self, setting.name, tuple(map(str, value)))
            elif default is not None and type(value) is not type(default):
                raise _unfit_setting(self.name, self.role, setting.name, value)

    @classmethod
    def guess(cls, values: Values) -> Guess | None:
        """Take a column whose sampled values look like this role, or turn it down."""
        return None

    @classmethod
    def parse_flag(cls, entry: str) -> Flag | None:
        """One entry of the option that has the role's name. None leaves that option to a `PreprocessingFeature`."""
        return Flag(entry, cls.role)

    @classmethod
    def from_flag(cls, flag: Flag, sample: Callable[[], Values]) -> Guess:
        """The column that a flag names. What the flag does not say may be taken from a sample of the values."""
        return Guess(cls(flag.name), f"--{flag.option}")

    def check(self, schema: "Columns") -> None:
        """Raise a `PipelineError` unless the other columns are as this one needs them."""

    @property
    def is_computed(self) -> bool:
        """Whether it is worked out from other rows, so that an input need not have it."""
        return False

    def settings(self) -> dict[str, Any]:
        """What differs from a plain column of this role."""
        plain = {"form": self.forms[0]} | {one.name: one.default for one in dataclasses.fields(self)[2:]}
        changed = {key: value for key, default in plain.items() if (value := getattr(self, key)) != default}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        """The settings that the table of roles lists for this column, and any that are better put in words."""
        return {key: value for key, value in self.settings().items() if key != "order"}, []


@dataclass(frozen=True)
class Ignored(Column):
    role = "ignore"


@dataclass(frozen=True)
class Input(Column):
    """A column that the model reads. By default, each cell gives the key of one category."""

    missing: tuple[str, ...] = ()
    """Further spellings of no value. In a list, the items to leave out."""

    array: ClassVar[str] = "sparse"
    """Where its values are stored: `sparse` for ids, `dense` for numbers, or nowhere if this is empty."""
    is_scalar: ClassVar[bool] = False
    """Whether it is a single number, which the bottom MLP reads."""
    feeds_bottom: ClassVar[bool] = False
    """Whether it is several numbers that the bottom MLP reads. Unlike a scalar, they get no embeddings."""
    is_optional: ClassVar[bool] = False
    """Whether the rows that a trained model gets may lack it."""
    reads_markers: ClassVar[bool] = False
    """Whether cells such as ? and #DIV/0! are taken for no value, without the user saying so."""

    @property
    def number_count(self) -> int:
        """How many columns of dense.npy it takes."""
        return int(self.array == "dense")

    @property
    def feature_names(self) -> tuple[str, ...]:
        return (self.name,) if self.array == "sparse" else ()

    def features(self, schema: "Columns") -> list[Feature]:
        """The schema gives each its `start`."""
        return [Feature(name, 1, name, self.name) for name in self.feature_names]

    @property
    def is_scanned(self) -> bool:
        """Whether the scanner's own number or key of a cell will do. That is far quicker than `parse`."""
        return False

    def adjust(self, values: np.ndarray) -> None:
        """Apply the column's settings to the scanner's numbers or keys, in place."""

    def parse(self, cells: TextCells, schema: "Columns") -> np.ndarray:
        """float32 numbers [rows, number_count], or uint64 keys [slots, rows] with 0 for no value."""
        raise NotImplementedError

    @property
    def event_time(self) -> str | None:
        """The time column that tells which rows are earlier, if this column is computed from those."""
        return None

    @property
    def sources(self) -> tuple[str, ...]:
        """The other columns without which it means nothing."""
        return ()

    def alone(self) -> "Input":
        """A column that reads the same cells, and needs no other column to do so."""
        return self


def role_class(role: str) -> Any:
    return registry.find(registry.ROLES[role])


def make_column(name: str, role: str, form: str = "", **settings: Any) -> Any:
    """A column of the role's class, with its settings checked."""
    if role not in registry.ROLES:
        raise PipelineError(f"Column {name!r} has the role {role!r}. {suggestion(role, registry.ROLES)}")
    kind = role_class(role)
    for setting in settings.keys() - {one.name for one in dataclasses.fields(kind)}:
        value = settings.pop(setting)
        if setting not in _SETTINGS_LEFT_BEHIND and (setting, value) not in _IDLE_SETTINGS:
            raise _unfit_setting(name, role, setting, value)
    return kind(name, form, **settings)


def _unfit_setting(name: str, role: str, setting: str, value: Any) -> PipelineError:
    return PipelineError(f"Column {name!r} has the role {role}, and cannot have {setting} {value!r}.")


def with_markers(guess: Guess, values: Values, markers: tuple[str, ...]) -> Guess:
    """The guess with these markers of no value, and a doubt that names them. To a category, a marker is a value."""
    if not markers or not guess.column.reads_markers:
        return guess
    share = values.share(markers.__contains__)
    doubt = (
        f"Column {values.name} holds {listing(map(repr, markers))} in {share:.1%} of its sampled values, which is read "
        f"as missing. Confirm that with {missing_flag(values.name, markers)}, or pass "
        f"{typed('--categorical', values.name)}."
    )
    return Guess(dataclasses.replace(guess.column, missing=markers), guess.reason, f"{guess.doubt} {doubt}".strip())


def missing_flag(name: str, markers: Iterable[str]) -> str:
    """A marker such as -- would be taken for a flag, unless the column's name comes before it."""
    return typed("--missing", *(f"{name}={marker}" if marker.startswith("-") else marker for marker in markers))
