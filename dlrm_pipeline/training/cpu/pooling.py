"""Pooling table rows on a CPU without touching the padding, which is most of a history's slots."""

import numpy as np

from dlrm_pipeline.base.compiled import inline, kernel, prefetch
from dlrm_pipeline.base.simd import add_scaled, at, copy_scaled

BAG = np.dtype([(name, np.int64) for name in ("vector", "start", "length", "item", "following")])
"""Adjacent slots whose mean is added to a vector. The first slot always counts, and the others unless they are 0.

In a history, `item` is the slot of the item that the bag describes. If that is 0, this bag and the `following` ones of
the same item are padding. Elsewhere `item` is -1.
"""
_LOOKAHEAD = 16


@inline
def _count_values(slots: np.ndarray, start: int, length: int) -> int:
    count = 1
    for slot in range(start + 1, start + length):
        count += slots[np.uint64(slot)] != 0
    return count


@kernel
def list_terms(
    indices: np.ndarray,
    offsets: np.ndarray,
    bags: np.ndarray,
    vector_count: int,
    rows: np.ndarray,
    vectors: np.ndarray,
    shares: np.ndarray,
) -> int:
    """List a batch's terms, and return their count. Row `rows[i]` times `shares[i]` is part of `vectors[i]`."""
    terms = 0
    for number in range(len(indices)):
        slots, index = indices[number], 0
        while index < len(bags):
            bag = bags[index]
            if bag.item >= 0 and slots[bag.item] == 0:
                index += 1 + bag.following
                continue
            share = np.float32(1) / np.float32(_count_values(slots, bag.start, bag.length))
            for slot in range(bag.start, bag.start + bag.length):
                # Every slot is written, and one that does not count is overwritten. A branch here is slower.
                place, value = np.uint64(terms), slots[np.uint64(slot)]
                rows[place], shares[place] = value + offsets[np.uint64(slot)], share
                vectors[place] = number * vector_count + bag.vector
                terms += (slot == bag.start) | (value != 0)
            index += 1
    return terms


@kernel
def pool_terms(table: np.ndarray, rows: np.ndarray, vectors: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    """Add each term to its vector in `out`."""
    width = table.shape[1]
    for term in range(len(rows)):
        prefetch(table, rows[min(term + _LOOKAHEAD, len(rows) - 1)] * width)
        add_scaled(at(out, vectors[term] * width), at(table, rows[term] * width), width, shares[term])


@kernel
def spread_gradient(gradient: np.ndarray, vectors: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    """From the gradient of the vectors to that of each term's table row."""
    width = out.shape[1]
    for term in range(len(vectors)):
        copy_scaled(at(out, term * width), at(gradient, vectors[term] * width), width, shares[term])
