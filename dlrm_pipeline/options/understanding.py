"""Options of `evaluate` and `explain`."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import option
from dlrm_pipeline.options.data import Names
from dlrm_pipeline.options.serving import ScoreOptions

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
