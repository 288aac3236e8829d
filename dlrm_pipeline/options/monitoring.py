"""Options of the commands that a scheduler runs each day: `check`, `compare` and `calibrate`."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import option
from dlrm_pipeline.options.data import Names
from dlrm_pipeline.options.serving import ScoreOptions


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
    fail_if_worse: bool = option(False, "exit with status 3 if a later run is worse than the first, beyond chance")
    tolerance: float = option(
        0.002, "a loss or AUC that changes by less than this share of itself is no worse", least=0, metavar="SHARE"
    )


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(DailyOptions):
    overwrite: bool = option(False, "replace an earlier run")
