"""What a dataset's splits were cut by, and where each row stands in that cut."""

from dataclasses import dataclass

from dlrm_pipeline.schema import ArraySpec, Schema

HOUR = 3600
PLACES = "places"
"""An int32 for each row: its second, counted from `Cut.origin`, or else a hash of its group."""


@dataclass(frozen=True)
class Cut:
    time: str | None = None
    """The time column, if the held-out rows are later than the training rows."""
    origin: int = 0
    """A second since 1970, near the middle of the log."""
    groups: str = ""
    """The groups of rows that are kept whole, in words."""
    running_counts: tuple[str, ...] = ()
    """The numeric columns that count something for each id, and so outgrow the range that training sees."""
    doubt: str = ""
    """For a time column that is not the log's time, a sentence that says why."""

    def arrays(self, schema: Schema) -> dict[str, ArraySpec]:
        """The arrays of each split. Independent rows need no places."""
        return schema.arrays | ({PLACES: ArraySpec("int32")} if self.time or self.groups else {})

    @property
    def one_class_remedy(self) -> str:
        """For a split whose rows all have one label. A random split would leak the future of a log with a time."""
        if self.time:
            return "Check that the labels of the whole period have arrived, or hold out more rows with --split"
        return "If the rows are sorted by label, preprocess with --split-by random"

    def describe(self) -> list[str]:
        notes = [f"The log runs in time, by its column {self.time}. The latest rows are held out."] if self.time else []
        if self.groups:
            notes.append(f"The log has {self.groups}. Each stays whole.")
        return [*notes, self.doubt] if self.doubt else notes
