"""Raw rows to the arrays that a model takes. Scoring, evaluation and streaming all read through this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.inputs import wrapped_opener
from dlrm_pipeline.reading.reader import Reader, RowBlock, report_notes, share_decimal_marks
from dlrm_pipeline.reading.source import Piece


class EncodedBlock(NamedTuple):
    arrays: Arrays
    kept: list[Any]
    """An Arrow array for each column that is passed through."""
    parsed: RowBlock


class InputPiece(NamedTuple):
    """A part of an input that can be read without the rest."""

    reader: Reader
    piece: Piece
    encoder: Encoder
    """With the enrichers that the call's options ask for."""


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
            optional=encoder.optional_columns,
            # With labels, rows may be matched to those of training, or added to counters. That takes all their values.
            skipped=frozenset(() if labelled else record.ignored),
            time=record.log.time if record.log else None,
        )

    def open(self, inputs: Any, options: ReadOptions) -> list[InputPiece]:
        """Check the columns of every input, and cut the inputs into pieces. No file is left open."""
        encoder, options = self.encoder.with_options(options, self.wanted.keep), self.encoder.completed(options)
        opener = wrapped_opener(one.wrapper(self.wanted.labelled) for one in encoder.enrichers.values())
        groups = opener(inputs, options, self.wanted.keep, known=encoder.schema.columns)
        sources = [source for group in groups for source in group]
        share_decimal_marks(sources, self.wanted)
        readers = [Reader(source, self.wanted) for source in sources]
        for reader in readers:
            reader.report_layout()
        return [InputPiece(one, piece, encoder) for one in readers for piece in one.source.pieces(options.chunk_size)]

    def read(self, inputs: Any, options: ReadOptions) -> Iterator[EncodedBlock]:
        return self.encode(self.open(inputs, options))

    def encode(self, pieces: Iterable[InputPiece]) -> Iterator[EncodedBlock]:
        notes = Counter[str]()
        for reader, piece, encoder in pieces:
            for block in reader.read(piece):
                notes.update(block.notes)
                for enricher in encoder.filling:
                    notes.update(enricher.fill(block.keys, block.arrays["dense"], block.seconds, self.wanted.labelled))
                yield EncodedBlock(block.arrays | {"sparse": self.encoder.ids(block.keys)}, block.kept, block)
        report_notes(notes)
