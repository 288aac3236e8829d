"""Fitting vocabularies on training rows. Each is a task of its own, and serves the features that share it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.encoding.lookups import Hashing, Vocabulary
from dlrm_pipeline.options.data import SMALL_VOCABULARY, USUAL_MIN_COUNT
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.planning import Job
from dlrm_pipeline.preprocessing.splits import TRAIN, VAL
from dlrm_pipeline.preprocessing.working_files import WorkingFiles
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.storage.encoder_files import complete_encoder, save_vocabulary

_BATCH_KEYS = 1 << 17


@dataclass(frozen=True)
class VocabularyJob:
    chunks: list[Chunk]
    training_chunks: list[Chunk]
    """Those that hold a training row."""
    min_count: int | None
    """None lets each column have its own."""
    hash_size: int | None
    earlier: Encoder | None
    folder: Path
    """The dataset folder."""


def ids_file(feature: int) -> str:
    """The id of each of the feature's keys, chunk after chunk."""
    return f"feature-{feature}.ids"


def fit_encoder(
    job: Job, chunks: list[Chunk], training_chunks: list[Chunk], missing: list[int], executor: Executor, out: Path
) -> tuple[Encoder, list[dict[str, Any]]]:
    """Write the encoder, and each feature's ids to a working file. Also returns each feature's statistics.

    `missing` has, for each feature, the count of training rows without a value.
    """
    options, features = job.options, job.schema.features
    shared = VocabularyJob(chunks, training_chunks, options.min_count, options.hash_size, job.earlier, out)
    groups = [
        [owner, *(index for index, other in enumerate(features) if other.vocabulary == one.name and index != owner)]
        for owner, one in enumerate(features)
        if one.vocabulary == one.name
    ]
    tasks = [partial(fit_vocabulary, shared, group, missing[group[0]], executor.files) for group in groups]
    by_feature = {
        feature: statistics
        for group, results in zip(groups, executor.run("vocabulary", tasks), strict=True)
        for feature, statistics in zip(group, results, strict=True)
    }
    statistics = [by_feature[feature] for feature in range(len(features))]
    comma = any(reader.source.decimal == "," for reader in job.readers)
    sizes = [one["size"] for one in statistics]
    return complete_encoder(
        out, EncoderRecord(job.schema, options.hash_size, options.min_count, comma, sizes)
    ), statistics


def fit_feature(job: VocabularyJob, feature: int, missing_rows: int, files: WorkingFiles) -> dict[str, Any]:
    return fit_vocabulary(job, [feature], missing_rows, files)[0]


def fit_vocabulary(
    job: VocabularyJob, features: list[int], missing_rows: int, files: WorkingFiles
) -> list[dict[str, Any]]:
    """Task: choose the ids that these features share, and translate their keys. The first is the vocabulary's own."""
    lookup: Hashing | Vocabulary
    statistics: dict[str, int | None]
    if job.hash_size:
        lookup, statistics = Hashing(job.hash_size), {"size": job.hash_size + FIRST_ID, "distinct": None}
    else:
        keys, counts, distinct = _choose_keys(job, features)
        counts[MISSING_ID] += missing_rows
        save_vocabulary(job.folder, features[0], keys, counts)
        lookup, statistics = Vocabulary(keys), {"size": len(counts), "distinct": distinct}
    return [statistics | {"unseen": _write_ids(job.chunks, feature, lookup, files)} for feature in features]


def _write_ids(chunks: list[Chunk], feature: int, lookup: Hashing | Vocabulary, files: WorkingFiles) -> float | None:
    """Returns the share of the validation rows' values that have no id."""
    written = unseen = present = 0
    for keys, in_validation in _batches(chunks, feature, VAL):
        ids = lookup(keys)
        files.write(ids_file(feature), written, [ids])
        written += ids.nbytes
        if in_validation.any():
            unseen += int(in_validation[ids == RARE_ID].sum())
            present += int(in_validation[ids != MISSING_ID].sum())
    return unseen / present if present else None


def _choose_keys(job: VocabularyJob, features: list[int]) -> tuple[np.ndarray, np.ndarray, int]:
    """The keys that get ids, the count of every id, and the count of distinct keys in training rows."""
    dictionary = Dictionary()
    old_keys, old_counts = np.empty(0, np.uint64), np.zeros(FIRST_ID, np.int64)
    if earlier := job.earlier:
        name = earlier.schema.features[features[0]].name
        old_keys, old_counts = np.array(earlier.keys(name)), earlier.counts(name)
        dictionary.add(old_keys)
    counts = _count_keys(job.training_chunks, features, dictionary)
    first_new, distinct, total = 1 + len(old_keys), int(np.count_nonzero(counts[1:])), counts[1:].sum()
    min_count = job.min_count or _lowest_affordable_count(counts[first_new:], SMALL_VOCABULARY - len(old_keys))
    codes = first_new + np.flatnonzero(counts[first_new:] >= min_count)
    keys = dictionary.keys_of(codes)
    del dictionary  # Sorting needs room of its own.
    counts_of_old, counts = counts[1:first_new].copy(), counts[codes]
    del codes
    order = np.lexsort((keys, -counts))
    keys, counts = (np.concatenate([old_keys, keys[order]]), np.concatenate([[0, 0], counts_of_old, counts[order]]))
    counts[RARE_ID] = total - counts.sum()
    counts[: len(old_counts)] += old_counts
    return keys, counts, distinct


def _lowest_affordable_count(counts: np.ndarray, room: int) -> int:
    """Even a value that was seen once has a useful click rate, so rare values are kept where they cost little."""
    return next((low for low in range(1, USUAL_MIN_COUNT) if np.count_nonzero(counts >= low) <= room), USUAL_MIN_COUNT)


def _count_keys(chunks: list[Chunk], features: list[int], dictionary: Dictionary) -> np.ndarray:
    counts = np.zeros(dictionary.size, np.int64)
    for keys, in_training in (batch for feature in features for batch in _batches(chunks, feature, TRAIN)):
        # A key that no training row has is counted, zero times, as the missing one.
        codes = dictionary.add(keys * (in_training > 0))
        if dictionary.size > len(counts):
            counts.resize(dictionary.size + dictionary.size // 4, refcheck=False)
        _add_at(counts, codes, in_training)
    return counts


@kernel
def _add_at(totals: np.ndarray, places: np.ndarray, amounts: np.ndarray) -> None:
    for index in range(len(places)):
        totals[places[index]] += amounts[index]


def _batches(chunks: list[Chunk], feature: int, split: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Keys and their counts in one split, from several chunks at a time, so that little time is spent in Python."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += chunk.key_count(feature)
        if size >= _BATCH_KEYS or chunk is chunks[-1]:
            keys = np.concatenate([part.keys(feature) for part in batch])
            yield keys, np.concatenate([part.counts(feature, split) for part in batch])
            batch, size = [], 0
