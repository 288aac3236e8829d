"""Columns that a model can learn nothing from, and the sample of training rows that they are looked for in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import MISSING_ID, RARE_ID, Schema
from dlrm_pipeline.errors import Finding, listing, typed
from dlrm_pipeline.storage.split import Split

_ROWS_PER_CLASS, _MAX_CELLS = 2_000, 1_000_000
_MAX_LABELS_TO_SEARCH = 4_000_000


@dataclass(frozen=True)
class SampledInput:
    """One input of the model, in some rows."""

    column: str
    name: str
    """The column's name, or for a time that of its hour or weekday."""
    values: np.ndarray
    """[rows, width]: numbers, or ids"""

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    @cached_property
    def filled(self) -> np.ndarray:
        first = self.values[:, 0]
        return ~np.isnan(first) if self.is_numeric else first != MISSING_ID

    @cached_property
    def codes(self) -> np.ndarray:
        """The rank of each row's value among the distinct values. A list or vector goes by its first item."""
        return np.unique(self.values[:, 0], return_inverse=True)[1]


def inputs_of(schema: Schema, rows: Arrays) -> list[SampledInput]:
    """The model's inputs in some rows. A history gives only its items, since their attributes follow from those.

    Numbers that we compute are left out: a user could not mend what is found in them.
    """
    numbers = [(one.name, schema.array_slices[one.name][1]) for one in schema.numeric if not one.is_computed]
    features = (one for one in schema.features if not one.is_borrowing or one.name == one.column)
    return [
        *(SampledInput(name, name, rows["dense"][:, slots]) for name, slots in numbers),
        *(SampledInput(one.column, one.name, rows["sparse"][:, one.slots]) for one in features),
    ]


def rows_per_class(train: Split) -> int:
    return max(min(_ROWS_PER_CLASS, _MAX_CELLS // sum(array[0].size for array in train.arrays.values())), 200)


def both_classes(train: Split, all_labels: np.ndarray, rarer: int, is_shuffled: bool) -> Arrays:
    """Sample both classes of a label alike, however rare one is. `rarer` counts the rows of that one."""
    wanted, rarer = rows_per_class(train), max(rarer, 1)
    searched = min(train.rows, _MAX_LABELS_TO_SEARCH, wanted * train.rows // rarer)
    if is_shuffled or searched == train.rows:
        rows = np.arange(searched)
    else:
        rows = np.unique(np.random.default_rng(0).integers(0, train.rows, searched))
    labels = all_labels[rows]
    chosen = [rows[labels == label] for label in (0, 1)]
    chosen = [own[:wanted] if is_shuffled else own[:: max(-(-len(own) // wanted), 1)] for own in chosen]
    return train.take(np.sort(np.concatenate(chosen)))


_CELLS_TO_CONFIRM = 4_000_000
_HARDLY_REPEATING = 0.9
_MIN_VALUES = 50


def _subject(names: list[str], singular: str, plural: str) -> str:
    return f"Column {names[0]} {singular}" if len(names) == 1 else f"Columns {listing(names)} {plural}"


def find_few_values_kept(
    schema: Schema, unseen_shares: dict[str, float], filled_rows: dict[str, float]
) -> list[Finding]:
    needed = {name for column in schema.inputs for name in column.sources}  # These cannot be ignored.
    names = [
        column.name
        for column in schema.having("categorical", "list", "text")
        if column.name not in needed
        and unseen_shares.get(column.name, 0) >= _HARDLY_REPEATING
        and filled_rows[column.name] >= _MIN_VALUES
    ]
    if not names:
        return []
    message = (
        f"{_subject(names, 'keeps', 'keep')} almost no values that come again: "
        f"{min(unseen_shares[name] for name in names):.0%} or more of those in new rows will have no id. If they are "
        f"amounts, times, lists or words, say so with --dense, --time, --list or --text; if not, pass "
        f"{typed('--ignore', *names)}."
    )
    return [Finding("few values kept", tuple(names), message)]


def find_redundant(schema: Schema, train: Split, inputs: list[SampledInput], skipped: set[str]) -> Iterator[Finding]:
    """Constant and duplicate columns. What holds in the sample `inputs` is then checked on many more rows."""
    inputs = [sampled for sampled in inputs if sampled.column not in skipped]
    suspects = {*_constant(inputs), *(name for group in _duplicates(inputs) for name in group)}
    if not suspects:
        return
    rows = train.sample(max(_CELLS_TO_CONFIRM // (len(schema.dense) + schema.slot_count), 1000), in_runs=True)
    inputs = [sampled for sampled in inputs_of(schema, rows) if sampled.column in suspects]
    checked = len(rows["labels"])
    where = "the training rows" if checked == train.rows else f"a sample of {checked:,} training rows"
    if names := _constant(inputs):
        message = f"{_subject(names, 'is', 'are')} constant or empty in {where}. Pass {typed('--ignore', *names)}."
        yield Finding("constant", tuple(names), message)
    for first, *copies in _duplicates(inputs):
        message = (
            f"{_subject(copies, 'duplicates', 'duplicate')} {first} in {where}. Pass {typed('--ignore', *copies)}."
        )
        yield Finding("duplicate", (first, *copies), message)


def _by_column(inputs: list[SampledInput]) -> dict[str, list[SampledInput]]:
    columns = defaultdict(list)
    for sampled in inputs:
        columns[sampled.column].append(sampled)
    return columns


def _is_constant(sampled: SampledInput) -> bool:
    values = sampled.values
    return not sampled.codes.any() and np.array_equal(values[1:], values[:-1], equal_nan=sampled.is_numeric)


def _constant(inputs: list[SampledInput]) -> list[str]:
    return [column for column, parts in _by_column(inputs).items() if all(map(_is_constant, parts))]


def _duplicates(inputs: list[SampledInput]) -> list[list[str]]:
    groups = defaultdict(list)
    for column, parts in _by_column(inputs).items():
        if not all(map(_is_constant, parts)) and all(signatures := tuple(map(_signature, parts))):
            groups[signatures].append(column)
    return [group for group in groups.values() if len(group) > 1]


def _signature(sampled: SampledInput) -> tuple[str, int] | None:
    """Equal for equal numbers, and for categories that differ only in their names. None where that says nothing."""
    if sampled.is_numeric:
        return "numbers", hash(np.where(np.isnan(sampled.values), np.inf, sampled.values).tobytes())
    ids = sampled.values
    if ids.shape[1] > 1:
        return "lists", hash(ids.tobytes())
    codes, rows = sampled.codes, np.arange(len(ids))
    # Any two columns of values that never repeat, or that are all rare, would match.
    if codes.max() > len(ids) / 2 or ids.max() <= RARE_ID:
        return None
    first_rows = np.full(codes.max() + 1, len(ids))
    np.minimum.at(first_rows, codes, rows)
    return "categories", hash(first_rows[codes].tobytes())
