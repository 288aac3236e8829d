"""Columns that a model can learn nothing from."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.errors import listing, typed
from dlrm_pipeline.preprocessing.review.sample import SampledInput, inputs_of
from dlrm_pipeline.schema import RARE_ID, Schema
from dlrm_pipeline.storage.dataset import Finding
from dlrm_pipeline.storage.stored_split import Split

_CELLS_TO_CONFIRM = 4_000_000
_HARDLY_REPEATING = 0.9
_MIN_VALUES = 50


def _subject(names: list[str], singular: str, plural: str) -> str:
    return f"Column {names[0]} {singular}" if len(names) == 1 else f"Columns {listing(names)} {plural}"


def find_few_values_kept(
    schema: Schema, unseen_shares: dict[str, float], filled_rows: dict[str, float]
) -> list[Finding]:
    names = [
        column.name
        for column in schema.having("categorical", "list", "text")
        if unseen_shares.get(column.name, 0) >= _HARDLY_REPEATING and filled_rows[column.name] >= _MIN_VALUES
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
