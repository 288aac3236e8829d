"""`predict`: raw rows to a file of probabilities, a block at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.display import DisplayTable, percent
from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.base import with_options
from dlrm_pipeline.options.serving import PredictOptions
from dlrm_pipeline.reading.inputs import named_files
from dlrm_pipeline.serving.load import load
from dlrm_pipeline.serving.score_files import COLUMN, mark_as_ours, write_csv, write_parquet, written_by_predict
from dlrm_pipeline.serving.scorer import Scorer


@with_options(PredictOptions)
def predict(run: Any, inputs: Any, out: files.PathLike | None = None, **keywords: Any) -> Any:
    """Score paths, a DataFrame or a list of dicts with a run, an export or a `DLRM`: one probability per row.

    With `out`, a .csv or .parquet file, the scores are written there and its path is returned. Without it
    they are returned as an array.
    """
    options = PredictOptions.parse(keywords)
    scorer = load(run, gpu=options.gpu)
    if out is None:
        if unused := options.changed_flags("keep", "allow_formulas", "overwrite"):
            raise PipelineError(f"{listing(unused)} is for a file of scores. Name one with out=.")
        return scorer.score_all(inputs, options)
    out, console = files.as_path(out, "--out"), Console(options.quiet)
    _check_output(out, inputs, options)
    counts = ValueCounts(scorer.encoder)
    with files.locked(out), files.replacing(out) as partial:
        tables = _scored_tables(scorer, inputs, options, counts, console)
        if out.suffix == ".csv":
            write_csv(tables, partial, options)
        else:
            write_parquet(tables, partial, options)
        mark_as_ours(partial)
    console.say(f"{_describe_unseen(counts)}Wrote {counts.rows:,} probabilities to {out}.")
    return out


def _check_output(out: Path, inputs: Any, options: PredictOptions) -> None:
    if out.suffix not in (".csv", ".parquet"):
        raise PipelineError(f"--out must end in .csv or .parquet, and {out} does not.")
    if COLUMN in options.keep or len(set(options.keep)) < len(options.keep):
        raise PipelineError(
            f"--keep names a column twice, or the column {COLUMN}, which the scores take. Leave it out."
        )
    if out.exists() and any(map(out.samefile, named_files(inputs))):
        raise PipelineError(f"{out} is one of the inputs. Choose another --out.")
    if out.exists() and not options.overwrite and not written_by_predict(out, options.keep):
        raise PipelineError(
            f"{out} exists and does not hold scores as predict writes them. Pass --overwrite, or choose another --out."
        )


def _describe_unseen(counts: ValueCounts) -> str:
    if counts.record.hash_size:
        return "The columns are hashed, so unseen values cannot be told from seen ones.\n"
    rows = [list(pair) for pair in counts.unseen_shares().items()]
    return f"{DisplayTable({'column': str, 'unseen or rare values': percent}, rows)}\n\n" if rows else ""


def _scored_tables(
    scorer: Scorer, inputs: Any, options: PredictOptions, counts: ValueCounts, console: Console
) -> Iterator[Any]:
    with console.progress("predict", None, "rows") as progress:
        for block, probabilities in scorer.score_rows(inputs, options, keep=options.keep, counts=counts):
            progress.advance(len(probabilities))
            yield pa.table([*block.kept, probabilities], names=[*options.keep, COLUMN])
