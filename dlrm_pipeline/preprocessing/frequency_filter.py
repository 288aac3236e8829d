"""Which values get ids. Under --extend, counts add up across days and the ids of absent values can be freed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lookups import Dictionary
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.options.preprocessing import SMALL_VOCABULARY, USUAL_MIN_COUNT
from dlrm_pipeline.storage.encoder_files import encoder_file, save_vocabulary

CANDIDATE = np.dtype([("key", "<u8"), ("count", "<u4"), ("last_seen", "<u4")])
"""A value that has no id yet. Days are numbered by extension, from 0."""
MIN_CANDIDATE_ROOM = 1 << 16
_CODES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class FrequencyFilter:
    min_count: int | None
    """None lets each column have its own."""
    forget_after: int | None
    day: int

    def has_expired(self, last_seen: np.ndarray) -> np.ndarray:
        return self.day - last_seen.astype(np.int64) >= (self.forget_after or np.inf)


@dataclass(frozen=True)
class VocabularyState:
    """All that one day's vocabulary hands to the next."""

    keys: np.ndarray
    """Of each id from 2 on, with 0 where the id is free."""
    counts: np.ndarray
    """Of every id."""
    last_seen: np.ndarray
    """uint32: for each key, the last day on which a training row had it."""
    candidates: np.ndarray

    @classmethod
    def empty(cls) -> "VocabularyState":
        return cls(np.empty(0, np.uint64), np.zeros(FIRST_ID, np.int64), np.empty(0, np.uint32), np.empty(0, CANDIDATE))

    @classmethod
    def read(cls, encoder: Encoder, name: str) -> "VocabularyState":
        """A file is absent where there is no candidate, or where every id was last seen on day 0."""
        keys, files = encoder.keys(name), encoder.files.names
        seen, candidates = (f"{kind}-{encoder.vocabularies[name]}.npy" for kind in ("seen", "candidates"))
        return cls(
            keys,
            encoder.counts(name),
            encoder.array(seen, np.uint32, keys.shape) if seen in files else np.zeros(len(keys), np.uint32),
            encoder.array(candidates) if candidates in files else np.empty(0, CANDIDATE),
        )

    def save(self, folder: Path, feature: int) -> None:
        save_vocabulary(folder, feature, self.keys, self.counts)
        if self.last_seen.any():
            save_array(encoder_file(folder, f"seen-{feature}.npy"), self.last_seen)
        if len(self.candidates):
            save_array(encoder_file(folder, f"candidates-{feature}.npy"), self.candidates)


def add_day(
    old: VocabularyState, batches: Iterable[tuple[np.ndarray, np.ndarray]], rule: FrequencyFilter
) -> tuple[VocabularyState, int]:
    """The state after more training rows, which come as keys and their counts. Also returns their distinct keys."""
    dictionary = Dictionary.of(np.concatenate([old.keys, old.candidates["key"]]))
    today = _count_keys(batches, dictionary)
    first_without_id, distinct, total = 1 + len(old.keys), int(np.count_nonzero(today[1:])), today[1:].sum()
    keys, counts, last_seen = _update_ids(old, today[1:first_without_id], rule)
    rare = old.counts[RARE_ID] + total - today[1:first_without_id].sum()

    # From here on `today` also has the earlier counts of the candidates that came again. Only they can be admitted.
    of_candidates = today[first_without_id : first_without_id + len(old.candidates)]
    absent = old.candidates[(of_candidates == 0) & ~rule.has_expired(old.candidates["last_seen"])]
    of_candidates += np.where(of_candidates > 0, old.candidates["count"], 0)
    today[:first_without_id], in_use = 0, int(np.count_nonzero(keys))
    codes = np.flatnonzero(today >= (rule.min_count or _lowest_affordable_count(today, SMALL_VOCABULARY - in_use)))
    new_keys, new_counts = dictionary.keys_of(codes), today[codes]
    today[codes] = 0
    candidates = _best_candidates(absent, dictionary, today, max(MIN_CANDIDATE_ROOM, in_use + len(codes)), rule.day)
    del dictionary, today, of_candidates, codes  # Sorting needs room of its own.

    # The most frequent new values take the lowest free ids. Free ids at the end are cut off.
    order = np.lexsort((new_keys, -new_counts))
    size = max(in_use + len(order), int(np.flatnonzero(keys).max(initial=-1)) + 1)
    keys, counts, last_seen = (np.pad(part[:size], (0, max(size - len(part), 0))) for part in (keys, counts, last_seen))
    free = np.flatnonzero(keys == 0)[: len(order)]
    keys[free], counts[free], last_seen[free] = new_keys[order], new_counts[order], rule.day
    counts = np.concatenate([old.counts[:RARE_ID], [rare - new_counts.sum()], counts])
    return VocabularyState(keys, counts, last_seen, candidates), distinct


def _update_ids(old: VocabularyState, today: np.ndarray, rule: FrequencyFilter) -> tuple[np.ndarray, ...]:
    """The keys, counts and last days of the ids from 2 on. All three are 0 for an id that is forgotten."""
    last_seen = np.where(today > 0, np.uint32(rule.day), old.last_seen)
    stays = ~rule.has_expired(last_seen)
    return old.keys * stays, (old.counts[FIRST_ID:] + today) * stays, last_seen * stays


def _lowest_affordable_count(counts: np.ndarray, room: int) -> int:
    """Even a value that was seen once has a useful click rate, so rare values are kept where they cost little."""
    return next((low for low in range(1, USUAL_MIN_COUNT) if np.count_nonzero(counts >= low) <= room), USUAL_MIN_COUNT)


def _best_candidates(absent: np.ndarray, dictionary: Dictionary, counts: np.ndarray, room: int, day: int) -> np.ndarray:
    """Choose at most `room` candidates, sorted by key, from the counted codes and those that are absent today."""
    best, step = _most_promising(absent, room, day), max(room, _CODES_AT_ONCE)
    for start in range(0, len(counts), step):
        codes = start + np.flatnonzero(counts[start : start + step])
        more = np.empty(len(codes), CANDIDATE)
        more["key"], more["count"], more["last_seen"] = dictionary.keys_of(codes), counts[codes], day
        best = _most_promising(np.concatenate([best, more]), room, day)
    return best.take(np.argsort(best["key"]))


def _most_promising(candidates: np.ndarray, room: int, day: int) -> np.ndarray:
    """Rank candidates by count / (1 + days absent), so that values which have stopped coming make way.

    Ties go by a hash that changes each day, so that no value loses every time.
    """
    if len(candidates) <= room:
        return candidates
    rate = np.minimum(16.0 * candidates["count"] / (day + 1 - candidates["last_seen"]), 2**16 - 1).astype(np.uint64)
    ranks = rate << np.uint64(48) | mix_array(candidates["key"] + np.uint64(day)) >> np.uint64(16)
    return candidates.take(np.flatnonzero(ranks >= np.partition(ranks, -room)[-room]))


def _count_keys(batches: Iterable[tuple[np.ndarray, np.ndarray]], dictionary: Dictionary) -> np.ndarray:
    counts = np.zeros(dictionary.size, np.int64)
    for keys, in_training in batches:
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
