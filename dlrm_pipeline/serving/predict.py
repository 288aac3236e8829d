"""`predict`: raw rows to a file of probabilities, a block at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.display import Table, percent
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.options.base import takes
from dlrm_pipeline.options.serving import PredictOptions
from dlrm_pipeline.reading.inputs import named_files
from dlrm_pipeline.reading.values.arrow import TEXT, kept_text
from dlrm_pipeline.schema import MISSING_ID, RARE_ID
from dlrm_pipeline.serving.load import load
from dlrm_pipeline.serving.scorer import Scorer

COLUMN = "probability"
_FORMULA, _NUMBER = r"^(?:[\t\r]|\s*[-+=@])", r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


@takes(PredictOptions)
def predict(run: Any, inputs: Any, out: files.PathLike | None = None, **keywords: Any) -> Any:
    """Score paths, a DataFrame or a list of dicts with a run or an export: one probability per row, in order.

    With `out`, a .csv or .parquet file, the scores are written there and its path is returned. Without it
    they are returned as an array.
    """
    options = PredictOptions.parse(keywords)
    scorer = load(run, gpu=options.gpu)
    if out is None:
        if idle := options.given("keep", "allow_formulas", "overwrite"):
            raise PipelineError(f"{listing(idle)} is for a file of scores. Name one with out=.")
        return np.concatenate([np.empty(0, np.float32), *(scores for _, _, scores in scorer.score(inputs, options))])
    out, console = Path(out), Console(options.quiet)
    _check_output(out, inputs, options)
    unseen = _Unseen(scorer)
    with files.locked(out), files.replacing(out) as partial:
        tables = _scored_tables(scorer, inputs, options, unseen, console)
        if out.suffix == ".csv":
            _write_csv(tables, partial, options)
        else:
            _write_parquet(tables, partial, options)
    console.say(f"{unseen.describe()}Wrote {unseen.rows:,} probabilities to {out}.")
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
    if out.exists() and not options.overwrite and not _holds_scores(out):
        raise PipelineError(f"{out} exists and does not hold scores. Pass --overwrite, or choose another --out.")


def _holds_scores(path: Path) -> bool:
    try:
        if path.suffix == ".parquet":
            return bool(pyarrow.parquet.read_schema(path).names[-1] == COLUMN)
        with path.open("rb") as file:
            return file.readline(1 << 20).rstrip().split(b",")[-1] == COLUMN.encode() or not path.stat().st_size
    except (OSError, pa.ArrowException):
        return False


class _Unseen:
    """Counts, for each slot, the values that have no id of their own."""

    def __init__(self, scorer: Scorer) -> None:
        self.encoder, self.rows = scorer.encoder, 0
        self.counts = np.zeros((2, scorer.encoder.schema.slot_count), np.int64)

    def add(self, ids: np.ndarray) -> None:
        self.rows += len(ids)
        self.counts += [(ids == RARE_ID).sum(axis=0), (ids != MISSING_ID).sum(axis=0)]

    def describe(self) -> str:
        if self.encoder.hash_size:
            return "The columns are hashed, so unseen values cannot be told from seen ones.\n"
        totals = {feature.name: self.counts[:, feature.slots].sum(axis=1) for feature in self.encoder.schema.features}
        rows = [[name, unseen / present if present else None] for name, (unseen, present) in totals.items()]
        return f"{Table({'column': str, 'unseen or rare values': percent}, rows)}\n\n" if rows else ""


def _scored_tables(
    scorer: Scorer, inputs: Any, options: PredictOptions, unseen: _Unseen, console: Console
) -> Iterator[Any]:
    with console.progress("predict", None, "rows") as progress:
        for block, ids, probabilities in scorer.score(inputs, options, keep=options.keep):
            unseen.add(ids)
            progress.advance(len(ids))
            yield pa.table([*block.kept, probabilities], names=[*options.keep, COLUMN])


def _write_parquet(tables: Iterator[Any], path: Path, options: PredictOptions) -> None:
    first = next(tables, None)
    schema = (
        first.schema
        if first is not None
        else pa.schema([*((name, TEXT) for name in options.keep), (COLUMN, pa.float32())])
    )
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for table in itertools.chain([] if first is None else [first], tables):
            try:
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise PipelineError(f"A kept column's type differs between inputs ({error}). Write a .csv.") from error


def defused(text: str) -> str:
    """A leading apostrophe makes a spreadsheet show text that it would otherwise run."""
    return f"'{text}" if re.search(_FORMULA, text) and not re.search(_NUMBER, text) else text


def _write_csv(tables: Iterable[Any], path: Path, options: PredictOptions) -> None:
    names = [name if options.allow_formulas else defused(name) for name in options.keep]
    changed = sum(new != old for new, old in zip(names, options.keep, strict=True))
    with path.open("wb") as file:
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow([*names, COLUMN])
        file.write(header.getvalue().encode())
        for table in tables:
            for index in range(len(names)):
                text = kept_text(table.column(index).combine_chunks(), names[index])
                if not options.allow_formulas:
                    risky = pc.and_not(
                        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
                    )
                    changed += pc.sum(risky).as_py() or 0
                    text = pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)
                table = table.set_column(index, names[index], text)
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    if changed:
        warn(
            f"{changed:,} kept values begin like a spreadsheet formula, and were given a leading apostrophe. To keep "
            "them as they are, pass --allow-formulas or write .parquet."
        )
