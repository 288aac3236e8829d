"""Collecting scores in bounded memory, and the `Results` of a run that are made from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows, count_rows, take_rows
from dlrm_pipeline.base.console import DisplayTable
from dlrm_pipeline.columns.schema import RARE_ID, Outcome, Schema
from dlrm_pipeline.metrics.definitions import describe_metrics, measure, metric_names
from dlrm_pipeline.metrics.intervals import format_estimate, task_margins
from dlrm_pipeline.metrics.scores import OutcomeAccumulator, Scores, Task, nest
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import MAX_SAMPLED_SCORES, RunFolder, sampled_rows
from dlrm_pipeline.storage.run_records import Validation


class RandomSample:
    """A sample of at most `most` rows, in their order. It does not depend on how they were cut into blocks."""

    def __init__(self, most: int) -> None:
        self.most, self._random = most, np.random.default_rng(0)
        self._parts: list[Arrays] = []
        # Each row draws a number, and those with the lowest are kept.
        self._draws, self._limit = [np.zeros(0)], 1.0

    def add(self, rows: Arrays) -> None:
        draws = self._random.random(count_rows(rows))
        if (kept := draws < self._limit).any():
            self._parts.append(take_rows(rows, kept))
            self._draws.append(draws[kept])
            if sum(map(len, self._draws)) > 2 * self.most:
                self._trim()

    def rows(self) -> Arrays:
        """The sampled rows, or an empty dict if none were added."""
        self._trim()
        return self._parts[0] if self._parts else {}

    def _trim(self) -> None:
        draws = np.concatenate(self._draws)
        if len(draws) > self.most:
            self._limit = np.partition(draws, self.most)[self.most]
        if self._parts:
            kept = draws < self._limit
            self._parts, self._draws = [take_rows(concatenate_rows(self._parts), kept)], [draws[kept]]


ScoreFunction = Callable[[Arrays], np.ndarray]
"""Stored arrays to predictions [rows, K], or [rows] for one outcome."""
_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class Scored:
    """The metrics of some labelled rows, and the scores of up to a million of them."""

    metrics: dict[str, Any]
    """Laid out as a split's are in metrics.json."""
    sample: Scores

    @cached_property
    def margins(self) -> dict[str, Any]:
        """Half the width of each metric's 95% interval, in the layout of `metrics`."""
        return nest(task_margins(self.sample, self.metrics))


class ScoreCollector:
    """Takes scored rows a block at a time. The metrics cover all of them."""

    def __init__(self, outcomes: Sequence[Outcome], split_rows: int | None = None, first_row: int = 0) -> None:
        """The sample is evenly spaced if `split_rows` gives the size of a stored split, and else random.

        `first_row` is where in the split this collector's rows begin.
        """
        self.outcomes, self.accumulator = tuple(outcomes), OutcomeAccumulator(outcomes)
        self.rows, self._first_row = 0, first_row
        self._wanted = None if split_rows is None else sampled_rows(split_rows)
        self._tables, self._random = list[np.ndarray](), RandomSample(MAX_SAMPLED_SCORES)

    def add(self, scores: Scores) -> None:
        self.accumulator.add(scores)
        if self._wanted is not None:
            self._tables.append(scores.table[:, self._next_sampled(scores.rows)].copy())
        else:
            self._random.add({"table": scores.table.T})
            self.rows += scores.rows

    def _next_sampled(self, rows: int) -> np.ndarray | slice:
        """Count a block of rows, and tell which of them are in the even sample."""
        first, self.rows = self._first_row + self.rows, self.rows + rows
        assert self._wanted is not None
        own = self._wanted[slice(*np.searchsorted(self._wanted, [first, first + rows]))] - first
        return slice(None) if len(own) == rows else own

    def merge(self, other: "ScoreCollector") -> None:
        """Add the rows of a split that follow this collector's."""
        self.accumulator.merge(other.accumulator)
        self.rows, self._tables = self.rows + other.rows, self._tables + other._tables

    def result(self) -> Scored:
        return self._scored(self.accumulator.by_task())

    def _scored(self, by_task: dict[Task, dict[str, Any]]) -> Scored:
        """Unknown cells reweight the rows by shares of all blocks together. Those tasks are measured on the sample."""
        sample = self._sample()
        for task in (task for task in sample.tasks if np.any(sample.weight_factors(task) != 1)):
            by_task[task] = measure(sample.predictions(task)) | {"rows": by_task[task]["rows"]}
        return Scored(nest(by_task), sample)

    def _sample(self) -> Scores:
        tables = self._tables + [rows.T for rows in self._random.rows().values()]
        return Scores.join(self.outcomes, [Scores(self.outcomes, table) for table in tables])


def score_split(score: ScoreFunction, data: Data, split: str) -> Scored:
    collector = ScoreCollector(data.schema.outcomes, data.rows[split])
    for block in data.splits[split].blocks(_BLOCK_ROWS):
        collector.add(Scores.of(data.schema.outcomes, score(block), block))
    return collector.result()


PARTS = {"new_ids": "with a new id", "known_ids": "with no new id"}
"""The name of each part of the rows in metrics.json, and its words."""
_MIN_ROWS = 30


class NewIdAccumulator:
    """An id is new if the vocabulary lacks it: no training row had it, or too few did."""

    def __init__(self, schema: Schema) -> None:
        categories = {column.name for column in schema.having("categorical")}
        self.slots = [feature.start for feature in schema.features if feature.name in categories]
        self.parts = {name: OutcomeAccumulator(schema.outcomes) for name in PARTS}

    def add(self, scores: Scores, rows: Arrays) -> None:
        is_new = (rows["sparse"][:, self.slots] == RARE_ID).any(axis=1)
        for part, own in zip(self.parts.values(), (is_new, ~is_new), strict=True):
            part.add(scores.take(own))

    def result(self) -> dict[str, dict[str, Any]]:
        """The metrics of each part, or nothing unless both have enough rows to tell."""
        metrics = {name: part.result() for name, part in self.parts.items()}
        return metrics if min(own["rows"] for own in metrics.values()) >= _MIN_ROWS else {}


def describe_parts(metrics: dict[str, Any]) -> list[str]:
    """A line for each part that is among `metrics`."""
    return [
        f"{metrics[name]['rows']:,} rows {words}: {describe_metrics(metrics[name])}"
        for name, words in PARTS.items()
        if name in metrics
    ]


@dataclass(frozen=True)
class Results:
    """What the report and a notebook show of a run."""

    metrics: dict[str, Any]
    history: list[Validation]
    split: str | None
    """The held-out split that `scores` are of. Without one, they have no rows."""
    scores: Scores

    @classmethod
    def of(cls, run: RunFolder) -> "Results":
        outcomes = run.encoder.schema.outcomes
        if held_out := run.record.held_out:
            return cls(run.metrics, run.history, held_out.split, Scores(outcomes, run.scores()))
        return cls(run.metrics, run.history, None, Scores.join(outcomes, []))

    @property
    def tasks(self) -> list[Task]:
        return self.scores.tasks

    def held_out_metrics(self, task: Task) -> dict[str, Any]:
        return task.within(self.metrics[self.split]) if self.split else {}

    @cached_property
    def margins(self) -> dict[Task, dict[str, float]]:
        """Half the width of the interval of each of `held_out_metrics`."""
        return task_margins(self.scores, self.metrics[self.split]) if self.split else {}

    def metrics_table(self, task: Task) -> DisplayTable:
        headings = {"val": "val", "test": "test"} | {name: f"{self.split}, {words}" for name, words in PARTS.items()}
        splits = {
            heading: task.within(self.metrics[name])
            for name, heading in headings.items()
            if self.metrics.get(name, {}).get("rows")
        }

        def cell(split: str, name: str) -> str:
            return format_estimate(splits[split][name], self.margins[task].get(name) if split == self.split else None)

        names = metric_names(next(iter(splits.values()), {}))
        rows = [[heading, *(cell(split, name) for split in splits)] for name, heading in names.items()]
        rows.append(["rows", *(f"{metrics['rows']:,}" for metrics in splits.values())])
        corner = f"metric of {task.name}" if len(self.tasks) > 1 else "metric"
        return DisplayTable({corner: str} | dict.fromkeys(splits, str), rows if splits else [])

    def metrics_html(self) -> str:
        return "".join(self.metrics_table(task).html() for task in self.tasks)
