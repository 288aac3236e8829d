"""Remembering the training rows, so that a later day, a comparison or a calibration can recognise them."""

import dataclasses
from functools import partial

import numpy as np

from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.base.durations import format_time
from dlrm_pipeline.encoding.census import LEARNED_FILE, RowCensus, learned_sample
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.log_record import LogRecord, Period
from dlrm_pipeline.errors import Finding
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.feature import Work
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.storage.encoder_files import encoder_file

_SAMPLE_ROWS, _REMEMBERED_DAYS = 4096, 64
_FEW_REPEATED, _ALL_REPEATED = 0.02, 0.95


class LearnedRows:
    """`log` is for the new encoder. `findings` says how the rows clash with those of --extend."""

    def __init__(self, chunks: list[Chunk], work: Work, earlier: Encoder | None, source: str | None) -> None:
        stride = work.splitter.day_ends[-1] // _SAMPLE_ROWS + 1
        samples = work.executor.run(
            "sample", [partial(_sample, chunk, work.splitter, work.log, stride) for chunk in chunks]
        )
        identities = np.array([one for own, _ in samples for one in own], np.uint64)
        seconds = np.array([one for _, own in samples for one in own], np.float64)
        period = Period.of(seconds, stride) if work.log.time and not work.splitter.cut.doubt else None
        self.log = dataclasses.replace(work.log, copies=work.splitter.cut.copies, period=period)
        self.findings, self.repeats_earlier = list[Finding](), False
        """The latter is set if all the training rows are among the earlier ones."""
        day, sample = len(earlier.record.ancestors) + 1 if earlier else 0, np.empty((0, 3), np.uint64)
        if earlier:
            sample = learned_sample(earlier)
            sample = sample[sample[:, 1] + _REMEMBERED_DAYS > day]
            (share,) = work.executor.run(
                "recognise", [partial(_learned_share, chunks, work.splitter, work.log, earlier)]
            )
            self._compare(share, earlier.record.log, str(source))
        own = np.column_stack([identities, *(np.full(len(identities), value, np.uint64) for value in (day, stride))])
        save_array(encoder_file(work.out, LEARNED_FILE), np.concatenate([sample, own]))

    def _compare(self, share: float, earlier: LogRecord | None, source: str) -> None:
        self.repeats_earlier = share > _ALL_REPEATED
        if share > _FEW_REPEATED:
            amount, counted = (
                ("All", "are not counted again") if self.repeats_earlier else (f"{share:.0%}", "count twice")
            )
            message = (
                f"{amount} of the training rows were given to {source} already. Their values {counted}, and "
                "--init-from would learn them a second time. Give each row on one day only."
            )
            self.findings.append(Finding("repeated", (), message))
        period, before = self.log.period, earlier and earlier.period
        if not period or not before:
            return
        if period.last + (period.last - period.first) / 2 < before.last and share <= _FEW_REPEATED:
            message = (
                f"These rows are older than the latest of {source}: they end on {format_time(period.last)}, "
                f"and those end on {format_time(before.last)}. A model follows what it learns last, so give the days "
                "in order."
            )
            self.findings.append(Finding("older", (str(self.log.time),), message))
            self.log = dataclasses.replace(self.log, period=dataclasses.replace(period, last=before.last))


def _training_rows(chunk: Chunk, splitter: Splitter) -> np.ndarray:
    """A mask of the rows before down-sampling. Of a raw row that is stored twice, it has one."""
    is_training = ~chunk.held_out(splitter)
    return is_training & (chunk.clicked() == 0) if chunk.schema.counts_clicks else is_training


def _sample(chunk: Chunk, splitter: Splitter, log: LogRecord, stride: int) -> tuple[list[int], list[float]]:
    """Task: the identities and the times of every so many training rows."""
    rows = np.arange(-chunk.first_row % stride, chunk.rows, stride)
    if not len(rows := rows[_training_rows(chunk, splitter)[rows]]):
        return [], []
    return log.identities(chunk.schema, chunk.block(rows)).tolist(), chunk.seconds()[rows].tolist()


def _learned_share(chunks: list[Chunk], splitter: Splitter, log: LogRecord, earlier: Encoder) -> float:
    """Task: the share of the training rows that the earlier days had."""
    census = RowCensus(earlier)
    for chunk in chunks if len(learned_sample(earlier)) else ():
        block = chunk.block(np.flatnonzero(_training_rows(chunk, splitter)))
        census.add_identities(log.identities(chunk.schema, block))
    return census.learned_share
