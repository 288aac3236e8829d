"""Carrying an earlier run's click statistics over to a dataset that extends its own."""

import dataclasses

import numpy as np

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.lineage import reassigned_ids
from dlrm_pipeline.model.key_table import CODE_BITS, CODE_PRIME
from dlrm_pipeline.model.statistics.tables import ClickStatistics, column_names


def carried_over(statistics: ClickStatistics, earlier: Encoder, encoder: Encoder) -> ClickStatistics:
    """Added columns move the others' positions, and the counts of an id that was freed or reused are dropped."""
    counts, names = statistics.counts, column_names(earlier.schema)
    numbers, keep = counts.keys >> 2 * CODE_BITS, np.ones(len(counts.keys), bool)
    for position in range(len(earlier.schema.scalars), len(names)):
        if position in counts.columns and len(ids := reassigned_ids(encoder, earlier, names[position])):
            for side, shift in enumerate((CODE_BITS, 0)):
                entries = np.flatnonzero(counts.columns[numbers, side] == position)
                keep[entries] &= ~np.isin((counts.keys[entries] >> shift) % (1 << CODE_BITS), ids % CODE_PRIME)
    new_names = column_names(encoder.schema)
    positions = np.array([*map(new_names.index, names), len(new_names)])
    if new_names != names:
        multipliers = np.zeros(len(new_names) + 1, np.int64)
        multipliers[positions] = statistics.codes.multipliers.cpu().numpy()
        counts = dataclasses.replace(counts, fold_multipliers=multipliers)
    kept = dataclasses.replace(
        counts, columns=positions[counts.columns], keys=counts.keys[keep], by_fold=counts.by_fold[np.append(keep, True)]
    )
    return ClickStatistics(encoder.schema, kept)
