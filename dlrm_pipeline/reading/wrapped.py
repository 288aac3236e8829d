"""The base of the sources that add columns to those of another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.reading.source import Cells, FieldRequest, Piece, Source
from dlrm_pipeline.reading.values.decimals import Marks
from dlrm_pipeline.schema import Column


class WrappedSource(Source):
    """The first `width` fields are those of `inner`. A subclass gives `sample` and `cells`."""

    def __init__(self, inner: Source, columns: list[str]) -> None:
        self.inner, self.columns, self.width = inner, columns, len(inner.columns)
        self.name, self.named, self.size, self.options = inner.name, inner.named, inner.size, inner.options
        self.notes, self.declared, self.delimiter = inner.notes, inner.declared, inner.delimiter

    def identity(self) -> Any:
        return self.inner.identity()

    def estimated_rows(self) -> int:
        return self.inner.estimated_rows()

    def pieces(self, chunk_size: int) -> list[Piece]:
        return self.inner.pieces(chunk_size)

    def check_forms(self, columns: list[Column]) -> None:
        self.inner.check_forms(columns)
        self.hex_keys = self.inner.hex_keys

    def decimal_marks(self, number_fields: Sequence[int]) -> Marks:
        return self.inner.decimal_marks(self.own(number_fields))

    def choose_decimal_mark(self, number_fields: Sequence[int], dot_is_ambiguous: bool) -> None:
        self.inner.marks_in_job = self.marks_in_job
        self.inner.choose_decimal_mark(self.own(number_fields), dot_is_ambiguous)
        self.decimal, self.grouping = self.inner.decimal, self.inner.grouping

    def own(self, fields: Sequence[int]) -> list[int]:
        """Those of some fields that `inner` has."""
        return [field for field in fields if field < self.width]

    def own_request(self, request: FieldRequest) -> FieldRequest:
        return request._replace(
            numbers=self.own(request.numbers), keys=self.own(request.keys), texts=self.own(request.texts)
        )

    def spread(self, own: Cells, request: FieldRequest) -> Cells:
        """The cells of `inner` in their places for a request. Added fields have NaN, the key 0 or None."""
        rows = len(own.numbers)
        numbers = np.full((rows, len(request.numbers)), np.nan, np.float32)
        numbers[:, np.less(request.numbers, self.width)] = own.numbers
        keys, is_own = np.zeros((len(request.keys), rows), np.uint64), np.less(request.keys, self.width)
        keys[is_own] = own.keys[: np.count_nonzero(is_own)]
        texts, written = self._placed(own.texts, request.texts), self._placed(own.written, request.keys)
        return dataclasses.replace(own, numbers=numbers, keys=keys, texts=texts, written=written)

    def _placed(self, own: Sequence[Any], fields: Sequence[int]) -> list[Any]:
        rest = iter(own)
        return [next(rest, None) if field < self.width else None for field in fields]

    def padded_values(self, own: Cells, row: int) -> list[str]:
        """A row's cells in `inner`, with an empty one for each added column."""
        return [*own.values(row)[: self.width], *[""] * len(self.columns)][: len(self.columns)]
