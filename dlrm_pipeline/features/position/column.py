"""The role `position`: the number of the slot in which a row's item was shown. The lowest is the top."""

from collections.abc import Callable
from dataclasses import dataclass

from dlrm_pipeline.columns.column import Columns, Flag, Guess, with_markers
from dlrm_pipeline.columns.guessing import Values
from dlrm_pipeline.columns.number import Number, is_number
from dlrm_pipeline.errors import PipelineError, listing


@dataclass(frozen=True)
class Position(Number):
    role, forms = "position", ("raw",)
    is_scalar, is_optional = False, True

    @classmethod
    def guess(cls, values: Values) -> None:
        return None

    @classmethod
    def from_flag(cls, flag: Flag, sample: Callable[[], Values]) -> Guess:
        values = sample()
        unmarked = values.without(found := values.usual_markers())
        if not unmarked or not unmarked.mostly(is_number, 0.95):
            words = listing((repr(cell) for cell in unmarked.counts if not is_number(cell)), 3) or "no value"
            raise PipelineError(
                f"--position takes the numbers of slots, and column {flag.name} holds {words}. Number the slots from "
                "the top down, or name the spellings of no slot with --missing."
            )
        return with_markers(Guess(cls(flag.name), "--position"), values, found)

    def check(self, schema: Columns) -> None:
        if len(names := [column.name for column in schema.having(self.role)]) > 1:
            raise PipelineError(f"Only one of {listing(names)} can be the position. Give the others another role.")
