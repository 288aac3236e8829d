"""A source that has a row for each item of another's slates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.cells import accents, arrow
from dlrm_pipeline.cells.numbers import keys_of
from dlrm_pipeline.columns.lists import lined_up, split_cells
from dlrm_pipeline.features.slates.layout import MARKED_ITEM, SAMPLED_SLATES, Slate, are_flags, are_marked, split_sample
from dlrm_pipeline.preprocessing.cut.groups import combined
from dlrm_pipeline.reading.binding import spelled_as
from dlrm_pipeline.reading.conversion import mark_bad_rows
from dlrm_pipeline.reading.derived import Derived, DerivedSource
from dlrm_pipeline.reading.source import Cells, FieldRequest, Piece, RowProblem, Source

SLATE_ID, POSITION, SIZE = "slate_id", "slate_position", "slate_size"


def _keys(array: Any) -> np.ndarray:
    return np.asarray(arrow.to_keys([accents.compose(array)], len(array))[0][0])


class SlateSource(DerivedSource):
    """Each list keeps its name, and holds one item's value. Unless rows are `labelled`, one with no item stays too."""

    changes_rows = True

    def __init__(self, inner: Source, slate: Slate, labelled: bool, is_unranked: bool = False) -> None:
        """`is_unranked` says that the lists hold candidates, whose order must not be read as their slots."""
        self.is_unranked = is_unranked and POSITION not in inner.columns
        self.slate, self.labelled, self.shown = slate, labelled, spelled_as(slate.shown, inner.columns)
        own = {spelled_as(name, inner.columns): slate.list_column(name) for name in slate.forms}
        self.lists = {name: column for name, column in own.items() if name in inner.columns}
        sample = inner.sample_by_name(SAMPLED_SLATES)
        items = {name: split_sample(sample[name], column) for name, column in self.lists.items()}
        clicked = spelled_as(slate.clicked or "", inner.columns)
        self.clicked_items = clicked if clicked in items and not are_flags(items[self.shown], items[clicked]) else None
        self.is_marked = slate.is_marked and are_marked(items[self.shown])
        self.mean_length = max(float(np.mean([len(own) for own in items[self.shown]] or [1])), 1)
        marks = [slate.label] if self.is_marked and slate.label else []
        added = [name for name in (SLATE_ID, POSITION, SIZE) if name not in inner.columns]
        super().__init__(inner, [*self.lists, *marks, *added], list(self.lists))
        self.rows = int(inner.rows * self.mean_length)
        self.named, self.declared = True, tuple(one for one in inner.declared if one.name not in self.lists)

    def needs(self, wanted: list[str]) -> list[str]:
        """A slate's id is a hash of all its cells, which does not depend on where a file is cut into pieces."""
        return self.inner.columns if SLATE_ID in wanted else list(self.read)

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        unknown = [self.is_unranked and self.columns[field] == POSITION for field in request.numbers]
        request = request._replace(cells_per_row=int(request.cells_per_row * self.mean_length))
        for cells in super().cells(piece, request):
            cells.numbers[:, np.flatnonzero(unknown)] = np.nan
            yield cells

    def derive(self, texts: dict[str, Any], own: Cells, wanted: list[str]) -> Derived:
        items, rows = split_cells(texts[self.shown], self.lists[self.shown])
        arrays = {self.shown: items, POSITION: pa.array(np.arange(len(rows)) - np.searchsorted(rows, rows) + 1)}
        is_item = self._are_items(items)
        arrays[SIZE] = pa.array(np.bincount(rows[is_item], minlength=len(own.numbers))[rows])
        if self.is_marked:
            found = pc.extract_regex(arrow.as_text(items), MARKED_ITEM)
            _reject(own, rows[is_item & ~np.asarray(found.is_valid())], f"{self.shown} has an item with no -0 or -1")
            arrays[self.shown], arrays[self.slate.label or ""] = found.flatten()
        for name in (name for name in wanted if name in self.lists and name != self.shown):
            values, value_rows = split_cells(texts[name], self.lists[name])
            if name == self.clicked_items:
                arrays[name] = self._clicks(own, combined([rows + 1, _keys(items)]), values, value_rows)
            else:
                arrays[name] = lined_up(values, value_rows, rows, len(own.numbers))
                differs = (
                    np.subtract(*(np.bincount(one, minlength=len(own.numbers)) for one in (rows, value_rows))) != 0
                )
                unfit = np.intersect1d(rows[is_item & differs[rows]], value_rows[_keys(values) != 0])
                _reject(own, unfit, f"{name} does not have a value for each item of {self.shown}")
        if SLATE_ID in wanted:
            keys = [_keys(arrow.kept_text(text, name)) for name, text in texts.items()]
            arrays[SLATE_ID] = pa.array(combined(keys)[rows] >> np.uint64(11))  # A float64 holds it exactly.
        places, sources = self._new_rows(own, rows, is_item)
        return Derived({name: arrays[name].take(places) for name in wanted}, sources)

    def _are_items(self, items: Any) -> np.ndarray:
        return ~np.isin(_keys(items), np.append(keys_of(self.lists[self.shown].missing), np.uint64(0)))

    def _new_rows(self, own: Cells, rows: np.ndarray, is_item: np.ndarray) -> tuple[Any, np.ndarray]:
        """For each new row, its item and its slate. A bad slate stays as one row with no item, to be reported."""
        bad = np.fromiter(own.problems, np.int64)
        kept = np.flatnonzero(is_item & ~np.isin(rows, bad))
        whole = np.setdiff1d(np.arange(len(own.numbers)), rows[kept])
        if self.labelled:
            own.notes[f"rows have no item in {self.shown}, and were left out"] += len(whole) - len(bad)
            whole = bad
        sources = np.concatenate([rows[kept], whole])
        order = np.argsort(sources, kind="stable")
        return pa.array(np.append(kept, whole * 0)[order], mask=order >= len(kept)), sources[order]

    def _clicks(self, own: Cells, shown: np.ndarray, values: Any, rows: np.ndarray) -> Any:
        """`shown` has a key for each item in its row."""
        clicked = combined([rows + 1, _keys(values)])[self._are_items(values)]
        unshown = int(np.count_nonzero(~np.isin(clicked, shown)))
        own.notes[f"items of {self.clicked_items} are not in their row's {self.shown}, and were left out"] += unshown
        return pa.array(np.isin(shown, clicked).view(np.uint8))


def _reject(own: Cells, rows: np.ndarray, description: str) -> None:
    is_bad = np.isin(np.arange(len(own.numbers)), rows)
    mark_bad_rows(own, is_bad, RowProblem(None, f"column {description}", "Correct the row"))
