"""The role `counter`: numbers that are computed from the earlier rows with the same values in some columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.durations import parse_duration
from dlrm_pipeline.columns.column import Columns, Input, TextCells
from dlrm_pipeline.errors import PipelineError

NUMBERS_PER_SPAN, FURTHER_NUMBERS = 3, 3


class Timing(NamedTuple):
    """A counter's durations, in seconds."""

    delay: int
    max_lag: int
    spans: tuple[int, ...]


@dataclass(frozen=True)
class Counter(Input):
    """The views and clicks of a row's values, in the time before it.

    Each span, and then all time, gives three numbers: the log of 1 + views, that of 1 + clicks, and the smoothed log
    odds of a click against those of the whole log. Three more follow: the log of the seconds since the first event,
    that since the last, and a constant. In a row with no counters all are missing, which the model tells by the last.
    """

    of: tuple[str, ...] = ()
    """The categorical columns whose values, taken together, are counted."""
    time: str = ""
    delay: str = "0s"
    """A row counts only the events that are older than itself by more than this."""
    spans: tuple[str, ...] = ()
    max_lag: str = "0s"
    """If the latest event that a row may count is older than the delay by more than this, the row gets no counters."""
    counts_copies: bool = False
    """Whether rows that agree in their time and all columns are different events, as in a log of whole hours."""

    role, array, forms, feeds_bottom = "counter", "dense", ("logged",), True

    @property
    def timing(self) -> Timing:
        delay, max_lag, *spans = (parse_duration(one, self.name) for one in (self.delay, self.max_lag, *self.spans))
        return Timing(delay, max_lag, tuple(spans))

    def check(self, schema: Columns) -> None:
        if not self.of or any(schema.role_of(name) != "categorical" for name in self.of):
            raise PipelineError(f"{self.name} can count categorical columns alone. Name them with --categorical.")
        if schema.role_of(self.time) != "time" or schema.label.role != "label":
            raise PipelineError("Counters need a label and a time column. Name them with --label and --time.")
        first = schema.having("counter")[0]
        if (self.time, self.timing, self.counts_copies) != (first.time, first.timing, first.counts_copies):
            raise PipelineError(f"{self.name} and {first.name} may differ in `of` alone. Give both the same settings.")

    def describe(self) -> tuple[dict[str, Any], list[str]]:
        return {"delay": self.delay}, []

    @property
    def is_computed(self) -> bool:
        return True

    @property
    def event_time(self) -> str:
        return self.time

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.of, self.time)

    @property
    def number_count(self) -> int:
        return NUMBERS_PER_SPAN * (len(self.spans) + 1) + FURTHER_NUMBERS

    def parse(self, cells: TextCells, schema: Columns) -> np.ndarray:
        """The numbers stay missing here, and are filled in from the events."""
        return np.full((cells.rows, self.number_count), np.nan, np.float32)


def counter_name(columns: tuple[str, ...]) -> str:
    return f"counts({'+'.join(columns)})"
