"""The items that can be recommended, and which of them each user has had."""

import copy
import warnings
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.base.arrays import concatenate_rows
from dlrm_pipeline.cells import arrow
from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.errors import PipelineWarning
from dlrm_pipeline.features.histories.events import find_earlier
from dlrm_pipeline.features.retrieval.column import history_of
from dlrm_pipeline.features.retrieval.towers import ItemEncoder
from dlrm_pipeline.options.preprocessing import ReadOptions

_WHOLE_FLOAT = r"^(-?[1-9]\d*|0)\.0+$"
"""A table's 7.0 is the log's 7."""


class Pasts(NamedTuple):
    """What some users had before a time, as numbers of the catalogue."""

    histories: np.ndarray
    """[users, L]: the last items, oldest first, after any padding of 0."""
    users: np.ndarray
    items: np.ndarray
    """These two pair each user's place with each of all their items."""


class Catalogue:
    """An item of the training rows has its id as its number. Those that only a side table has come after them.

    The first two numbers, and any that --forget-after has freed, belong to no item.
    """

    def __init__(self, encoder: Encoder, has_new_tables: bool = False) -> None:
        """Only new side tables give warnings. Preprocessing has given those of the saved ones."""
        self.encoder, self.history = encoder, history_of(encoder.schema)
        self.column, self._events = self.history.candidate.name, encoder.enrichers["history"].events[self.history]
        keys = encoder.keys(self.column)
        self._numbers = Dictionary.of(np.concatenate([np.zeros(FIRST_ID - 1, np.uint64), keys]))
        (trained,) = value_texts(encoder, self.column, [FIRST_ID + np.arange(len(keys))])
        texts = [pa.array([None] * FIRST_ID + [text or None for text in trained], arrow.TEXT)]
        self._tables = [table for table in encoder.side_tables if table.key == self.column]
        for table in self._tables:
            known = self._numbers.size
            added = arrow.as_text(table.key_text).filter(self._numbers.add(table.own_keys) >= known)
            texts.append(pc.replace_substring_regex(pc.ascii_trim_whitespace(added), _WHOLE_FLOAT, r"\1"))
        self.texts = pa.concat_arrays(texts)
        self.is_item = np.asarray(self.texts.is_valid())
        self.counts = np.pad(encoder.counts(self.column), (0, len(self.texts) - FIRST_ID - len(keys))) * self.is_item
        """Of training rows."""
        rows = pa.table({self.column: self.texts})
        with nullcontext() if has_new_tables else warnings.catch_warnings(action="ignore", category=PipelineWarning):
            blocks = RowEncoder(ItemEncoder(encoder), labelled=False).read(rows, ReadOptions())
            self.arrays = concatenate_rows([copy.deepcopy(block.arrays) for block in blocks])
        """The item tower's inputs, with a row for each number."""

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def values(self) -> Any:
        """The items as whole numbers if all are written as such, and else as text."""
        with suppress(pa.ArrowInvalid):
            if (numbers := self.texts.cast(pa.int64())).cast(arrow.TEXT).equals(self.texts):
                return numbers
        return self.texts

    @cached_property
    def by_popularity(self) -> np.ndarray:
        """The numbers of the items that have training rows, those with the most first."""
        return np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        """0 for an item that it lacks."""
        return self._numbers.find(np.ascontiguousarray(keys)).clip(min=0).astype(np.int64)

    def attribute(self, name: str, numbers: np.ndarray) -> Any:
        """An Arrow array of these items' values in a column of their side table, or None if it has none such."""
        table = next((table for table in self._tables if name in table.columns), None)
        return None if table is None else table.take(name, table.rows(self._numbers.keys_of(numbers)))

    def pasts(self, users: np.ndarray, seconds: np.ndarray) -> Pasts:
        """`users` holds keys. The saved events of each are read up to just before their time."""
        spans = np.empty((2, len(users)), np.int64)
        find_earlier(self._events, np.ascontiguousarray(users), np.ascontiguousarray(seconds), spans)
        owners, events = _expand_spans(*spans)
        items = self.numbers(self._events["item"][events])
        owners, items = owners[items > 0], items[items > 0]
        from_end, length = np.searchsorted(owners, owners, "right") - np.arange(len(owners)), self.history.items.length
        histories, is_recent = np.zeros((len(users), length), np.int64), from_end <= length
        histories[owners[is_recent], length - from_end[is_recent]] = items[is_recent]
        return Pasts(histories, owners, items)


def _expand_spans(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of each span for each of its places, and those places."""
    lengths = stops - starts
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (stops - lengths.cumsum())[owners]
