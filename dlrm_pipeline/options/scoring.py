"""Options of the commands that use a trained model."""

from dataclasses import dataclass

from dlrm_pipeline.options.declaration import Options, option
from dlrm_pipeline.options.join_specs import JoinSpec, parse_joins
from dlrm_pipeline.options.preprocessing import Names, ReadOptions


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    gpu: bool = option(False, "score on a GPU")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ScoreOptions):
    keep: Names = option((), "input columns to write beside the probability", metavar="COL,..")
    allow_formulas: bool = option(False, "in CSV, leave as it is any text that a spreadsheet would run")
    overwrite: bool = option(False, "replace a file that predict did not write")


USUAL_CANDIDATES = 100


@dataclass(frozen=True, kw_only=True)
class RecommendOptions(ScoreOptions):
    k: int = option(10, "items for each user", least=1, most=10_000)
    include_seen: bool = option(False, "also recommend the items that a user already has")
    candidates: int | None = option(
        None, f"items for each user that --rerank chooses from (default: {USUAL_CANDIDATES})", least=1, most=10_000
    )
    allow_formulas: bool = option(False, "in CSV, leave as it is any text that a spreadsheet would run")
    overwrite: bool = option(False, "replace a file that recommend did not write")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    int8: bool = option(False, "store the tables as 8-bit integers")
    overwrite: bool = option(False, "replace an earlier export")


@dataclass(frozen=True, kw_only=True)
class ImportOptions(Options):
    dictionaries: str | None = option(
        None, "the folder of the reference's *_fea_dict_J.npz; with it, the run can score raw rows", metavar="DIR"
    )
    max_ind_range: int | None = option(
        None,
        "the --max-ind-range that the reference ran with, or 0 for none; goes with --dictionaries",
        least=0,
        most=2**32,
    )
    overwrite: bool = option(False, "replace an earlier run")


DEFAULT_BINS, DEFAULT_CUTOFF, MAX_SLICES = 10, 10, 200


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ScoreOptions):
    split: str | None = option(None, "the dataset's rows to score (default: test)", choices=("val", "test"))
    by: Names = option((), "also measure each value of this column, or each combination of a,b", metavar="COL,..")
    by_each: Names = option((), "as --by, for each of these columns on its own", metavar="COL,..")
    bins: int | None = option(
        None,
        f"cut columns of numbers into this many ranges, or 0 for none (default: {DEFAULT_BINS}, for the model's "
        "numeric columns that have many values)",
        least=0,
        most=MAX_SLICES,
    )
    group: Names = option(
        (), "also give AUC, NDCG, recall and MRR within each value of this column, such as a user", metavar="COL,.."
    )
    k: tuple[int, ...] = option(
        (), f"the places that NDCG@k and recall@k count (default: {DEFAULT_CUTOFF})", least=1, metavar="K,.."
    )


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(ScoreOptions):
    keep: Names = option((), "input columns to write beside the shares", metavar="COL,..")
    outcome: str | None = option(None, "the outcome to explain (default: the first)", metavar="COL")
    samples: int | None = option(
        None,
        "orders of the columns to average over; more are slower and more exact (default: by the count of columns)",
        least=1,
        most=1 << 16,
    )
    allow_formulas: bool = option(False, "in CSV, leave as it is any text that a spreadsheet would run")
    overwrite: bool = option(False, "replace a file that explain did not write")


@dataclass(frozen=True, kw_only=True)
class DailyOptions(ScoreOptions):
    json: bool = option(False, "print the result as JSON, and nothing else but warnings and errors", "output")

    @property
    def is_silent(self) -> bool:
        return self.quiet or self.json


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DailyOptions):
    ignore: Names = option((), "columns or outcomes that may differ from training without failing", metavar="COL,..")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(DailyOptions):
    baseline: bool = option(False, "add logistic regression, fitted on the first run's dataset")
    scores: Names = option(
        (),
        "add another model by its file of scores, which has a line for each row",
        metavar="NAME=FILE",
        repeatable=True,
    )
    fail_if_worse: bool = option(
        False, "exit with status 3 if a run is worse than an earlier one or than a constant, or if the rows cannot tell"
    )
    tolerance: float = option(
        0.002, "a loss or AUC that changes by less than this share of itself is no worse", least=0, metavar="SHARE"
    )


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(DailyOptions):
    overwrite: bool = option(False, "replace an earlier run")


@dataclass(frozen=True, kw_only=True)
class RefreshOptions(ReadOptions):
    overwrite: bool = option(False, "replace another run or export in --out")


@dataclass(frozen=True, kw_only=True)
class EmbeddingsOptions(Options):
    member: int = option(1, "which model of an ensemble to take them from; 1 is the best", least=1)
    overwrite: bool = option(False, "replace a file that this command did not write")


TOKEN_VARIABLE = "DLRM_PIPELINE_TOKEN"


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    host: str = option(
        "127.0.0.1", f"the address to listen on; set {TOKEN_VARIABLE} to require a bearer token", metavar="ADDRESS"
    )
    port: int = option(8080, "the port to listen on, or 0 for any free one", least=0, most=65_535)
    name: str | None = option(None, "the model's name in URLs (default: the folder's)", metavar="NAME")
    watch: bool = option(False, "when the folder gets a new model, check it and swap it in")
    join: tuple[JoinSpec, ...] = option(
        (),
        "replace a side table that the model holds; --watch also watches this file",
        metavar="FILE:KEY",
        repeatable=True,
        parse=parse_joins,
    )
    workers: int = option(1, "processes that score; each uses one core", "resources", least=1, most=1024)
    max_rows: int = option(10_000, "the most instances in one request", "resources", least=1)
    max_body_bytes: int = option(8 << 20, "the largest request", "resources", least=1)
    max_queue: int = option(64, "requests that one worker may hold; further ones get 503", "resources", least=1)
