"""The roles of what is predicted, and of the rows' weights. `reading/labels.py` reads them together."""

from collections.abc import Callable
from dataclasses import dataclass

from dlrm_pipeline.columns.column import Column, Flag, Guess
from dlrm_pipeline.columns.guessing import Values
from dlrm_pipeline.columns.number import Number, dense_column
from dlrm_pipeline.errors import PipelineError


@dataclass(frozen=True)
class OutcomeColumn(Column):
    """One that `is_computed` is in no input, and is 1 in every row."""

    missing: tuple[str, ...] = ()
    """Further spellings of no value."""
    order: int = 0
    """Its place among the labels, or among the targets."""
    given: str = ""
    """For an outcome that can only follow a label, that label."""


@dataclass(frozen=True)
class Label(OutcomeColumn):
    """A yes or a no, or else a count or a rate of clicks."""

    positive: str | None = None
    """What means a click, by the form: a value, `4,5` or `>=4`. None stands for the usual spellings of yes."""
    empty_means_no: bool = False
    """For a label after the first, whose empty cells are otherwise unknown."""

    role = "label"
    forms = ("", "values", "threshold", "count", "rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positive is not None:
            object.__setattr__(self, "positive", str(self.positive))
        if self.form in ("values", "threshold") and not self.positive:
            raise PipelineError(f"The label {self.name!r} has the form {self.form}, which needs `positive`.")


@dataclass(frozen=True)
class Target(OutcomeColumn):
    """A regression target. It is written as a numeric input is."""

    unit: str = ""

    role = "target"
    forms = ("raw", "amount", "amount-comma", "duration")

    @classmethod
    def from_flag(cls, flag: Flag, sample: Callable[[], Values]) -> Guess:
        values = sample()
        number = dense_column(values.without(values.usual_markers()))
        return Guess(cls(flag.name, number.form, unit=number.unit), "--target")

    def as_number(self) -> Number:
        return Number(self.name, self.form, self.missing, self.unit)


@dataclass(frozen=True)
class Weight(Column):
    role = "weight"
