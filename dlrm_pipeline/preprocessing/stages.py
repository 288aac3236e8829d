"""The stages of preprocessing, in order. Each is a set of tasks for the executor."""

import dataclasses
import hashlib
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk, count_times, scan_piece, tally_chunk
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.shuffle import Placed, Shuffle, deal, fill_bucket, pile_path
from dlrm_pipeline.preprocessing.splits import TEST, THINNED, TRAIN, VAL, Destinations, SplitRule, Splitter
from dlrm_pipeline.preprocessing.vocabulary import Fitting, fit_feature
from dlrm_pipeline.reading.reader import Reader, report_notes
from dlrm_pipeline.schema import FIRST_ID, Schema
from dlrm_pipeline.storage.dataset import KEPT_FILE, SKIPPED_FILE, SPLITS


@dataclass(frozen=True)
class Job:
    """All that is settled before the first row is read."""

    inputs: list[list[Reader]]
    val: list[Reader]
    test: list[Reader]
    schema: Schema
    rule: SplitRule
    earlier: encoder.Encoder | None
    options: PreprocessOptions

    @property
    def groups(self) -> list[list[Reader]]:
        return [*self.inputs, self.val, self.test]

    @property
    def readers(self) -> list[Reader]:
        return [reader for group in self.groups for reader in group]


class Stages:
    def __init__(self, job: Job, executor: Executor, out: Path) -> None:
        self.job, self.options, self.schema = job, job.options, job.schema
        self.executor, self.work, self.out = executor, executor.work, out
        self.skipped = 0

    def run(self) -> dict[str, Any]:
        """Write the arrays and the encoder. Returns what the manifest says of them."""
        groups = self._scan()
        chunks = [chunk for group in groups for chunk in group]
        splitter = self._plan_splits(groups)
        tallies = self.executor.run("count", [partial(tally_chunk, chunk, self.schema, splitter) for chunk in chunks])
        rows, clicks, missing = (
            np.sum([tally[name] for tally in tallies], axis=0) for name in ("rows", "clicks", "missing")
        )
        self._check_rows(rows, clicks)
        fitted, features = self._fit(chunks, missing[len(self.schema.dense) :].tolist())
        self._gather_kept(chunks, splitter, tallies)
        checksum = self._shuffle(chunks, splitter, tallies, rows[:THINNED].tolist())
        return {
            "rows": dict(zip(SPLITS, rows.tolist(), strict=False)),
            "clicks": dict(zip(SPLITS, clicks.tolist(), strict=False)),
            "thinned_rows": int(rows[THINNED]),
            "skipped_rows": self.skipped,
            "columns": self._describe_columns(missing / rows[TRAIN], features, tallies),
            "fingerprint": hashlib.sha256(
                repr(
                    (checksum, rows.tolist(), fitted.digest(), self.options.keep_negatives, self.options.randomize)
                ).encode()
            ).hexdigest()[:32],
        }

    def _scan(self) -> list[list[Chunk]]:
        pieces = [
            (group, reader, piece)
            for group, readers in enumerate(self.job.groups)
            for reader in readers
            for piece in reader.source.pieces(self.options.chunk_size)
        ]
        tasks = [
            partial(scan_piece, reader, piece, self.work / f"chunk-{number}")
            for number, (_, reader, piece) in enumerate(pieces)
        ]
        groups: list[list[Chunk]] = [[] for _ in self.job.groups]
        notes, first_row, results = Counter[str](), 0, self.executor.run("read", tasks)
        for (group, reader, _), result in zip(pieces, results, strict=True):
            notes.update(result["notes"])
            for found in (found for found in result["chunks"] if found["rows"]):
                shape = (
                    self.schema.slot_count,
                    len(self.schema.dense),
                    bool(self.schema.weight),
                    bool(reader.split_time),
                )
                groups[group].append(
                    Chunk(self.work / found["name"], found["rows"], found["key_starts"], *shape, first_row)
                )
                first_row += found["rows"]
        report_notes(notes)
        self._gather_skipped(results)
        for readers, chunks in zip(self.job.groups, groups, strict=True):
            if readers and not chunks:
                names = listing((reader.source.name for reader in readers), 3)
                remedy = "Run without --skip-bad-rows to see why all are bad" if self.skipped else "Leave it out"
                raise PipelineError(f"{names} is empty: it holds no rows. {remedy}.")
        return groups

    def _gather_skipped(self, results: list[dict[str, Any]]) -> None:
        self.skipped = sum(result["skipped"] for result in results)
        if not self.skipped:
            return
        paths = [
            (self.work / found["name"]).with_suffix(".skipped") for result in results for found in result["chunks"]
        ]
        with (self.out / SKIPPED_FILE).open("wb") as gathered:
            for path in filter(Path.exists, paths):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, gathered)

    def _plan_splits(self, groups: list[list[Chunk]]) -> Splitter:
        *input_rows, val_rows, _ = (sum(chunk.rows for chunk in group) for group in groups)
        times = None
        if self.job.rule.by == "time":
            counted = self.executor.run(
                "times", [partial(count_times, chunk) for group in groups[:-2] for chunk in group]
            )
            seconds, counts = np.concatenate(counted, axis=1)
            distinct, inverse = np.unique(seconds, return_inverse=True)
            times = distinct, np.bincount(inverse, counts).astype(np.int64)
        return Splitter.plan(self.job.rule, self.options, input_rows, val_rows, times)

    def _check_rows(self, rows: np.ndarray, clicks: np.ndarray) -> None:
        if not rows[TRAIN]:
            raise PipelineError(
                f"None of the {rows.sum():,} rows is left for training. Give more rows, or pass --split 100/0/0."
            )
        if clicks[TRAIN] in (0, rows[TRAIN]):
            warn(
                f"The training rows hold one class only: {'all' if clicks[TRAIN] else 'none'} of them are clicks, so "
                "a model can learn nothing. Check --label and --positive, or pass --split-by random if rows are sorted."
            )
        for split, share in enumerate(self.job.rule.shares):
            if share and not rows[split]:
                warn(f"No row fell to the {SPLITS[split]} split: there are too few rows, or too few distinct times.")

    def _fit(self, chunks: list[Chunk], missing: list[int]) -> tuple[encoder.Encoder, list[dict[str, Any]]]:
        folder = self.out / encoder.FOLDER
        folder.mkdir(exist_ok=True)
        fitting = Fitting(chunks, self.options.min_count or 1, self.options.hash_size, self.job.earlier, folder)
        tasks = [partial(fit_feature, fitting, feature, rows, self.work) for feature, rows in enumerate(missing)]
        features = self.executor.run("vocabulary", tasks)
        sizes = [feature["size"] for feature in features]
        comma = any(reader.source.decimal == "," for reader in self.job.readers)
        return encoder.Encoder.create(
            folder, self.schema, sizes, self.options.hash_size, self.options.min_count, comma
        ), features

    def _gather_kept(self, chunks: list[Chunk], splitter: Splitter, tallies: list[dict[str, Any]]) -> None:
        if not self.options.keep:
            return
        from dlrm_pipeline.preprocessing.kept import gather_kept

        tasks = []
        for split in (VAL, TEST):
            (self.out / SPLITS[split]).mkdir(exist_ok=True)
            holding = [chunk for chunk, tally in zip(chunks, tallies, strict=True) if tally["rows"][split]]
            path = self.out / SPLITS[split] / KEPT_FILE
            tasks.append(partial(gather_kept, holding, splitter, split, self.options.keep, path))
        self.executor.run("keep", tasks)

    def _shuffle(self, chunks: list[Chunk], splitter: Splitter, tallies: list[dict[str, Any]], sizes: list[int]) -> int:
        day_rows = [0] * len(splitter.day_ends)
        for day, count in (pair for tally in tallies for pair in tally["days"]):
            day_rows[day] += count
        shuffle = Shuffle(self.schema, splitter, Destinations.plan(sizes, day_rows, self.options), self.work, self.out)
        groups = _grouped(chunks, tallies, shuffle.bucket_rows)
        tasks = [partial(deal, shuffle, group, pile_path(self.work, number)) for number, group in enumerate(groups)]

        def free_chunks(number: int) -> None:
            """At once, so that the next pile can take their place on the disk and in the page cache."""
            for placed in groups[number]:
                placed.chunk.remove()

        starts = np.array(self.executor.run("encode", tasks, after=free_chunks))
        shuffle.create_arrays()
        light = dataclasses.replace(shuffle)  # Without its cached list of buckets, which a task does not need.
        fills = [
            partial(fill_bucket, light, bucket, starts[:, number : number + 2])
            for number, bucket in enumerate(shuffle.buckets)
        ]
        return sum(self.executor.run("write", fills)) % 2**64

    def _describe_columns(
        self, missing: np.ndarray, features: list[dict[str, Any]], tallies: list[dict[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        names = [*self.schema.dense, *(feature.name for feature in self.schema.features)]
        checksums: Any = np.sum([np.array(tally["checksums"], np.uint64) for tally in tallies], axis=0, dtype=np.uint64)
        facts: list[dict[str, Any]] = [{"kind": "numeric"}] * len(self.schema.dense)
        for found in features:
            facts.append(
                {
                    "kind": "categorical",
                    "distinct": found["distinct"],
                    "kept": found["size"] - FIRST_ID,
                    "unseen": found["unseen"],
                }
            )
        return {
            name: {**fact, "missing": float(rate), "checksums": {"val": f"{val:x}", "test": f"{test:x}"}}
            for name, fact, rate, (val, test) in zip(names, facts, missing, checksums.T.tolist(), strict=True)
        }


def _grouped(chunks: list[Chunk], tallies: list[dict[str, Any]], most_rows: int) -> list[list[Placed]]:
    """Consecutive chunks in groups of about `most_rows` rows."""
    groups: list[list[Placed]] = []
    rows_before, keys_before = (np.zeros(THINNED + 1, np.int64), np.zeros(len(chunks[0].key_starts) - 1, np.int64))
    for chunk, tally in zip(chunks, tallies, strict=True):
        if not groups or chunk.first_row - groups[-1][0].chunk.first_row + chunk.rows > most_rows:
            groups.append([])
        groups[-1].append(Placed(chunk, rows_before.tolist(), keys_before.tolist()))
        rows_before += tally["rows"]
        keys_before += np.diff(chunk.key_starts)
    return groups
