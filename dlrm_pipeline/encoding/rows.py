"""Raw rows to the arrays that a model takes. Scoring, evaluation and streaming all read through this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.joins.inputs import open_joined
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.reader import Reader, report_notes, share_decimal_marks
from dlrm_pipeline.reading.source import Piece


class EncodedBlock(NamedTuple):
    arrays: Arrays
    kept: list[Any]
    """An Arrow array for each column that is passed through."""


class RowEncoder:
    """An encoder bound to the columns that are wanted. It holds no state of a call, so threads can share it."""

    def __init__(self, encoder: Encoder, labelled: bool, keep: Sequence[str] = ()) -> None:
        self.encoder = encoder
        record = encoder.record
        self.wanted = ColumnRequest(
            encoder.schema,
            labelled,
            tuple(keep),
            record.decimal_comma,
            record.composed_accents,
            needs_all_outcomes=False,
        )
        # A name that a spreadsheet would run has an apostrophe before it in the files that we write.
        self._names = [*keep, *(f"'{column.name}" for column in encoder.schema.columns)]

    def open(self, inputs: Any, options: ReadOptions) -> list[tuple[Reader, Piece]]:
        """Check the columns of every input, and cut the inputs into pieces. No file is left open."""
        joins = self.encoder.joins.replaced(options, self.wanted.keep) if options.join else self.encoder.joins
        groups = open_joined(inputs, joins.tables, options, self._names, self.encoder.schema.columns)
        sources = [source for group in groups for source in group]
        share_decimal_marks(sources, self.wanted)
        readers = [Reader(source, self.wanted, fill_attributes=joins.fill_histories) for source in sources]
        for reader in readers:
            reader.report_layout()
        return [(reader, piece) for reader in readers for piece in reader.source.pieces(options.chunk_size)]

    def encode(self, pieces: Iterable[tuple[Reader, Piece]]) -> Iterator[EncodedBlock]:
        notes = Counter[str]()
        for reader, piece in pieces:
            for block in reader.read(piece):
                notes.update(block.notes)
                if self.encoder.schema.history_time:
                    notes.update(self.encoder.histories.fill(block.keys, block.seconds, self.wanted.labelled))
                    reader.fill_attributes(block.keys)
                yield EncodedBlock(block.arrays | {"sparse": self.encoder.ids(block.keys)}, block.kept)
        report_notes(notes)
