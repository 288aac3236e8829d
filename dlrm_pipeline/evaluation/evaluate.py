"""`evaluate`: a model's metrics on held-out rows or on new labelled files, whole and by slice."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.display import DisplayTable, Summary, percent
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.metrics.held_out import predict_split
from dlrm_pipeline.metrics.metrics import METRICS, MetricAccumulator, Predictions, format_metric, group_auc, measure
from dlrm_pipeline.options.base import with_options
from dlrm_pipeline.options.serving import EvaluateOptions
from dlrm_pipeline.reading.values.arrow import TEXT, kept_text
from dlrm_pipeline.serving.load import load
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.storage.dataset import KEPT_FILE, Data, as_data

_MAX_SLICES = 200


class ScoredBlock(NamedTuple):
    predictions: Predictions
    raw_columns: list[Any]
    """An Arrow array for each of the columns that --by and --group name."""


@dataclass(repr=False)
class Evaluation:
    metrics: dict[str, Any]
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The metrics for each value of the `by` column, largest slice first."""
    group: dict[str, Any] | None = None
    """The mean AUC within the `group` column's values."""
    source: str = "rows"

    def __getitem__(self, metric: str) -> Any:
        return self.metrics[metric]

    def tables(self) -> Summary:
        rows = {"all": self.metrics} | {f"= {value}": metrics for value, metrics in self.slices.items()}
        formats: dict[str, Any] = {self.source: str, "rows": "{:,}".format, "click rate": percent}
        table = DisplayTable(
            formats | dict.fromkeys(METRICS.values(), format_metric),
            [[name, *(metrics[key] for key in ("rows", "click_rate", *METRICS))] for name, metrics in rows.items()],
            absent="undefined",
        )
        reasons = dict.fromkeys(metrics["undefined"] for metrics in rows.values() if "undefined" in metrics)
        notes = [f"Undefined: {reason}." for reason in reasons]
        if group := self.group:
            notes.append(
                f"AUC per {group['column']}: {format_metric(group['auc'])}, over {group['groups']:,} groups. Another "
                f"{group['one_class_groups']:,} have one class only, and so no AUC."
                + (f" {empty:,} rows have no value there." if (empty := group["rows_without_value"]) else "")
            )
        return Summary({"metrics": table}, notes)

    def __repr__(self) -> str:
        return repr(self.tables())

    def _repr_html_(self) -> str:
        return self.tables()._repr_html_()


@with_options(EvaluateOptions)
def evaluate(run: Any, inputs: Any = None, *, data: Any = None, **keywords: Any) -> Evaluation:
    """Measure a run, an export or a `DLRM` on labelled raw `inputs`, or else on a dataset's held-out rows.

    The dataset is `data`, or by default the one that the run was trained on.
    """
    options = EvaluateOptions.parse(keywords)
    scorer = load(run, gpu=options.gpu)
    known = [column.name for column in scorer.encoder.schema.columns]
    by, group = (_column_names(given, known) for given in (options.by, options.group))
    columns = list(dict.fromkeys([*by, *group]))
    if inputs is None:
        split = options.split or "test"
        source, blocks = split, _stored_blocks(scorer, _dataset(scorer, data, options), split, columns)
    elif data is not None or options.split:
        raise PipelineError("--data and --split choose stored rows. Give either them or input files.")
    else:
        source, blocks = "input", _raw_blocks(scorer, inputs, options, columns)
    accumulator, held = MetricAccumulator(), []
    with Console(options.quiet).progress("evaluate", None, "rows") as progress:
        for block in blocks:
            accumulator.add(block.predictions)
            held += [block] if columns else []
            progress.advance(len(block.predictions.labels))
    evaluation = Evaluation(accumulator.result(), source=source + (f", by {options.by}" if options.by else ""))
    if held:
        _break_down(evaluation, held, columns, by, group)
    return evaluation


def _column_names(given: str | None, known: list[str]) -> list[str]:
    """Commas separate names, unless the whole is one."""
    return [given] if given in known else [name.strip() for name in (given or "").split(",") if name.strip()]


def _dataset(scorer: Scorer, given: Any, options: EvaluateOptions) -> Data:
    if unused := options.changed_flags("delimiter", "columns", "header", "quoting", "decimal", "chunk_size"):
        raise PipelineError(f"{listing(unused)} is for input files, and none are given. Leave it out.")
    if given is None:
        return scorer.training_data()
    data = as_data(given)
    if difference := data.encoder.difference_from(scorer.encoder):
        raise PipelineError(f"{data.path} is not encoded as the model expects: {difference}. Give the raw files.")
    return data


def _stored_blocks(scorer: Scorer, data: Data, split: str, columns: list[str]) -> Iterator[ScoredBlock]:
    if not data.rows[split]:
        raise PipelineError(f"{data.path} has no {split} rows. Choose another --split, or give labelled files.")
    kept, start = _kept_columns(data, split, columns), 0
    for predictions in predict_split(scorer.score_arrays, data, split):
        rows = len(predictions.labels)
        yield ScoredBlock(predictions, [column.slice(start, rows).combine_chunks() for column in kept])
        start += rows


def _kept_columns(data: Data, split: str, columns: list[str]) -> list[Any]:
    if missing := [name for name in columns if name not in data.options.keep]:
        raise PipelineError(
            f"{data.path} did not keep the raw values of {listing(missing)}. Preprocess with --keep "
            f"{','.join(columns)} and pass that as --data, or give labelled raw files."
        )
    if not columns:
        return []
    with data.folder.reading(f"{split}/{KEPT_FILE}", (pa.ArrowException, KeyError)) as path:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read(columns)
        if len(table) != data.rows[split]:
            raise ValueError(f"it has {len(table):,} of {data.rows[split]:,} rows")
        return [table[name] for name in columns]


def _raw_blocks(scorer: Scorer, inputs: Any, options: EvaluateOptions, columns: list[str]) -> Iterator[ScoredBlock]:
    for block, probabilities in scorer.score_rows(inputs, options, labelled=True, keep=columns):
        yield ScoredBlock(Predictions.for_rows(probabilities, block.arrays), block.kept)


def _break_down(
    evaluation: Evaluation, held: list[ScoredBlock], columns: list[str], by: list[str], group: list[str]
) -> None:
    predictions = Predictions.join([block.predictions for block in held])

    def text(name: str) -> Any:
        parts = [kept_text(block.raw_columns[columns.index(name)], name) for block in held]
        return pa.chunked_array(parts, TEXT).combine_chunks()

    def encoded(names: list[str]) -> Any:
        return pc.dictionary_encode(pc.binary_join_element_wise(*map(text, names), pa.scalar(" | ", TEXT)))

    if by:
        evaluation.slices = _slices(predictions, encoded(by))
    if group:
        groups = encoded(group)
        # Rows with no value are left out: together they would count as one very large group.
        known = np.all([np.asarray(pc.not_equal(text(name), "")) for name in group], axis=0)
        numbers = np.unique(np.asarray(groups.indices)[known], return_inverse=True)[1]
        found = group_auc(predictions.take(known), numbers)
        evaluation.group = found | {"column": ",".join(group), "rows_without_value": int((~known).sum())}


def _slices(predictions: Predictions, values: Any) -> dict[str, dict[str, Any]]:
    codes = np.asarray(values.indices)
    largest = np.argsort(-np.bincount(codes, predictions.weights), kind="stable")
    slices = {
        values.dictionary[code].as_py(): measure(predictions.take(codes == code)) for code in largest[:_MAX_SLICES]
    }
    if len(rest := largest[_MAX_SLICES:]):
        slices[f"({len(rest):,} other values)"] = measure(predictions.take(np.isin(codes, rest)))
    return slices
