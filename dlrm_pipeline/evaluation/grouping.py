"""`--group`: the metrics within each group, whose rows may lie anywhere in the input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows
from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.evaluation import spill
from dlrm_pipeline.evaluation.spill import Spill
from dlrm_pipeline.metrics.groups import GroupAccumulator
from dlrm_pipeline.metrics.outcomes import Scores, nest, tasks_of
from dlrm_pipeline.reading.values.arrow import to_keys
from dlrm_pipeline.schema import Outcome


class Grouped(NamedTuple):
    """Each part is laid out as a split's metrics are in metrics.json."""

    metrics: dict[str, Any]
    margins: dict[str, Any]
    by_chance: dict[str, Any]


def measure_groups(
    scored: Spill, rows: int, outcomes: tuple[Outcome, ...], columns: Sequence[str], cutoffs: Sequence[int]
) -> Grouped:
    """The `rows` are divided by a hash of their group into partitions, and each partition is measured in memory."""
    partitions, grouped_rows = -(-rows // spill.BUFFER_ROWS), 0
    means = {task: GroupAccumulator(task.is_amount, cutoffs) for task in tasks_of(outcomes)}
    with Spill() as parts:
        parts.partition_rows(_keyed_rows(scored, columns, partitions))
        for partition in range(partitions):
            if blocks := list(parts.read(partition)):
                joined = concatenate_rows(blocks)
                scores, grouped_rows = Scores(outcomes, joined["scores"].T), grouped_rows + len(joined["keys"])
                for task, accumulator in means.items():
                    accumulator.add(scores.predictions(task), joined["keys"][scores.counted(task)])
    about = {"column": ",".join(columns), "rows_without_value": rows - grouped_rows}
    return Grouped(
        nest({task: mean.result() for task, mean in means.items()}) | about,
        nest({task: mean.margins() for task, mean in means.items()}),
        nest({task: mean.by_chance() for task, mean in means.items()}),
    )


def _keyed_rows(scored: Spill, columns: Sequence[str], partitions: int) -> Iterator[Arrays]:
    """Rows with no value are left out: together they would count as one very large group."""
    for block in scored.read():
        texts, keys = [block.texts[name] for name in columns], np.zeros(block.scores.rows, np.uint64)
        for column_keys in to_keys(texts, block.scores.rows)[0]:
            keys = mix_array(keys ^ column_keys)
        known = np.all([np.asarray(pc.not_equal(text, "")) for text in texts], axis=0)
        keys = keys[known]
        yield {"scores": block.scores.table.T[known], "keys": keys, "partition": (keys % partitions).astype(np.intp)}
