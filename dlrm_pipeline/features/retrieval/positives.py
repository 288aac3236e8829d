"""A log that does have a column of clicks gives only its clicked rows, on every day and wherever they stand."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.cells import arrow
from dlrm_pipeline.cells.numbers import present
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.errors import typed
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.derived import Derived, DerivedSource
from dlrm_pipeline.reading.header import LABEL_NAMES, looks_like_label
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.source import Cells, Source

_YES = r"(?i)^\s*(\+?1([.,]0*)?(e\+0+)?|t|true|y|yes)\s*$"


class ClickedRows(DerivedSource):
    changes_rows = True

    def derive(self, texts: dict[str, Any], own: Cells, wanted: list[str]) -> Derived:
        ((name, cells),) = texts.items()
        is_kept = np.array(pc.match_substring_regex(arrow.as_text(cells), _YES).fill_null(pa.scalar(False)))
        is_kept[list(own.problems)] = True  # The reader reports those.
        words = f"rows are left out, since {name} does not say that they were clicked"
        own.notes[f"{words}. To take all rows, preprocess with {typed('--ignore', name)}"] += int((~is_kept).sum())
        return Derived({}, np.flatnonzero(is_kept))


class Positives(Enricher):
    name = "implicit"

    def __init__(self, ignored: Collection[str]) -> None:
        self.ignored = list(ignored)

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        return cls(encoder.schema.label.ignored)

    def wrapper(self, labelled: bool) -> Opener | None:
        return self._open if labelled else None

    def _open(self, open_inputs: Opener, *arguments: Any, **keywords: Any) -> list[list[Source]]:
        return [list(map(self._clicked, group)) for group in open_inputs(*arguments, **keywords)]

    def _clicked(self, source: Source) -> Source:
        for name in (name for name in source.columns if name.lower() in LABEL_NAMES):
            cells = present(source.sample_by_name()[name])
            if cells and looks_like_label(cells) and find_column(name, self.ignored) is None:
                return ClickedRows(source, [], [name])
        return source
