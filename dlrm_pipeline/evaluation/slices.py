"""`--by`: the metrics of each value, range or combination of some columns."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm_pipeline.evaluation.spill import ScoredBlock, Spill
from dlrm_pipeline.metrics.bins import NumberBins
from dlrm_pipeline.metrics.measured import IntervalAccumulator, Measured
from dlrm_pipeline.metrics.outcomes import Scores
from dlrm_pipeline.metrics.sampling import RandomSample
from dlrm_pipeline.options.understanding import DEFAULT_BINS, MAX_SLICES
from dlrm_pipeline.reading.values.arrow import TEXT
from dlrm_pipeline.schema import Outcome

# Hours and days of the month are measured one by one.
_FEW_VALUES = 32
_ROWS_FOR_BINS, _MAX_VALUES_COUNTED = 1 << 17, 1 << 18


class Breakdown(NamedTuple):
    slices: dict[str, Measured]
    """The ranges of one column are in their own order. Other slices come largest first."""
    has_ranges: bool


def fit_bins(scored: Spill, count: int | None) -> dict[str, NumberBins]:
    """For each column that holds numbers only, and more values than are worth measuring one by one."""
    sample, with_text = RandomSample(_ROWS_FOR_BINS), set[str]()
    for block in scored.read():
        if not block.numbers:
            return {}
        sample.add(block.numbers)
        with_text |= {name for name, values in block.numbers.items() if np.isinf(values).any()}
    return {
        name: NumberBins.fit(values, count or DEFAULT_BINS)
        for name, values in sample.rows().items()
        if name not in with_text and len(np.unique(values[~np.isnan(values)])) > (count or _FEW_VALUES)
    }


def break_down(
    scored: Spill, outcomes: tuple[Outcome, ...], columns: Sequence[str], bins: dict[str, NumberBins]
) -> Breakdown:
    """The rows are sorted into their slices on the disk, and the slices are then measured one at a time."""

    def named_rows() -> Iterator[tuple[Scores, Any]]:
        return ((block.scores, _slice_names(block, columns, bins)) for block in scored.read())

    if len(columns) == 1 and columns[0] in bins:
        names, rest = bins[columns[0]].names, ""
    else:
        names, rest = _largest(named_rows())
    chosen, slices = pa.array(names, TEXT), {}
    with Spill() as parts:
        parts.partition_rows(
            {"scores": scores.table.T, "partition": np.asarray(pc.index_in(its_names, chosen).fill_null(len(names)))}
            for scores, its_names in named_rows()
        )
        for partition, name in enumerate([*names, rest]):
            accumulator = IntervalAccumulator(outcomes)
            for rows in parts.read(partition):
                accumulator.add(Scores(outcomes, rows["scores"].T))
            if accumulator.rows:
                slices[name] = accumulator.result()
    return Breakdown(slices, any(name in bins for name in columns))


def _slice_names(block: ScoredBlock, columns: Sequence[str], bins: dict[str, NumberBins]) -> Any:
    parts = [
        pa.array(bins[name].names, TEXT).take(bins[name].codes(block.numbers[name]))
        if name in bins
        else block.texts[name]
        for name in columns
    ]
    return pc.binary_join_element_wise(*parts, pa.scalar(" | ", TEXT))


def _largest(blocks: Iterator[tuple[Scores, Any]]) -> tuple[list[str], str]:
    """The values with the most weight, and a name for the others. Of very many, the lightest so far are forgotten."""
    tables, held, is_complete = [], 0, True
    for scores, names in blocks:
        tables.append(pa.table({"name": names, "weight": scores.weights.astype(np.float64)}))
        if (held := held + len(names)) > 2 * _MAX_VALUES_COUNTED:
            totals, ranked = _totals(tables)
            is_complete &= len(totals) <= _MAX_VALUES_COUNTED
            tables = [totals.take(np.sort(ranked[:_MAX_VALUES_COUNTED]))]
            held = len(tables[0])
    totals, ranked = _totals(tables)
    others = f"{len(totals) - MAX_SLICES:,}" if is_complete else f"over {_MAX_VALUES_COUNTED - MAX_SLICES:,}"
    return totals["name"].take(ranked[:MAX_SLICES]).to_pylist(), f"({others} other values)"


def _totals(tables: list[Any]) -> tuple[Any, np.ndarray]:
    """The weight of each name, in the order that they first came, and their places by falling weight."""
    joined = pa.concat_tables(tables)
    names = pc.dictionary_encode(joined["name"].combine_chunks())
    weights = np.bincount(np.asarray(names.indices), joined["weight"].to_numpy())
    return pa.table({"name": names.dictionary, "weight": weights}), np.argsort(-weights, kind="stable")
