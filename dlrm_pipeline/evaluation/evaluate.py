"""`evaluate`: a model's metrics on held-out rows or on new labelled files: whole, by slice and within groups."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.cells.arrow import kept_text, to_numbers
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError, listing, typed, warn
from dlrm_pipeline.evaluation.evaluation_tables import Evaluation
from dlrm_pipeline.evaluation.slice_names import value_names
from dlrm_pipeline.evaluation.slices import Measured, ScoredBlock, Spill, break_down, fit_bins, measure_groups
from dlrm_pipeline.metrics.collector import NewIdAccumulator, ScoreCollector
from dlrm_pipeline.metrics.scores import Scores, tasks_of
from dlrm_pipeline.options.declaration import options_of, with_options
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.options.scoring import DEFAULT_CUTOFF, EvaluateOptions
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.dataset import KEPT_FILE, Data, as_data

_BLOCK_ROWS = 1 << 16
_Rows = tuple[Arrays, np.ndarray, dict[str, Any]]
"""Labelled rows, their predictions, and an Arrow array for each raw column that was asked for."""


@with_options(EvaluateOptions)
def evaluate(run: Any, inputs: Any = None, *, data: Any = None, **keywords: Any) -> Evaluation:
    """Measure a model on labelled rows.

    Args:
        run: A run, an export, the folder of either, or a `DLRM`.
        inputs: Labelled raw rows. By default a dataset's held-out rows are used.
        data: That dataset. By default it is the one that the run was trained on.

    Returns:
        A result that displays itself, with `.metrics`, `.slices`, `.group`, `.by_new_ids` and `.frame()`.

    Example:
        >>> dp.evaluate("runs/first", "today.csv", by="site").metrics["auc"]
        0...
    """
    options = EvaluateOptions.parse(keywords)
    if options.k and not options.group:
        raise PipelineError("--k is for the metrics within groups. Name the column of the groups with --group.")
    if options.bins is not None and not options.by and not options.by_each:
        raise PipelineError("--bins is for the columns of --by or --by-each. Name one.")
    scorer = load_scorer(run, gpu=options.gpu)
    schema = scorer.encoder.schema
    by, by_each, group = (_column_names(given, schema) for given in (options.by, options.by_each, options.group))
    columns = list(dict.fromkeys([*by, *by_each, *group]))
    if inputs is None:
        source = options.split or "test"
        blocks = _stored_rows(scorer, _dataset(scorer, data, options), source, columns)
    elif data is not None or options.split:
        raise PipelineError("--data and --split choose stored rows. Give either them or input files.")
    else:
        source, blocks = "input", _raw_rows(scorer, inputs, options, columns)
    numeric = [name for name in (*by, *by_each) if options.bins or (options.bins is None and name in schema.scalars)]
    whole, by_new_ids = ScoreCollector(schema.outcomes), NewIdAccumulator(schema)
    with Spill() as scored, Console(options.quiet).progress("evaluate", None, "rows") as progress:
        for arrays, predictions, raw in blocks:
            scores = Scores.of(schema.outcomes, predictions, arrays)
            whole.add(scores)
            by_new_ids.add(scores, arrays)
            if columns:
                texts = {name: _names(name, schema, arrays, raw, name in group) for name in columns}
                numbers = {name: _numbers(name, schema, arrays, texts[name]) for name in numeric}
                scored.write(ScoredBlock(scores, texts, numbers))
            progress.advance(scores.rows)
        found = whole.result()
        evaluation = Evaluation(
            tasks_of(schema.outcomes), source, Measured(found.metrics, found.margins), by_new_ids.result()
        )
        if whole.rows:
            _add_slices(evaluation, scored, schema, [by, *([name] for name in by_each)], options.bins)
        if whole.rows and group:
            _add_groups(evaluation, scored, schema, group, options.k)
    return evaluation


def _column_names(given: Sequence[str], schema: Schema) -> list[str]:
    """Commas separate names, unless the whole is one."""
    whole = [one.name for one in schema.columns if [part.strip() for part in one.name.split(",")] == list(given)]
    return whole[:1] or list(dict.fromkeys(given))


def _names(name: str, schema: Schema, arrays: Arrays, raw: dict[str, Any], is_group: bool) -> Any:
    """A number is named as the model reads it, unless it is the id of a group: float32 would merge long ones."""
    if name in schema.scalars and not (is_group and name in raw):
        return kept_text(pa.array(arrays["dense"][:, schema.scalars.index(name)], from_pandas=True), name)
    return value_names(raw[name], name, schema.column(name) if schema.role_of(name) else None)


def _numbers(name: str, schema: Schema, arrays: Arrays, text: Any) -> np.ndarray:
    """The model's own numbers have been read in their form, such as `$1,200`."""
    return arrays["dense"][:, schema.scalars.index(name)] if name in schema.scalars else to_numbers(text)


def _add_slices(
    evaluation: Evaluation, scored: Spill, schema: Schema, wanted: list[list[str]], count: int | None
) -> None:
    bins = fit_bins(scored, count)
    if count and not bins:
        warn(f"--bins has no effect: no column of --by or --by-each holds numbers only, with over {count} values.")
    for columns in filter(None, wanted):
        evaluation.by[",".join(columns)] = break_down(scored, schema.outcomes, columns, bins)
    if len(wanted[0]) > 1:
        evaluation.notes.append(f"For each column on its own, pass {typed('--by-each', *wanted[0])}.")


def _add_groups(evaluation: Evaluation, scored: Spill, schema: Schema, columns: list[str], k: Sequence[int]) -> None:
    cutoffs = sorted(set(k)) or [DEFAULT_CUTOFF]
    if schema.counts_clicks:
        cutoffs = []
        evaluation.notes.append("Each row counts many impressions, so there is no NDCG, recall or MRR.")
    evaluation.grouped = measure_groups(scored, evaluation["rows"], schema.outcomes, columns, cutoffs)


def _dataset(scorer: Scorer, given: Any, options: EvaluateOptions) -> Data:
    if unused := options.changed_flags(*(name for name in options_of(ReadOptions) if name != "quiet")):
        raise PipelineError(f"{listing(unused)} is for input files, and none are given. Leave it out.")
    if given is None:
        if scorer.is_refit and options.split == "val":
            warn("--refit trained this run on the validation rows, so their metrics are too good. Use the test rows.")
        return scorer.training_data()
    data = as_data(given)
    if difference := data.encoder.difference_from(scorer.encoder):
        raise PipelineError(f"{data.path} is not encoded as the model expects: {difference}. Give the raw files.")
    if not _same_outcomes(data.schema, scorer.encoder.schema):
        names = [listing(outcome.name for outcome in one.outcomes) for one in (data.schema, scorer.encoder.schema)]
        raise PipelineError(
            f"{data.path} has the outcomes {names[0]}, and the model predicts {names[1]}. Give the raw files."
        )
    return data


def _same_outcomes(first: Schema, second: Schema) -> bool:
    """A single outcome may go by another name."""
    kinds = [[outcome.is_regression for outcome in schema.outcomes] for schema in (first, second)]
    return first.outcomes == second.outcomes or kinds[0] == kinds[1] == kinds[0][:1]


def _stored_rows(scorer: Scorer, data: Data, split: str, columns: list[str]) -> Iterator[_Rows]:
    if not data.rows[split]:
        raise PipelineError(f"{data.path} has no {split} rows. Choose another --split, or give labelled files.")
    kept, numbers = [name for name in columns if name in data.options.keep], data.schema.scalars
    if missing := [name for name in columns if name not in kept and name not in numbers]:
        raise PipelineError(
            f"{data.path} did not keep the raw values of {listing(missing)}. Preprocess with "
            f"{typed('--keep', *kept, *missing)} and pass that as --data, or give labelled raw files."
        )
    for start, stop, raw in _kept_blocks(data, split, kept):
        arrays = data.splits[split].view(start, stop)
        yield arrays, scorer.score_outcomes(arrays), raw


def _kept_blocks(data: Data, split: str, columns: list[str]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The first and the end row of each block, and its kept columns."""
    rows, start = data.rows[split], 0
    if not columns:
        yield from ((start, min(start + _BLOCK_ROWS, rows), {}) for start in range(0, rows, _BLOCK_ROWS))
        return
    with (
        data.folder.reading(f"{split}/{KEPT_FILE}", (pa.ArrowException, KeyError)) as path,
        pyarrow.parquet.ParquetFile(path) as file,
    ):
        for batch in file.iter_batches(_BLOCK_ROWS, columns=columns):
            if start + len(batch) <= rows:
                yield start, start + len(batch), {name: batch[name] for name in columns}
            start += len(batch)
        if start != rows:
            raise ValueError(f"it has {start:,} of {rows:,} rows")


def _raw_rows(scorer: Scorer, inputs: Any, options: EvaluateOptions, columns: list[str]) -> Iterator[_Rows]:
    for block, predictions in scorer.score_blocks(inputs, options, labelled=True, keep=columns):
        yield block.arrays, predictions, dict(zip(columns, block.kept, strict=True))
