"""The stages of preprocessing, in order. Each is a set of tasks for the executor."""

import dataclasses
import hashlib
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.options.preprocessing import ALL_POSITIVE
from dlrm_pipeline.preprocessing.chunks import Chunk, count_chunk, scan_piece, write_kept
from dlrm_pipeline.preprocessing.cut.plan import CutPlan
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.feature import Work
from dlrm_pipeline.preprocessing.job import Job
from dlrm_pipeline.preprocessing.learned import LearnedRows
from dlrm_pipeline.preprocessing.shuffle import ChunkPosition, Shuffle, discard_spilled, partition_rows, write_bucket
from dlrm_pipeline.preprocessing.splits import DOWNSAMPLED, TEST, TRAIN, VAL, Destinations, Splitter
from dlrm_pipeline.preprocessing.vocabulary import fit_encoder
from dlrm_pipeline.reading.reader import report_notes
from dlrm_pipeline.storage.dataset import KEPT_FILE, SKIPPED_FILE, SPLITS, ColumnStatistics, Manifest
from dlrm_pipeline.storage.split import checksum_block_rows

_SUSPICIOUS_WEIGHT = 1e30


class Stages:
    def __init__(self, job: Job, executor: Executor, out: Path) -> None:
        self.job, self.options, self.schema = job, job.options, job.schema
        self.executor, self.files, self.out = executor, executor.files, out
        self.skipped = 0

    def run(self) -> Manifest:
        """Write the arrays and the encoder, and describe them."""
        groups = self._scan()
        chunks = [chunk for group in groups for chunk in group]
        plan = CutPlan(self.job, groups, self.executor)
        splitter = plan.splitter
        work = Work(self.executor, splitter, self.job.log, self.out)
        for feature in self.job.features:
            chunks = feature.build(chunks, work)
        self.schema = chunks[0].schema
        counts = self.executor.run("count", [partial(count_chunk, chunk, splitter) for chunk in chunks])
        rows, clicks, missing = (
            np.sum([counted[name] for counted in counts], axis=0) for name in ("rows", "clicks", "missing")
        )
        self._check_rows(rows, clicks, plan.cut.one_class_remedy)
        self._check_weights(rows, np.max([counted["largest_weights"] for counted in counts], axis=0))
        training, lacking = _holding(TRAIN, chunks, counts), missing[len(self.schema.dense) :].tolist()

        learned = LearnedRows(chunks, work, self.job.earlier, self.options.extend)
        encoder, features = fit_encoder(self.job, chunks, training, lacking, work, learned)
        for feature in self.job.features:
            feature.finish(encoder, self.out)
        self._write_kept(chunks, splitter, counts)
        digest = self._shuffle(chunks, splitter, counts, rows[:DOWNSAMPLED].tolist())
        identity = digest, rows.tolist(), encoder.digest(), self.options.keep_negatives, self.options.randomize
        return Manifest(
            rows=dict(zip(SPLITS, rows.tolist(), strict=False)),
            clicks=dict(zip(SPLITS, clicks.tolist(), strict=False)),
            downsampled_rows=int(rows[DOWNSAMPLED]),
            skipped_rows=self.skipped,
            columns=self._describe_columns(missing / rows[TRAIN], features, counts),
            fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
            schema=self.schema,
            options=self.job.recorded_options,
            inputs=[Path(reader.source.name).name for reader in self.job.readers],
            job_digest=self.job.digest,
            checksum_block_rows=checksum_block_rows(self.schema),
            findings=(*plan.findings, *learned.findings),
            cut=plan.cut,
            repeats_earlier=learned.repeats_earlier,
        )

    def _scan(self) -> list[list[Chunk]]:
        pieces = [
            (file_set, reader, piece)
            for file_set, readers in enumerate(self.job.file_sets)
            for reader in readers
            for piece in reader.source.pieces(self.options.chunk_size)
        ]
        fillers = [feature.fill_block for feature in self.job.features if feature.fill_block]
        tasks = [
            partial(scan_piece, reader, piece, fillers, self.files, f"chunk-{number}", not self.options.hash_size)
            for number, (_, reader, piece) in enumerate(pieces)
        ]
        chunks_by_set: list[list[Chunk]] = [[] for _ in self.job.file_sets]
        notes, first_row, results = Counter[str](), 0, self.executor.run("read", tasks)
        for (file_set, reader, _), result in zip(pieces, results, strict=True):
            notes.update(result["notes"])
            for found in (found for found in result["chunks"] if found["rows"]):
                described = found | {"timed": bool(reader.time_column), "grouped": bool(reader.wanted.group)}
                chunks_by_set[file_set].append(Chunk(self.files, **described, schema=self.schema, first_row=first_row))
                first_row += found["rows"]
        report_notes(notes)
        self._gather_skipped(results)
        for readers, chunks in zip(self.job.file_sets, chunks_by_set, strict=True):
            if readers and not chunks:
                names = listing((reader.source.name for reader in readers), 3)
                remedy = "Run without --skip-bad-rows to see why all are bad" if self.skipped else "Leave it out"
                raise PipelineError(f"{names} is empty: it holds no rows. {remedy}.")
        return chunks_by_set

    def _gather_skipped(self, results: list[dict[str, Any]]) -> None:
        self.skipped = sum(result["skipped"] for result in results)
        if not self.skipped:
            return
        paths = [self.files.folder / f"{found['name']}.skipped" for result in results for found in result["chunks"]]
        with (self.out / SKIPPED_FILE).open("wb") as gathered:
            for path in filter(Path.exists, paths):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, gathered)

    def _check_rows(self, rows: np.ndarray, clicks: np.ndarray, usual_remedy: str) -> None:
        if not rows[TRAIN]:
            raise PipelineError(
                f"None of the {rows.sum():,} rows is left for training. Give more rows, or pass --split 100/0/0."
            )
        has_label = self.schema.has_classes
        if has_label and clicks[TRAIN] in (0, rows[TRAIN]):
            warn(
                f"The training rows hold one class only: {'all' if clicks[TRAIN] else 'none'} of them are clicks, so "
                f"a model can learn nothing. Check --label and --positive. {usual_remedy}."
                + (f" {ALL_POSITIVE}" if clicks[TRAIN] else "")
            )
        for split, given in ((VAL, self.job.val), (TEST, self.job.test)):
            if has_label and rows[split] and clicks[split] in (0, rows[split]):
                remedy = f"Check the labels in --{SPLITS[split]}, and --positive" if given else usual_remedy
                warn(
                    f"The {rows[split]:,} {SPLITS[split]} rows hold one class only, so they cannot judge a model. "
                    f"{remedy}."
                )
        for split, share in enumerate(self.job.rule.shares):
            if share and not rows[split]:
                few = f"groups of {self.job.group}" if self.options.group and self.job.group else "distinct times"
                warn(f"No row fell to the {SPLITS[split]} split: there are too few rows, or too few {few}.")

    def _check_weights(self, rows: np.ndarray, largest: np.ndarray) -> None:
        if not self.schema.weight:
            return
        name, remedy = self.schema.weight.name, "Check the column, or leave out --weight."
        if not largest[TRAIN]:
            raise PipelineError(f"The weight {name} is 0 in every training row, so nothing can be learned. {remedy}")
        for split in (VAL, TEST):
            if rows[split] and not largest[split]:
                warn(f"The weight {name} is 0 in every {SPLITS[split]} row, so they cannot judge a model. {remedy}")
        if largest.max() > _SUSPICIOUS_WEIGHT:
            warn(f"The weight {name} reaches {largest.max():.1e}, which may be a placeholder for no value. {remedy}")

    def _write_kept(self, chunks: list[Chunk], splitter: Splitter, counts: list[dict[str, Any]]) -> None:
        tasks = []
        for split in (VAL, TEST) if self.options.keep else ():
            (self.out / SPLITS[split]).mkdir(exist_ok=True)
            holding = _holding(split, chunks, counts)
            path = self.out / SPLITS[split] / KEPT_FILE
            tasks.append(partial(write_kept, holding, splitter, split, self.options.keep, path))
        if tasks:
            self.executor.run("keep", tasks)

    def _shuffle(self, chunks: list[Chunk], splitter: Splitter, counts: list[dict[str, Any]], sizes: list[int]) -> int:
        """Returns a digest of all rows and their positions."""
        day_rows = [0] * len(splitter.day_ends)
        for day, count in (pair for counted in counts for pair in counted["days"]):
            day_rows[day] += count
        shuffle = Shuffle(self.schema, splitter, Destinations.plan(sizes, day_rows, self.options), self.files, self.out)
        groups = _grouped(chunks, counts, shuffle.bucket_rows)
        tasks = [partial(partition_rows, shuffle, group, number) for number, group in enumerate(groups)]

        def remove_chunks(number: int) -> None:
            """At once, so that the next spill file can take their place on the disk and in the page cache."""
            for position in groups[number]:
                position.chunk.remove()

        return self._write_arrays(shuffle, np.array(self.executor.run("encode", tasks, after=remove_chunks)))

    def _write_arrays(self, shuffle: Shuffle, bucket_starts: np.ndarray) -> int:
        writers = [shuffle.writer(split) for split in (TRAIN, VAL, TEST)]
        for writer in writers:
            writer.prepare()
        without_cache = dataclasses.replace(shuffle)  # Without its cached list of buckets, which a task does not need.
        tasks = [
            partial(write_bucket, without_cache, bucket, bucket_starts[:, number : number + 2])
            for number, bucket in enumerate(shuffle.buckets)
        ]
        results = self.executor.run(
            "write", tasks, after=lambda done: discard_spilled(shuffle, bucket_starts[:, done + 1])
        )
        checksums: list[list[list[int]]] = [[] for _ in writers]
        for bucket, result in zip(shuffle.buckets, results, strict=True):
            checksums[bucket.split] += result["checksums"]
        self.executor.run(
            "finish", [partial(writer.finish, counted) for writer, counted in zip(writers, checksums, strict=True)]
        )
        return int(sum(result["digest"] for result in results) % 2**64)

    def _describe_columns(
        self, missing: np.ndarray, features: list[dict[str, Any]], counts: list[dict[str, Any]]
    ) -> dict[str, ColumnStatistics]:
        names = [*self.schema.dense, *(feature.name for feature in self.schema.features)]
        checksums: Any = np.sum(
            [np.array(counted["checksums"], np.uint64) for counted in counts], axis=0, dtype=np.uint64
        )
        details: list[dict[str, Any]] = [{"kind": "numeric"}] * len(self.schema.dense)
        details += [
            {
                "kind": "categorical",
                "distinct": counted["distinct"],
                "kept": counted["kept"],
                "unseen": counted["unseen"],
            }
            for counted in features
        ]
        return {
            name: ColumnStatistics(missing=float(rate), checksums={"val": f"{val:x}", "test": f"{test:x}"}, **counted)
            for name, counted, rate, (val, test) in zip(names, details, missing, checksums.T.tolist(), strict=True)
        }


def _holding(split: int, chunks: list[Chunk], counts: list[dict[str, Any]]) -> list[Chunk]:
    return [chunk for chunk, counted in zip(chunks, counts, strict=True) if counted["rows"][split]]


def _grouped(chunks: list[Chunk], counts: list[dict[str, Any]], max_rows: int) -> list[list[ChunkPosition]]:
    """Consecutive chunks in groups of about `max_rows` rows."""
    groups: list[list[ChunkPosition]] = []
    rows_before, keys_before = np.zeros(DOWNSAMPLED + 1, np.int64), np.zeros(len(chunks[0].key_starts) - 1, np.int64)
    for chunk, counted in zip(chunks, counts, strict=True):
        if not groups or chunk.first_row - groups[-1][0].chunk.first_row + chunk.rows > max_rows:
            groups.append([])
        groups[-1].append(ChunkPosition(chunk, rows_before.tolist(), keys_before.tolist()))
        rows_before += counted["rows"]
        keys_before += np.diff(chunk.key_starts)
    return groups
