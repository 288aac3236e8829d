"""Fitting one feature's vocabulary on training rows. Each feature is a task of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.encoding.dictionary import Dictionary
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Hashing, Vocabulary
from dlrm_pipeline.options.data import SMALL_VOCABULARY, USUAL_MIN_COUNT
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.splits import TRAIN, VAL
from dlrm_pipeline.preprocessing.working_files import WorkingFiles
from dlrm_pipeline.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.storage.encoder_files import save_vocabulary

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


def fit_feature(job: VocabularyJob, feature: int, missing_rows: int, files: WorkingFiles) -> dict[str, Any]:
    """Task: choose the feature's ids, and translate each chunk's keys to them."""
    lookup: Hashing | Vocabulary
    if job.hash_size:
        lookup, statistics = Hashing(job.hash_size), {"size": job.hash_size + FIRST_ID}
    else:
        keys, counts, distinct = _choose_keys(job, feature)
        counts[MISSING_ID] += missing_rows
        save_vocabulary(job.folder, feature, keys, counts)
        lookup, statistics = Vocabulary(keys), {"size": len(counts), "distinct": distinct}
    written = unseen = present = 0
    for keys, in_validation in _batches(job.chunks, feature, VAL):
        ids = lookup(keys)
        files.write(ids_file(feature), written, [ids])
        written += ids.nbytes
        if in_validation.any():
            unseen += int(in_validation[ids == RARE_ID].sum())
            present += int(in_validation[ids != MISSING_ID].sum())
    return {"distinct": None, "unseen": unseen / present if present else None} | statistics


def _choose_keys(job: VocabularyJob, feature: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The keys that get ids, the count of every id, and the count of distinct keys in training rows."""
    dictionary = Dictionary()
    old_keys, old_counts = np.empty(0, np.uint64), np.zeros(FIRST_ID, np.int64)
    if earlier := job.earlier:
        name = earlier.schema.features[feature].name
        old_keys, old_counts = np.array(earlier.keys(name)), earlier.counts(name)
        dictionary.add(old_keys)
    counts = _count_keys(job.training_chunks, feature, dictionary)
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


def _count_keys(chunks: list[Chunk], feature: int, dictionary: Dictionary) -> np.ndarray:
    counts = np.zeros(dictionary.size, np.int64)
    for keys, in_training in _batches(chunks, feature, TRAIN):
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
