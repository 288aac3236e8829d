"""The encoder: a schema, each categorical feature's mapping from keys to ids, and the `Enricher`s that add to rows."""

import copy
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from dlrm_pipeline import registry
from dlrm_pipeline.base.arrays import Arrays, map_array
from dlrm_pipeline.columns.schema import FIRST_ID, Schema
from dlrm_pipeline.encoding.log_record import LogRecord
from dlrm_pipeline.encoding.lookups import SlotLookups, Vocabulary
from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.reader import RowBlock


class Enricher:
    """By default it adds nothing. `registry.ENRICHERS` lists the subclasses."""

    name: ClassVar[str]
    follows_events = False
    """Whether it holds earlier rows of the log, so that `refresh` can add newer ones."""
    for_scoring: Sequence[Any] = ()
    """Its side tables that hold an input of the model, or the key of one that does."""

    @classmethod
    def saved(cls, encoder: Any, earlier: Mapping[str, Any]) -> Self:
        """Read it from an `Encoder`. `earlier` holds the enrichers that are applied before it, by name."""
        raise NotImplementedError

    def with_options(self, options: ReadOptions, keep: Collection[str], earlier: Mapping[str, Any]) -> "Enricher":
        """As a call's options change it. `keep` names the columns that the call passes through."""
        return self

    def wrapper(self, labelled: bool) -> Opener | None:
        """What `wrapped_opener` takes, to give the sources other columns or rows."""
        return None

    def makes_several_rows(self, values_of: Callable[[str], list[Any]]) -> bool:
        """Whether one of a request's rows stands for several. `values_of` gives those of a column."""
        return False

    def check_in_place_of(self, old: Any, rows: Sequence[Mapping[str, Any]]) -> None:
        """Raise if a server would do harm by swapping it in. `rows` are those that callers sent last."""

    def check_for_calibration(self, sample: Arrays) -> None:
        """Raise if a scale that is fitted to these encoded rows would be wrong for other rows."""

    def save_for_scoring(self, path_of: Callable[[str], Path]) -> bool:
        """Write what an export needs of it, if that is less than its own files hold. Returns whether it did."""
        return False

    def load(self) -> None:
        """Read now whatever it would read on first use."""

    def fill(self, keys: np.ndarray, dense: np.ndarray, seconds: np.ndarray | None, labelled: bool) -> Counter[str]:
        """Fill in parts of the parsed keys [S, rows] and numbers [rows, N]. Returns counts for warnings."""
        return Counter()

    @property
    def latest_second(self) -> float:
        """If it follows events, the time of the latest that it holds."""
        raise NotImplementedError

    def with_events(self, blocks: Sequence[RowBlock], notes: Counter[str]) -> "Enricher":
        """If it follows events, a copy that also holds these labelled rows. `notes` takes counts for warnings."""
        raise NotImplementedError

    def with_state_of(self, other: Any) -> "Enricher | None":
        """If it follows events, a copy to score with that reads those of another model. None if they do not fit."""
        raise NotImplementedError

    def save_changes(self, path_of: Callable[[str], Path]) -> list[str]:
        """Write what `with_events` has changed. Returns the names of its earlier files that still hold."""
        raise NotImplementedError


_VOCABULARY_FILE = re.compile(r"(keys|counts)-\d+\.npy")
_ARCHIVED_FILE = re.compile(r"(candidates|seen|text|learned)-.*")


class EncoderFiles(Protocol):
    """The files of an encoder, by name. None is opened until it is read."""

    @property
    def names(self) -> list[str]:
        """Sorted, and without the record's own file."""

    def reading(self, name: str, verify: bool = True) -> AbstractContextManager[Path]:
        """Yield the path of a file, whose size and, with `verify`, whose checksum are right."""


@dataclass(frozen=True)
class EncoderRecord:
    schema: Schema = field(metadata={"key": "columns"})
    hash_size: int | None
    min_count: int | None
    decimal_comma: bool
    table_sizes: list[int]
    """The count of ids of each feature, the missing and the rare one included."""
    composed_accents: bool = False
    """Whether text is put in Unicode's form NFC before its key is made."""
    filled_shares: dict[str, float] = field(default_factory=dict)
    """For each input of the model, the share of training rows that have a value."""
    unseen_shares: dict[str, float] = field(default_factory=dict)
    """For each feature with a vocabulary, the share of values that will have no id in more rows of the same kind."""
    lasting_shares: dict[str, float] = field(default_factory=dict)
    """In a log with a time, how much of each column's ids outlast the training rows. See `Folds.lasting_shares`."""
    number_ranges: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """For each numeric column, the 1st and the 99th percentile of its training values other than 0."""
    seldom_zero: tuple[str, ...] = ()
    """The numeric columns of which under a fifth of the training values are 0."""
    ancestors: tuple[str, ...] = ()
    """The `ids_digest` of each encoder that this one extends, oldest first. Their count numbers the day."""
    keeps_text: bool = False
    """Whether every value over 8 bytes has its text saved. An extension takes this from its ancestor."""
    log: LogRecord | None = None
    encoding: str | None = None
    """The value of --encoding, which holds for later files too unless it is given anew."""
    ignored: tuple[str, ...] = ()
    """In a run or an export, the columns and features that `train --ignore` has left out, with their dependents."""

    def __post_init__(self) -> None:
        if len(self.table_sizes) != len(self.schema.features):
            raise ValueError("it does not have a table size for each feature")


class Encoder:
    """Turns the keys of raw values into ids. Vocabularies load on first use, and threads can share them."""

    def __init__(self, record: EncoderRecord, files: EncoderFiles) -> None:
        self.record, self.files = record, files
        self.schema, self.table_sizes = record.schema, record.table_sizes
        self.hash_size, self.min_count = record.hash_size, record.min_count
        self._given: dict[str, Any] = {}
        """The enrichers that options have put in place of the saved ones. A pickle holds these alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.record, self.files), {"_given": self._given}

    def __repr__(self) -> str:
        return (
            f"Encoder({len(self.schema.dense)} numeric columns, {len(self.table_sizes)} categorical features, "
            f"{sum(self.table_sizes[index] for index in self.vocabularies.values()):,} ids)"
        )

    def ignoring(self, names: Collection[str]) -> "Encoder":
        """A copy that does not ask rows for these columns."""
        return Encoder(replace(self.record, ignored=tuple(sorted(self.schema.with_dependents(names)))), self.files)

    @cached_property
    def optional_columns(self) -> frozenset[str]:
        """The inputs that the rows to score may lack."""
        return frozenset(one.name for one in self.schema.inputs if one.is_optional or one.name in self.record.ignored)

    @cached_property
    def vocabularies(self) -> dict[str, int]:
        """The name and index of each feature that has ids of its own. The others share those of one of them."""
        return {one.name: index for index, one in enumerate(self.schema.features) if not one.is_borrowing}

    @property
    def attachments(self) -> list[str]:
        """The names of the further files that scoring needs, which its enrichers read."""
        names = self.files.names
        return [name for name in names if not (_VOCABULARY_FILE.fullmatch(name) or _ARCHIVED_FILE.fullmatch(name))]

    @property
    def archive(self) -> list[str]:
        """The names of the files that scoring does not need. An export leaves them out."""
        return list(filter(_ARCHIVED_FILE.fullmatch, self.files.names))

    def array(
        self, name: str, dtype: Any = None, shape: tuple[int, ...] | None = None, verify: bool = True
    ) -> np.ndarray:
        """Map one of the encoder's .npy files, which must have the dtype and shape if they are given."""
        with self.files.reading(name, verify) as path:
            return np.asarray(np.load(path, "r")) if shape is None else map_array(path, dtype, shape)

    def keys(self, name: str) -> np.ndarray:
        """The key of each id from 2 on, or 0 for an id that --forget-after has freed."""
        index = self._vocabulary_index(name)
        return self.array(f"keys-{index}.npy", np.uint64, (self.table_sizes[index] - FIRST_ID,))

    def counts(self, name: str) -> np.ndarray:
        """How often each id occurs in the training rows. A borrowing feature counts only values that are new."""
        index = self._vocabulary_index(name)
        return self.array(f"counts-{index}.npy", np.int64, (self.table_sizes[index],))

    def _vocabulary_index(self, name: str) -> int:
        names = [feature.name for feature in self.schema.features]
        if name not in names:
            raise PipelineError(f"There is no categorical feature {name!r}. {suggestion(name, names)}")
        if self.hash_size:
            raise PipelineError("Hashed columns have no vocabulary. Preprocess without --hash-size to get one.")
        return self.vocabularies[self.schema.features[names.index(name)].vocabulary]

    @cached_property
    def _lookups(self) -> Callable[[np.ndarray], np.ndarray]:
        if self.hash_size:
            return SlotLookups([], self.hash_size)
        own = {name: Vocabulary(self.keys(name)) for name in self.vocabularies}
        return SlotLookups([own[name] for name in self.schema.slot_vocabularies], None)

    @cached_property
    def enrichers(self) -> dict[str, Any]:
        """Each `Enricher` that raw rows need, by its name, in the order that they are applied."""
        found: dict[str, Any] = {}
        for kind in registry.find_wanted(registry.ENRICHERS, None, {*self.feature_keys, *self._given}):
            found[kind.name] = self._given.get(kind.name) or kind.saved(self, found)
        return found

    @property
    def side_tables(self) -> list[Any]:
        """Those that the model reads."""
        return [table for enricher in self.enrichers.values() for table in enricher.for_scoring]

    @property
    def feature_keys(self) -> set[str]:
        """What it holds that the registry may have an entry for: its roles, and the first words of its files' names."""
        return {column.role for column in self.schema.columns} | {name.partition("-")[0] for name in self.attachments}

    def completed(self, options: ReadOptions) -> ReadOptions:
        """A call's options, with what the training files settled for those that it leaves out."""
        return options if options.encoding else replace(options, encoding=self.record.encoding)

    def with_options(self, options: ReadOptions, keep: Collection[str] = ()) -> "Encoder":
        """A copy whose enrichers follow the options of one call. The encoder's files stay as they are."""
        if not (changed := registry.find_wanted(registry.ENRICHERS, options)):
            return self
        encoder, found = copy.copy(self), dict[str, Any]()
        for kind in registry.find_wanted(registry.ENRICHERS, options, {*self.feature_keys, *self._given}):
            own = self.enrichers.get(kind.name) or kind.saved(self, found)
            found[kind.name] = own.with_options(self.completed(options), keep, found)
        encoder.enrichers, encoder._given = found, self._given | {kind.name: found[kind.name] for kind in changed}
        return encoder

    @property
    def latest_event(self) -> float | None:
        """The time of the latest event that its counters and histories hold, or None if it has neither."""
        return max((one.latest_second for one in self.enrichers.values() if one.follows_events), default=None)

    def with_enrichers(self, changed: Mapping[str, Enricher]) -> "Encoder":
        """A copy that has these in place of its own of the same names."""
        encoder = copy.copy(self)
        encoder.enrichers, encoder._given = self.enrichers | dict(changed), self._given | dict(changed)
        return encoder

    def load(self) -> None:
        """Read the vocabularies now, so that the folder is no longer needed."""
        _ = self._lookups
        for enricher in self.enrichers.values():
            enricher.load()

    @property
    def filling(self) -> list[Enricher]:
        """The enrichers, without those whose columns are all ignored."""
        return [enricher for name, enricher in self.enrichers.items() if name not in self._ignored_roles]

    @cached_property
    def _ignored_roles(self) -> set[str]:
        inputs = self.schema.inputs
        return {one.role for one in inputs} - {one.role for one in inputs if one.name not in self.record.ignored}

    def ids(self, keys: np.ndarray) -> np.ndarray:
        """uint64 keys [S, rows] to int32 ids [rows, S]."""
        return self._lookups(keys)

    def digest(self, with_archive: bool = False) -> str:
        """A digest of all that decides how a row is encoded, and `with_archive` also an extension's ids."""
        return self._digest(self.attachments + (self.archive if with_archive else []))

    @cached_property
    def ids_digest(self) -> str:
        """A digest of the columns, and of what each id means."""
        return self._digest([])[:16]

    def _digest(self, files: list[str]) -> str:
        digest = hashlib.sha256(repr(([_input_columns(self.schema)], self.hash_size)).encode())
        for name in () if self.hash_size else self.vocabularies:
            digest.update(self.keys(name).data)
        for name in files:
            with self.files.reading(name) as path, path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def extends(self, earlier: "Encoder") -> bool:
        """Whether --extend made this encoder from `earlier`, in one step or several."""
        return bool(self.record.ancestors) and earlier.ids_digest in self.record.ancestors

    def difference_from(self, earlier: "Encoder") -> str | None:
        """Why a model of `earlier` would misread ids of this encoder, or None if it would not."""
        if _input_columns(self.schema) != _input_columns(earlier.schema):
            return "their columns differ"
        if self.hash_size != earlier.hash_size:
            return "their --hash-size differs"
        for name in () if self.hash_size else self.vocabularies:
            old = earlier.keys(name)
            new = self.keys(name)[: len(old)]
            if np.array_equal(new, old) or not old.any():  # An export withholds the keys of an ignored column.
                continue
            if not self.extends(earlier):
                return f"the vocabulary of column {name} gives ids to other values"
            if reused := np.count_nonzero((new != old[: len(new)]) & (new != 0)):
                return f"--forget-after has since given {reused:,} ids of column {name} to other values"
        return None


def _input_columns(schema: Schema) -> list[Any]:
    """The inputs as `ids_digest` takes them. Extended datasets store that digest, so this must never change."""
    described = []
    for column in schema.inputs:
        settings = column.settings()
        settings.pop("form", None)
        sizes = settings.pop("max_length", 1), settings.pop("modulo", 0)
        described.append((column.name, column.role, column.form, *sizes, *settings.items()))
    return described


def added_inputs(encoder: Encoder, earlier: Encoder) -> list[str]:
    known = {column.name for column in earlier.schema.inputs}
    return [column.name for column in encoder.schema.inputs if column.name not in known]


def reassigned_ids(encoder: Encoder, earlier: Encoder, name: str) -> np.ndarray:
    """The ids of `earlier` that have since been freed, or given to another value. They ascend."""
    if not encoder.record.ancestors or encoder.hash_size:
        return np.empty(0, np.int64)
    old, new = earlier.keys(name), encoder.keys(name)
    shared = min(len(old), len(new))
    return FIRST_ID + np.concatenate([np.flatnonzero(old[:shared] != new[:shared]), np.arange(shared, len(old))])
