"""`explain`: each row's logit, divided among its columns by Shapley values that are estimated from predictions alone.

A walk starts at a background row, and takes on the explained row's columns one at a time. Each column is credited
with the change that its step makes, so the credits of a walk sum to the difference between the two rows. The mean over
all background rows and all orders is the Shapley value. Every row takes the same walks, so its result depends on no
other row.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.base import files
from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.base.console import Console, DisplayTable
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.evaluation.background import find_background
from dlrm_pipeline.metrics.scores import outcome_index
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import ExplainOptions
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.score_files import check_output, write_scores

_SCORINGS_PER_ROW, _MIN_WALKS, _MAX_WALKS = 256, 8, 64
# Each background row is walked once, with a scoring for each column. A wide model therefore takes fewer of them.
_BACKGROUND_CELLS, _MIN_BACKGROUND_ROWS = 8192, 8


class Explainer:
    """Divides `value`, a number for each row, among the columns. A row's shares sum to its value less `base`."""

    def __init__(
        self, schema: Schema, value: Callable[[Arrays], np.ndarray], background: Arrays, walks: int | None = None
    ) -> None:
        self._places, self._value = list(schema.array_slices.values()), value
        background = {name: background[name] for name in schema.input_arrays}
        values = value(background)
        self.background_rows = min(len(values), max(_BACKGROUND_CELLS // len(self._places), _MIN_BACKGROUND_ROWS))
        chosen = np.sort(_spread_over(values, self.background_rows))
        self._background, self._background_values = take_rows(background, chosen), values[chosen]
        self.base = float(self._background_values.mean())
        walks = walks or int(np.clip(_SCORINGS_PER_ROW // len(self._places), _MIN_WALKS, _MAX_WALKS))
        self._pairs = -(-walks // 2)
        # Over the background itself, a column's exact values have a mean of 0. Whatever the walks give there is an
        # error, which comes from their few starting rows and is much the same for every row.
        self._error = self._mean_credits(self._background, self._background_values).mean(0)

    def explain(self, rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The values [rows] and the shares [rows, columns]."""
        values = self._value(rows)
        return values, self._mean_credits(rows, values) - self._error

    def _mean_credits(self, rows: Arrays, values: np.ndarray) -> np.ndarray:
        credits = np.zeros((len(values), len(self._places)))
        for start, order in self._walks():
            mixed = take_rows(self._background, np.full(len(values), start))
            reached = np.full(len(values), self._background_values[start])
            for column in order[:-1]:
                if (changed := self._take_on(mixed, rows, column)).any():
                    found = self._value(take_rows(mixed, changed))
                    credits[changed, column] += found - reached[changed]
                    reached[changed] = found
            credits[:, order[-1]] += values - reached  # The last step arrives at the row itself.
        return credits / (2 * self._pairs)

    def _walks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each order is followed by its reverse from the same row, which is exact for what pairs of columns do."""
        random = np.random.default_rng(0)
        for start in _spread_over(self._background_values, self._pairs).tolist():
            order = random.permutation(len(self._places))
            yield from ((start, order), (start, order[::-1]))

    def _take_on(self, mixed: Arrays, rows: Arrays, column: int) -> np.ndarray:
        """Copy a column of `rows` into `mixed`. Returns whether that changed each row."""
        array, slots = self._places[column]
        old, new = mixed[array][:, slots], rows[array][:, slots]
        changed = ((old != new) & ~(np.isnan(old) & np.isnan(new))).any(1)
        old[:] = new
        return np.asarray(changed)


def _spread_over(values: np.ndarray, count: int) -> np.ndarray:
    """The places of so many values, which are spread evenly from the lowest to the highest."""
    return np.argsort(values, kind="stable")[((np.arange(count) + 0.5) * len(values) / count).astype(np.int64)]


_BLOCK_ROWS, _COLUMNS_SHOWN = 2048, 10
_NEAREST_ZERO, _NEAREST_ONE = float(np.finfo(np.float32).tiny), 1 - float(np.finfo(np.float32).epsneg)


@with_options(ExplainOptions)
def explain(
    run: Any, inputs: Any, out: files.PathLike | None = None, *, background: Any = None, **keywords: Any
) -> Any:
    """Give each column of each raw row its share of the row's logit, or of its predicted amount.

    Args:
        run: A run, an export, the folder of either, or a `DLRM`.
        inputs: The raw rows to explain.
        out: A .csv or .parquet file to write.
        background: Raw rows to compare with, in place of those that the run holds.

    Returns:
        A DataFrame, or with `out`, the path of the file. Its columns are those of `keep`, then `logit` (or `amount`),
        `base`, and the shares, which sum with `base` to the logit.

    Example:
        >>> list(dp.explain("runs/first", "today.csv", samples=2, quiet=True))[:2]
        ['logit', 'base']
    """
    options = ExplainOptions.parse(keywords)
    scorer = load_scorer(run, gpu=options.gpu)
    schema, console = scorer.encoder.schema, Console(options.quiet)
    index = outcome_index(schema, options.outcome)
    columns = list(schema.array_slices)
    kept, numbers = _names(options.keep, columns, schema.outcomes[index].is_regression)
    if out is not None:
        out = files.as_path(out, "--out")
        read = [inputs, background, *options.tables]
        check_output(out, read, "explain", options.overwrite)
    elif unused := options.changed_flags("allow_formulas", "overwrite"):
        raise PipelineError(f"{listing(unused)} is for a file. Name one with out=.")
    rows, origin = find_background(scorer, background, inputs, options)
    explainer = Explainer(schema, partial(_logits, scorer, index), rows, options.samples)
    sizes = _MeanSizes(columns)
    tables = _tables(scorer, explainer, inputs, options, [*kept, *numbers], sizes)
    if out is None:
        import pandas

        frames = [table.to_pandas() for table in tables]
        return pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame(columns=[*kept, *numbers])
    write_scores(tables, out, kept, numbers, "explain", options.allow_formulas)
    console.say(
        f"{sizes}Wrote {sizes.rows:,} rows to {out}. In each, the shares and the base sum to the "
        f"{'predicted amount' if schema.outcomes[index].is_regression else 'logit'} of {schema.outcomes[index].name}.\n"
        f"The base is {explainer.base:.4f}, the mean over {explainer.background_rows} rows of {origin}."
    )
    return out


def _logits(scorer: Scorer, index: int, rows: Arrays) -> np.ndarray:
    """Taken from the predictions, which is all that an export gives. A target stays as it is."""
    predicted = (scorer.compiled_model() or scorer).score_outcomes(rows)[:, index].astype(np.float64)
    if scorer.encoder.schema.outcomes[index].is_regression:
        return predicted
    predicted = predicted.clip(_NEAREST_ZERO, _NEAREST_ONE)
    return np.asarray(np.log(predicted) - np.log1p(-predicted))


def _names(keep: Sequence[str], columns: list[str], is_regression: bool) -> tuple[list[str], list[str]]:
    """The output's names for the kept columns and for the numbers. In a clash, the shares keep theirs."""
    if len(set(keep)) < len(keep):
        raise PipelineError("--keep names a column twice. Name it once.")
    taken = {*columns, *keep}

    def unused(name: str) -> str:
        while name in taken:
            name = f"_{name}"
        taken.add(name)
        return name

    kept = [unused(f"{name}_value") if name in columns else name for name in keep]
    return kept, [unused("amount" if is_regression else "logit"), unused("base"), *columns]


class _MeanSizes:
    """The mean absolute share of each column, over the rows so far."""

    def __init__(self, columns: list[str]) -> None:
        self.columns, self.rows, self.sums = columns, 0, np.zeros(len(columns))

    def add(self, shares: np.ndarray) -> None:
        self.rows += len(shares)
        self.sums += np.abs(shares).sum(0)

    def __str__(self) -> str:
        if not self.rows:
            return ""
        largest = np.argsort(-self.sums, kind="stable")[:_COLUMNS_SHOWN]
        rows = [[self.columns[index], self.sums[index] / self.rows] for index in largest]
        formats: dict[str, Any] = {"column": str, "mean size of its share": "{:.4f}".format}
        return f"{DisplayTable(formats, rows)}\n\n"


def _tables(
    scorer: Scorer, explainer: Explainer, inputs: Any, options: ExplainOptions, names: list[str], sizes: _MeanSizes
) -> Iterator[Any]:
    with Console(options.quiet).progress("explain", None, "rows") as progress:
        for block, _ in scorer.score_blocks(inputs, options, keep=options.keep):
            for start in range(0, count_rows(block.arrays), _BLOCK_ROWS):
                values, shares = explainer.explain(take_rows(block.arrays, slice(start, start + _BLOCK_ROWS)))
                sizes.add(shares)
                progress.advance(len(values))
                numbers = np.array([values, np.full(len(values), explainer.base), *shares.T], np.float32)
                yield pa.table([*(column.slice(start, len(values)) for column in block.kept), *numbers], names=names)
