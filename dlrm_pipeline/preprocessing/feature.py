"""`PreprocessingFeature`: the places at which a feature takes part in preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.log_record import LogRecord
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.reader import RowBlock


@dataclass(frozen=True)
class Work:
    """What is settled once all rows are read."""

    executor: Executor
    splitter: Splitter
    log: LogRecord
    out: Path
    """The dataset's folder."""


class PreprocessingFeature:
    """Each method does nothing by default, and they are called in this order.

    What it saves in the encoder's folder, an `Enricher` reads when rows are scored.
    """

    wrapper: Opener | None = None
    """What `wrapped_opener` takes, to give the sources other columns or rows. It opens the training inputs first."""
    group: str | None = None
    """A column whose rows it knows to belong together."""
    fill_block: Callable[[RowBlock], None] | None = None
    """Completes each block of rows as it is read. It runs in a task, so it must pickle."""
    named_columns: Sequence[str] = ()
    """The columns that its options mention, which help to tell a header from a row."""
    follows_time = False
    """Whether using it says that the log has a time, whatever the rows look like."""
    added_cells = 0
    """About how many numbers `build` will add to each row, beyond those of the schema."""

    @classmethod
    def implied_options(cls, options: PreprocessOptions, has_held_out_files: bool) -> PreprocessOptions:
        """The user's options, with those that follow from its own. They may call for further features."""
        return options

    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        """`earlier` is the encoder of --extend, and `known` holds its columns or else those of --schema."""
        self.options, self.earlier = options, earlier

    def take_flags(self, roles: Roles) -> None:
        """Give roles to the columns that its options name, before those of the others are guessed."""

    def complete_roles(self, roles: Roles) -> None:
        """Change its columns' settings, now that every column has a role."""

    def start(self, wanted: ColumnRequest, features: Sequence["PreprocessingFeature"]) -> None:
        """The schema is settled, and no row is read yet. `features` are all those of the job."""

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        """All rows are read, and none is counted yet. Returns the chunks to go on with, which may have more columns."""
        return chunks

    def finish(self, encoder: Encoder, out: Path) -> None:
        """The vocabularies are chosen."""
