"""The scores of another model, for `compare --scores`: a file, a DataFrame or an array, with an entry for each row."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.reading.inputs import open_inputs
from dlrm_pipeline.reading.source import Cells, FieldRequest, Source
from dlrm_pipeline.scoring.scorer import PROBABILITY, output_names

_SCORE_NAMES = (
    *(PROBABILITY, "Probability:Class=1", "proba", "prob", "p", "pctr", "score"),
    *("prediction", "predicted", "pred", "y_pred", "y_score"),
)
_ROW_NUMBER = re.compile(r"unnamed: \d+|index|row|(sample|row|doc)?_?id", re.IGNORECASE)
_PLACEHOLDER = 0.5


class ScoreReader:
    """Gives the next scores each time that it is called with a block of labelled rows."""

    def __init__(self, name: str, given: Any, schema: Schema) -> None:
        self.name, self.schema, expected = name, schema, (*_SCORE_NAMES, *output_names(schema))
        groups = open_inputs(_as_input(name, given, schema), ReadOptions(), expected)
        self._sources = [(source, _find_fields(source, schema)) for group in groups for source in group]
        self.covered = sorted(set.intersection(*(set(fields) for _, fields in self._sources)))
        """The indices of the outcomes that it has scores for."""
        self._blocks, self._waiting = self._read(), np.empty((0, len(self.covered)), np.float32)
        self._rows = self._scores = 0

    def __call__(self, rows: Arrays) -> np.ndarray:
        """[rows, K]. An outcome that is not covered gets a placeholder."""
        # A raw row that counts impressions is stored as a clicked row, if it has clicks, and then an unclicked one.
        ends_raw_row = rows["labels"] == 0 if self.schema.counts_clicks else np.ones(len(rows["labels"]), bool)
        places, used = np.cumsum(ends_raw_row) - ends_raw_row, int(ends_raw_row.sum())
        parts = [self._waiting]
        while sum(map(len, parts)) <= places.max(initial=-1) and (part := next(self._blocks, None)) is not None:
            parts.append(part)
        available = np.concatenate(parts)
        predictions = np.full((len(places), len(self.schema.outcomes)), _PLACEHOLDER, np.float32)
        if places.max(initial=-1) < len(available):  # Otherwise `finish` reports it, with both counts.
            predictions[:, self.covered] = available[places]
        self._waiting, self._rows = available[used:], self._rows + used
        return predictions

    def finish(self, rows_name: str) -> None:
        """Raise unless there was exactly one score for each row."""
        for _ in self._blocks:
            pass
        if self._scores == self._rows:
            return
        remedy = "Give one score for each of those rows, in their order"
        if self._scores == self._rows + 1 and not self._sources[0][0].named:
            remedy = f"If its first line is a header, change that to {PROBABILITY}"
        elif self.schema.counts_clicks:
            remedy += ", and leave out rows with no impressions"
        raise PipelineError(
            f"--scores {self.name} has {self._scores:,} scores, for {self._rows:,} {rows_name}. {remedy}."
        )

    def _read(self) -> Iterator[np.ndarray]:
        for source, all_fields in self._sources:
            fields = tuple(all_fields[index] for index in self.covered)
            source.choose_decimal_mark(fields, dot_is_ambiguous=False)
            for note in source.notes:
                warn(note)
            for piece in source.pieces(source.options.chunk_size):
                for cells in source.cells(piece, FieldRequest(fields, (), (), len(fields))):
                    scores = self._checked(cells, fields)
                    self._scores += len(scores)
                    yield scores

    def _checked(self, cells: Cells, fields: tuple[int, ...]) -> np.ndarray:
        """The scores without blank lines. If one of those stood for a row, the count tells."""
        is_regression = np.array([self.schema.outcomes[index].is_regression for index in self.covered])
        unfit = ~np.isfinite(cells.numbers) | (~is_regression & ((cells.numbers < 0) | (cells.numbers > 1)))
        suspects = sorted({*np.flatnonzero(unfit.any(axis=1)).tolist(), *cells.problems})
        for row in suspects:
            if not any(values := cells.values(row)) and cells.line:
                continue
            if (problem := cells.problems.get(row)) and problem.field is None:
                raise PipelineError(f"{cells.place(row)}: {problem.description}. {problem.remedy}.")
            column = int(unfit[row].argmax())
            value = values[fields[column]] if fields[column] < len(values) else ""
            wanted = "a number" if is_regression[column] else "a probability from 0 to 1"
            is_logit = np.isfinite(cells.numbers[row, column])
            remedy = (
                "If these are logits or percentages, convert them"
                if is_logit
                else "Give a score for every row, and no other line but a header"
            )
            raise PipelineError(f"{cells.place(row)}: the score {value[:60]!r} is not {wanted}. {remedy}.")
        return np.delete(cells.numbers, suspects, axis=0)


def _as_input(name: str, given: Any, schema: Schema) -> Any:
    """An array becomes a table. With one label, it may also be the two columns that `predict_proba` returns."""
    if isinstance(given, str | os.PathLike) or hasattr(given, "columns"):
        return given
    try:
        array, names = np.asarray(given, np.float64), output_names(schema)
    except (TypeError, ValueError):
        raise PipelineError(f"The scores {name} must be a path, a DataFrame or an array of numbers.") from None
    if array.ndim == 2 and array.shape[1] == 2 and np.allclose(array.sum(axis=1), 1):
        array = array[:, 1]
    if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[1] not in (1, len(names))):
        raise PipelineError(
            f"The scores {name} have the shape {array.shape}. Give a column for each of {listing(names)}."
        )
    return pa.table(dict(zip(names, np.atleast_2d(array.T), strict=False)))


def _find_fields(source: Source, schema: Schema) -> dict[int, int]:
    """For each outcome that the source covers, the position of its column."""
    columns, names = source.columns, output_names(schema)
    further = {
        index: field for index, name in enumerate(names) if index and (field := find_column(name, columns)) is not None
    }
    # A column with the first outcome's own name may well hold what was observed, so it is the last resort.
    named = [field for name in _SCORE_NAMES if (field := find_column(name, columns)) is not None]
    others = [field for field, name in enumerate(columns) if not _ROW_NUMBER.fullmatch(name)]
    others = [field for field in others if field not in further.values()]
    if PROBABILITY in columns:
        named = named[:1]
    elif not named and schema.outcomes[0].is_regression and (field := find_column(names[0], columns)) is not None:
        named = [field]
    if len(first := [field for field in named or others if field not in further.values()]) == 1:
        return {0: first[0]} | further
    if further and not first:
        return further
    has = f"the columns {listing(columns)}" if source.named else f"{len(columns)} columns and no header"
    raise PipelineError(
        f"{source.name} has {has}, and it is not clear which holds the scores. Name that one {names[0]}, or "
        "save it alone."
    )
