"""Options of the commands that use a trained model."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import Options, option
from dlrm_pipeline.options.data import Names, ReadOptions


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    gpu: bool = option(False, "score on a GPU")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ScoreOptions):
    keep: Names = option((), "input columns to write beside the probability", metavar="COL,..")
    allow_formulas: bool = option(False, "in CSV, leave as it is any text that a spreadsheet would run")
    overwrite: bool = option(False, "replace a file that predict did not write")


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
