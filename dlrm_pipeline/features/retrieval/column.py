"""The role `implicit`: the outcome of a log in which every row is a click or a purchase."""

from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.columns.column import Columns
from dlrm_pipeline.columns.outcomes import OutcomeColumn
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.features.histories.column import HistoryFeatures, histories_of


@dataclass(frozen=True)
class Implicit(OutcomeColumn):
    ignored: tuple[str, ...] = ()
    """The columns that are named like a label, and do not say which rows count."""

    role = "implicit"

    @classmethod
    def parse_flag(cls, entry: str) -> None:
        """`ImplicitPreprocessing` takes --implicit, which names the column of the items."""

    @property
    def is_computed(self) -> bool:
        return True

    def check(self, schema: Columns) -> None:
        histories: list[Any] = schema.having("history")
        if len(histories) != 1 or not histories[0].per or schema.having("label", "target"):
            raise PipelineError(
                "A log of positives has no label or target, and one history, which --per builds. Leave out any others."
            )


def history_of(schema: Schema) -> HistoryFeatures:
    """The one history of a log of positives. It names the columns of the items and of the users."""
    return histories_of(schema)[0]
