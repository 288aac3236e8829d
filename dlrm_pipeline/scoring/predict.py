"""`predict`: raw rows to a file of predictions, a block at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, DisplayTable, percent
from dlrm_pipeline.checks.drift import DriftWatch, ValueCounts
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import PredictOptions
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.scorer import PROBABILITY, Context, Scorer
from dlrm_pipeline.storage.score_files import check_output, write_scores


@with_options(PredictOptions)
def predict(run: Any, inputs: Any, out: files.PathLike | None = None, context: Context = None, **keywords: Any) -> Any:
    """Score raw rows.

    Args:
        run: A run, an export, the folder of either, or a `DLRM`.
        inputs: Paths, a DataFrame or a list of dicts.
        out: A .csv or .parquet file to write, with a column for each outcome.
        context: The values that all rows in memory share.

    Returns:
        An array with the first outcome's prediction for each row, or with `out`, the path of the file.

    Example:
        >>> probabilities = dp.predict("runs/first", "today.csv", quiet=True)
    """
    options = PredictOptions.parse(keywords)
    scorer = load_scorer(run, gpu=options.gpu)
    if out is None:
        if unused := options.changed_flags("keep", "allow_formulas", "overwrite"):
            raise PipelineError(f"{listing(unused)} is for a file of scores. Name one with out=.")
        return np.ascontiguousarray(scorer.score_all(inputs, context, options)[:, 0])
    if context is not None:
        raise PipelineError(
            "A context is for scores that are returned. Leave out out=, or add its columns to the rows."
        )
    out, console = files.as_path(out, "--out"), Console(options.quiet)
    check_output(out, [inputs, *options.tables], "predict", options.overwrite)
    kept = _kept_names(options.keep, scorer.output_names)
    counts = ValueCounts(scorer.encoder)
    tables = _scored_tables(scorer, inputs, options, kept, counts, console)
    write_scores(tables, out, kept, scorer.output_names, "predict", options.allow_formulas)
    DriftWatch(scorer.encoder).warn(counts)
    what = "probabilities" if scorer.output_names == (PROBABILITY,) else f"rows of {listing(scorer.output_names)}"
    console.say(f"{_describe_unseen(counts)}Wrote {counts.rows:,} {what} to {out}.")
    return out


def _kept_names(keep: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """An outcome's prediction bears its name, so its kept values are written as `actual_NAME`."""
    names = [f"actual_{name}" if name in outputs and name != PROBABILITY else name for name in keep]
    if repeated := [name for name, count in Counter([*names, *outputs]).items() if count > 1]:
        raise PipelineError(f"With --keep, the file would have two columns named {listing(repeated)}. Leave one out.")
    return names


def _describe_unseen(counts: ValueCounts) -> str:
    if counts.record.hash_size:
        return "The columns are hashed, so unseen values cannot be told from seen ones.\n"
    rows = [list(pair) for pair in counts.unseen_shares().items()]
    return f"{DisplayTable({'column': str, 'unseen or rare values': percent}, rows)}\n\n" if rows else ""


def _scored_tables(
    scorer: Scorer, inputs: Any, options: PredictOptions, kept: list[str], counts: ValueCounts, console: Console
) -> Iterator[Any]:
    with console.progress("predict", None, "rows") as progress:
        for block, scores in scorer.score_blocks(inputs, options, keep=options.keep, counts=counts):
            progress.advance(len(scores))
            yield pa.table([*block.kept, *scores.T], names=[*kept, *scorer.output_names])
