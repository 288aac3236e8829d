"""Telling whether some rows repeat each other, or repeat the rows that a dataset was made from."""

import math
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.reading.reader import RowBlock

LEARNED_FILE = "learned-0.npy"
"""uint64 [rows, 3], an even sample of each day's training rows: its identity, its day, and the rows it stands for."""
_MANY_LEARNED = 0.1
_COUNTED_ROWS = 1 << 16


def learned_sample(encoder: Encoder) -> np.ndarray:
    """It is empty for an export, and for what an earlier release wrote."""
    return encoder.array(LEARNED_FILE) if LEARNED_FILE in encoder.files.names else np.empty((0, 3), np.uint64)


class Copies(NamedTuple):
    """Of `rows` sampled rows, `repeated` equal another, and `paired` equal exactly one other."""

    rows: int
    repeated: int
    paired: int


class RowCensus:
    """Takes rows a block at a time, in bounded memory."""

    def __init__(self, encoder: Encoder, with_ancestors: bool = True) -> None:
        """`with_ancestors` says whether the days before the encoder's own count as learned."""
        self.schema, self.log, sample = encoder.schema, encoder.record.log, learned_sample(encoder)
        self._sample = sample if with_ancestors else sample[sample[:, 1] == len(encoder.record.ancestors)]
        self._known = np.unique(self._sample[:, 0])
        self._is_found, self.rows = np.zeros(len(self._known), bool), 0
        # Equal rows have equal identities, so the lowest identities are a sample in which copies stay together.
        self._lowest = np.empty(0, np.uint64)

    def add(self, block: RowBlock) -> None:
        if self.log:
            identities = self.log.identities(self.schema, block)
            is_stored_twice = self.schema.counts_clicks and "labels" in block.arrays
            self.add_identities(identities[block.arrays["labels"] == 0] if is_stored_twice else identities)

    def add_identities(self, identities: np.ndarray) -> None:
        self.rows += len(identities)
        self._lowest = np.sort(np.concatenate([self._lowest, identities]))[:_COUNTED_ROWS]
        if len(self._known):
            places = np.searchsorted(self._known, identities).clip(max=len(self._known) - 1)
            self._is_found[places[self._known[places] == identities]] = True

    @property
    def copies(self) -> Copies:
        sizes = np.unique(self._lowest, return_counts=True)[1]
        return Copies(len(self._lowest), int(sizes[sizes > 1].sum()), int(sizes[sizes == 2].sum()))

    @property
    def has_many_learned(self) -> bool:
        """Whether so many of the rows were learned that they cannot judge or calibrate a model."""
        return self.learned_share > _MANY_LEARNED

    @property
    def learned_share(self) -> float:
        """An estimate of the share of the rows that are training rows.

        Rows with few values are equal by chance. A training row then comes again about as often as one of these rows
        has a copy among the others, so only what is clearly more than that counts.
        """
        rows, repeated, _ = self.copies
        chance = repeated / max(rows, 1)
        most_copies = max((repeated + 4 * math.sqrt(repeated)) / max(rows, 1), self.log.copies if self.log else 0)
        is_found, learned = self._is_found[np.searchsorted(self._known, self._sample[:, 0])], 0.0
        for day in np.unique(self._sample[:, 1]):
            is_own = self._sample[:, 1] == day
            share, most_by_chance = float(is_found[is_own].mean()), most_copies + 4 / max(rows, is_own.sum())
            if share > most_by_chance + 4 * math.sqrt(most_by_chance / is_own.sum()):
                learned += (share - chance) / (1 - chance) * float(self._sample[is_own, 2].sum())
        return min(learned / max(self.rows, 1), 1.0)
