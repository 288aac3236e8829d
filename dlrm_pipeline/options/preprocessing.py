"""Options of reading and preprocessing."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.base.durations import format_duration, parse_duration
from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.options.declaration import Options, option
from dlrm_pipeline.options.join_specs import JoinSpec, parse_clicks, parse_joins


def _parse_encoding(name: Any) -> str:
    try:
        "text".encode(name)  # Unlike the lookup, this refuses codecs such as hex.
    except (LookupError, TypeError, ValueError):
        raise PipelineError(f"--encoding cannot be {name!r}. Give a name such as utf-8, cp1252 or shift_jis.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


DEFAULT_DATA = "data/processed"
# By default a column keeps rarer values than this too, as far as it stays within SMALL_VOCABULARY ids.
USUAL_MIN_COUNT = 5
SMALL_VOCABULARY = 100_000
MAX_THREADS = 1024
NO_GROUPS = "none"
ALL_POSITIVE = "If every row is a click or a purchase, preprocess with --implicit ITEM_COL --per USER_COL to recommend."
Names = tuple[str, ...]
NAMED_DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "ctrl-a": "\x01"}
_ESCAPE = re.compile(r"\\(t|x[0-7][0-9a-fA-F]|u00[0-7][0-9a-fA-F]|[01][0-7][0-7])")

# The tags of the options below.
RECORDED = "recorded"
"""It changes the result in a way that the schema and the encoder do not show, so the manifest records it."""
CARRIED = "carried"
"""--extend takes it from the earlier dataset, unless it is given anew."""
ROLE = "role"
"""It sets the roles of columns, which --extend takes from the earlier dataset."""

ADDS_COLUMNS = "adds columns"
"""It sets the roles of inputs, and so may go with --extend, to add some."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """The side tables of the rows, and how text files are laid out, which is detected where it is not given."""

    join: tuple[JoinSpec, ...] = option(
        (),
        "add the columns of a table to the rows with its keys, or replace the table that a model holds. KEY=COL where "
        "the table has another name for it, and KEY,COL,.. names the columns of a table with no header",
        metavar="FILE:KEY",
        repeatable=True,
        parse=parse_joins,
    )
    clicks: tuple[JoinSpec, ...] = option(
        (),
        "take the label from a table of clicks: a row was clicked if its KEY is there. KEY+KEY for several columns, "
        "and KEY=COL where the table has another name",
        "columns",
        metavar="FILE:KEY",
        repeatable=True,
        parse=parse_clicks,
    )
    encoding: str | None = option(
        None,
        "the encoding of text files, such as cp1252, shift_jis or utf-16 (default: the model's, or else utf-8)",
        "text files",
        metavar="NAME",
        tags=(RECORDED,),
        parse=_parse_encoding,
    )
    delimiter: str | None = option(
        None,
        f"what separates fields: any text, an escape like \\x01, or {', '.join(NAMED_DELIMITERS)} (default: detected)",
        "text files",
        metavar="TEXT",
        tags=(RECORDED,),
    )
    columns: Names = option(
        (), "names for the columns of files that have no header", "text files", metavar="NAME,..", tags=(RECORDED,)
    )
    header: str | None = option(
        None,
        "whether files begin with column names (default: detected)",
        "text files",
        choices=("yes", "no"),
        tags=(RECORDED,),
    )
    quoting: str | None = option(
        None,
        "whether quotes enclose fields (default: yes, but detected for tabs)",
        "text files",
        choices=("yes", "no"),
        tags=(RECORDED,),
    )
    decimal: str | None = option(
        None,
        "the decimal mark; the other one may group thousands (default: detected)",
        "text files",
        choices=("point", "comma"),
        tags=(RECORDED,),
    )
    chunk_size: int = option(
        16 << 20, "bytes of text read at a time; never changes the result", "resources", least=1, most=1 << 30
    )

    def __post_init__(self) -> None:
        text = self.delimiter_text
        if text is not None and (not text or text.isalnum() or set(text) & set('"\r\n')):
            hint = suggestion(text.lower(), NAMED_DELIMITERS, lead="Give the mark itself, or one of:")
            raise PipelineError(f"--delimiter cannot be {self.delimiter!r}. {hint}")

    @property
    def tables(self) -> list[Any]:
        """The inputs that the options name."""
        return [spec.table for spec in (*self.join, *self.clicks)]

    @property
    def delimiter_text(self) -> str | None:
        """The characters that --delimiter stands for."""
        if self.delimiter is None:
            return None
        spelled = _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), self.delimiter)
        return NAMED_DELIMITERS.get(self.delimiter, spelled)


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions(ReadOptions):
    label: Names = option(
        (),
        "the yes-or-no column to predict, or several (default: found by its name)",
        metavar="COL,..",
        tags=(ROLE,),
        repeatable=True,
    )
    min_count: int | None = option(
        None,
        f"training rows that a value needs to get its own id (default: from 1 to {USUAL_MIN_COUNT}, by the column)",
        least=1,
        tags=(RECORDED,),
    )
    hash_size: int | None = option(
        None, "hash each column to this many ids, with no vocabulary", least=1, most=2**31 - 3, tags=(RECORDED,)
    )
    event_delay: str | None = option(
        None,
        "how soon an event reaches the scorer, as in 10m. Each row then gets counters of the events before that",
        metavar="TIME",
        tags=(RECORDED,),
        parse=lambda given: format_duration(parse_duration(given, "--event-delay")),
    )
    overwrite: bool = option(False, "replace a dataset made from other inputs or options")

    split: str | None = option(
        None,
        "train/val/test shares, `kaggle` or `last-file` (default: 80/10/10, or 90/5/5 with --implicit; with --val or "
        "--test, 100/0/0)",
        "splits",
        metavar="SPLIT",
        tags=(RECORDED, CARRIED),
    )
    split_by: str | None = option(
        None,
        "how shares are cut (default: time if the log has one, and else order)",
        "splits",
        choices=("order", "random", "time"),
        tags=(RECORDED, CARRIED),
    )
    group: str | None = option(
        None,
        f"rows that share this column stay on one side of every split and fold; `{NO_GROUPS}` for independent rows "
        "(default: found from the rows)",
        "splits",
        metavar="COL",
        tags=(RECORDED, CARRIED),
    )
    randomize: str = option(
        "total",
        "shuffle training rows across all days, within each day, or not at all",
        "splits",
        choices=("total", "day", "none"),
        tags=(RECORDED, CARRIED),
    )
    seed: int = option(0, "seeds the shuffle, the split and down-sampling", "splits", least=0, tags=(RECORDED,))
    keep_negatives: float = option(
        1.0,
        "share of unclicked training rows to keep; scores are corrected for it",
        "splits",
        above=0,
        most=1,
        metavar="RATE",
        tags=(RECORDED, CARRIED),
    )

    positive: Names = option(
        (),
        "what means a click: a label value, several as in 4,5, or a threshold as in '>=4'. Any other label means none. "
        "For a label after the first, repeat the flag with its name in front: paid=Y or 'stars>=4'",
        "columns",
        metavar="VALUES",
        tags=(ROLE,),
        repeatable=True,
    )
    target: Names = option(
        (), "amounts to predict, beside the labels or alone", "columns", metavar="COL,..", tags=(ROLE,)
    )
    given: Names = option(
        (),
        "an outcome that can only follow a label, as in purchase=click",
        "columns",
        metavar="COL=COL,..",
        tags=(ROLE,),
        repeatable=True,
    )
    impressions: str | None = option(
        None, "the column of impressions, where the label is a count of clicks", "columns", metavar="COL", tags=(ROLE,)
    )
    slate: str | None = option(
        None,
        "make a row for each item of the list SHOWN. CLICKED lists the clicked ones or has a flag for each, and is "
        "left out for items like N12-1",
        "columns",
        metavar="SHOWN[:CLICKED]",
        tags=(RECORDED, ROLE),
    )
    implicit: str | None = option(
        None,
        "the column of items in a log that has only clicks or purchases, and no label. With --per, train then fits a "
        "model for recommend",
        "columns",
        metavar="ITEM_COL",
        tags=(ADDS_COLUMNS,),
    )
    dense: Names = option((), "numeric columns", "columns", metavar="COL,..", tags=(ADDS_COLUMNS,))
    categorical: Names = option((), "categorical columns", "columns", metavar="COL,..", tags=(ADDS_COLUMNS,))
    list: Names = option(
        (),
        "list columns, each with its maximum length. Add :last to keep the last items, and :comma, :space or the like "
        "to set the separator",
        "columns",
        metavar="COL:MAX,..",
        tags=(ADDS_COLUMNS,),
    )
    text: Names = option(
        (), "columns of words, each with the most words to keep", "columns", metavar="COL:MAX,..", tags=(ADDS_COLUMNS,)
    )
    history: Names = option(
        (),
        "a list of earlier values of ITEM_COL, oldest first, whose last MAX items the model attends over",
        "columns",
        metavar="COL=ITEM_COL:MAX",
        tags=(ADDS_COLUMNS,),
    )
    per: str | None = option(
        None,
        "the column of users, from whose earlier clicks each history that the input lacks is built",
        "columns",
        metavar="COL",
        tags=(ADDS_COLUMNS,),
    )
    counters: Names = option(
        (),
        "with --event-delay, the columns and pairs of columns to count (default: those that help)",
        "columns",
        metavar="COL,COL+COL,..",
        tags=(RECORDED,),
    )
    vector: Names = option(
        (), "columns that hold a fixed count of numbers", "columns", metavar="COL,..", tags=(ADDS_COLUMNS,)
    )
    time: Names = option(
        (),
        "timestamp columns; only the first can be the log's time",
        "columns",
        metavar="COL[:FORM],..",
        tags=(ADDS_COLUMNS,),
    )
    position: str | None = option(
        None,
        "the column with the number of each item's slot; a row without it is scored at the top slot",
        "columns",
        metavar="COL",
        tags=(ADDS_COLUMNS,),
    )
    weight: str | None = option(
        None,
        "the column of row weights, or of impressions where the label is a rate",
        "columns",
        metavar="COL",
        tags=(ROLE,),
    )
    missing: Names = option(
        (),
        "further spellings of no value, in all columns or as COL=TOKEN",
        "columns",
        metavar="TOKEN,..",
        tags=(ADDS_COLUMNS,),
    )
    ignore: Names = option((), "columns to leave out of the model", "columns", metavar="COL,..", tags=(ROLE,))
    keep: Names = option(
        (),
        "columns to save as text with the validation and test rows",
        "columns",
        metavar="COL,..",
        tags=(RECORDED, CARRIED),
    )
    schema: str | None = option(
        None, "a schema.toml that gives the roles", "columns", metavar="FILE", tags=(ADDS_COLUMNS,)
    )
    skip_bad_rows: bool = option(
        False, "count bad rows and write them to a file, in place of stopping", tags=(RECORDED,)
    )

    extend: str | None = option(
        None, "keep the columns and ids of this dataset or run, and add new values", "earlier work", metavar="DATA"
    )
    forget_after: int | None = option(
        None,
        "with --extend, free the ids of values that no training row had in this many extensions",
        "earlier work",
        metavar="DAYS",
        least=1,
        tags=(RECORDED,),
    )
    max_ind_range: int | None = option(
        None,
        "for .npz files of facebookresearch/dlrm: the --max-ind-range that made them, or 0 for none. "
        "With it, runs can score raw rows",
        "earlier work",
        least=0,
        most=2**32,
    )

    threads: int | None = option(None, "threads to use (default: all cores)", "resources", least=1, most=MAX_THREADS)
    work_memory: int | None = option(
        None,
        "megabytes of working data to keep in memory. A job that needs more works on the disk, and can resume after "
        "a kill (default: 1000, or a quarter of the free memory if that is less)",
        "resources",
        least=0,
        metavar="MB",
    )
    cluster: str | None = option(None, "run on this Dask scheduler", "resources", metavar="ADDRESS")


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(Options):
    rows: int = option(200_000, "rows to write", least=1)
    shop: bool = option(False, "write a folder with a shop's users, items and events, in place of Criteo's layout")
    seed: int = option(0, "picks the rows; the planted signal stays the same", least=0)
    day: int = option(0, "later days drift: new values appear and effects change", least=0, most=100_000)
    overwrite: bool = option(False, "replace the file if it exists")
