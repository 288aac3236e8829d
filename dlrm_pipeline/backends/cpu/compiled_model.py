"""A run's or an export's networks, from encoded rows to predictions.

Columns that are equal in all rows of a call, as those of a context are, are found by looking at the rows. Their vectors
are computed once, and so is their part of the first layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.backends.cpu.compiled_layers import CompiledMLP, Heads, Tables, as_lists, attend, build_body
from dlrm_pipeline.backends.cpu.heads import add_predictions, describe_heads
from dlrm_pipeline.backends.cpu.inputs import Numbers, Statistics, bucket_rows, transform_rows, write_scoring_statistics
from dlrm_pipeline.backends.cpu.products import TILE_HEIGHT
from dlrm_pipeline.backends.cpu.weights_file import TableRows, Weights
from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import MISSING_ID, Schema
from dlrm_pipeline.features.histories.column import histories_of

VERSION = 1
"""Of the weights. An export that has another version is scored by ONNX Runtime alone."""
# The vectors and features of a slice should stay in the cache.
_SLICE_VECTORS = 3072
# For fewer rows, preparing the shared part costs more than it saves.
_MIN_ROWS_TO_SHARE = 6


Wanted = np.ndarray | None
"""Whether each of a part's vectors is to be computed, or None for all."""


class Inputs(NamedTuple):
    dense: np.ndarray
    sparse: np.ndarray
    statistics: np.ndarray

    def take(self, rows: slice) -> "Inputs":
        return Inputs(self.dense[rows], self.sparse[rows], self.statistics[rows])


class Part(ABC):
    def __init__(self, schema: Schema, count: int) -> None:
        self.depends = np.zeros((count, len(schema.dense) + schema.slot_count), bool)
        """For each vector, whether it depends on each column of `dense` and then of `sparse`."""

    @abstractmethod
    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, np.ndarray | None]:
        """The vectors [rows, wanted, D], and any term [rows, K] to add to the heads."""


class BottomPart(Part):
    def __init__(self, schema: Schema, weights: Weights, numbers: Numbers, statistics: Statistics | None) -> None:
        super().__init__(schema, 1)
        self.layers, self.numbers, self.has_statistics = CompiledMLP(weights), numbers, statistics is not None
        self.depends[0, : len(numbers.mean)] = True
        if statistics:
            self.depends[0, statistics.columns[statistics.columns >= 0]] = True

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, None]:
        values = np.empty((len(inputs.dense), len(self.layers.layers[0].weight)), np.float32)
        transform_rows(self.numbers, inputs.dense, values)
        if self.has_statistics:
            values[:, len(self.numbers.mean) :] = inputs.statistics
        return self.layers(values)[:, None], None


class ProjectionPart(Part):
    def __init__(self, schema: Schema, weights: Weights, slots: slice) -> None:
        super().__init__(schema, 1)
        self.layers, self.slots = CompiledMLP(weights["layers"]), slots
        self.mean, self.scale, self.limit = weights["mean"], weights["scale"], weights["limit"]
        self.depends[0, slots] = True

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, None]:
        values = ((inputs.dense[:, self.slots] - self.mean) * self.scale).clip(-self.limit, self.limit)
        values[np.isnan(values)] = 0
        return self.layers(values)[:, None], None


class EmbeddedPart(Part):
    """A vector for each category and list or, with `numbers`, for each number's bucket."""

    def __init__(self, schema: Schema, lists: np.ndarray, tables: Tables, numbers: Numbers | None = None) -> None:
        super().__init__(schema, len(lists))
        self.lists, self.tables, self.numbers = as_lists(lists), tables, numbers
        columns = self.depends if numbers else self.depends[:, len(schema.dense) :]
        for vector, _, start, length in lists:
            columns[vector, start : start + length] = True

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, None]:
        lists = self.lists
        if wanted is not None:
            lists = lists[wanted]
            lists["vector"] = np.arange(len(lists))
        ids = inputs.sparse
        if self.numbers:
            bucket_rows(self.numbers, inputs.dense, ids := np.empty((len(ids), len(self.numbers.edges)), np.int32))
        return self.tables.embed(ids, lists), None


class HistoryPart(Part):
    def __init__(self, schema: Schema, weights: Weights, slots: slice, tables: Tables) -> None:
        super().__init__(schema, 2)
        self.candidate, self.items = as_lists(weights["candidate"]), as_lists(weights["items"])
        self.slots, self.tables, self.weights = slots, tables, weights
        for _, _, start, length in (*weights["candidate"], *weights["items"]):
            self.depends[:, len(schema.dense) + start : len(schema.dense) + start + length] = True
        self._all_slots = slice(slots.start, int((self.items["start"] + self.items["length"]).max()))

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, np.ndarray]:
        sparse, weights = inputs.sparse, self.weights
        is_shared = len(sparse) == 1 or (sparse[:, self._all_slots] == sparse[0, self._all_slots]).all()
        histories = sparse[:1] if is_shared else sparse
        candidates, items = self.tables.embed(sparse, self.candidate), self.tables.embed(histories, self.items)
        ids = np.ascontiguousarray(histories[:, self.slots])
        vectors, matches = attend(candidates, items, ids, weights["by_age"], weights["sharpness"])
        return vectors, matches * weights["match_weights"]


class CompiledNetwork:
    def __init__(
        self, schema: Schema, weights: Weights, stored: Sequence[TableRows], statistics: Statistics | None
    ) -> None:
        numbers, tables = Numbers.of(weights["numbers"]), Tables(weights.get("tables", {}), stored, weights["width"])
        self.parts: list[Part] = []
        if "bottom" in weights:
            statistics = statistics if weights["reads_statistics"] else None
            self.parts.append(BottomPart(schema, weights["bottom"], numbers, statistics))
        for vector, own in zip(schema.having("vector"), weights.get("projections", {}).values(), strict=True):
            self.parts.append(ProjectionPart(schema, own, schema.array_slices[vector.name][1]))
        for name, source in (("features", None), ("buckets", numbers)):
            if len(weights[name]):
                self.parts.append(EmbeddedPart(schema, weights[name], tables, source))
        for history, own in zip(histories_of(schema), weights.get("histories", {}).values(), strict=True):
            self.parts.append(HistoryPart(schema, own, history.items.slots, tables))
        self._depends = np.concatenate([part.depends for part in self.parts])
        self._starts = [0, *accumulate(len(part.depends) for part in self.parts)]
        self.body = build_body(weights["body"], len(self._depends), weights["width"])
        self.links = describe_heads(schema.outcomes, weights.get("amounts", {}))

    def heads(self, inputs: Inputs) -> np.ndarray:
        """[rows, K], for a few rows."""
        own, term = self._vectors(inputs, None)
        return self.body(own) + term

    def heads_sharing(self, inputs: Inputs, varies: np.ndarray) -> np.ndarray:
        """As `heads`. `varies` says whether each input column differs between rows."""
        wanted, first = np.asarray(self._depends[:, varies].any(1)), inputs.take(slice(1))
        varying = np.flatnonzero(wanted)
        body: Heads = self.body
        shared_term: np.ndarray | float = 0.0
        if not len(varying):
            return self.heads(first).repeat(len(inputs.dense), 0)
        if len(varying) < len(wanted):
            shared = np.zeros((self.body.count, self.body.width), np.float32)
            shared[None, ~wanted], shared_term = self._vectors(first, ~wanted)
            body = self.body.bind(shared, varying)
        rows, heads = max(_SLICE_VECTORS // len(varying) // TILE_HEIGHT, 1) * TILE_HEIGHT, []
        for start in range(0, len(inputs.dense), rows):
            own, term = self._vectors(inputs.take(slice(start, start + rows)), wanted)
            heads.append(body(own) + (term + shared_term))
        return np.concatenate(heads)

    def _vectors(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, np.ndarray | float]:
        found = []
        total: np.ndarray | float = 0.0
        for part, start, stop in zip(self.parts, self._starts, self._starts[1:], strict=False):
            if wanted is None or wanted[start:stop].any():
                own, term = part(inputs, None if wanted is None else wanted[start:stop])
                found.append(own)
                total = total if term is None else total + term
        return np.concatenate(found, 1), total


class CompiledModel:
    """A model that the kernels score. It keeps no state of a call, so threads and forked processes can share it."""

    def __init__(self, schema: Schema, weights: Weights, stored: Sequence[TableRows]) -> None:
        self.statistics = Statistics.of(weights["statistics"]) if "statistics" in weights else None
        self.networks = [CompiledNetwork(schema, one, stored, self.statistics) for one in weights["networks"].values()]
        self.calibration, names = weights.get("calibration"), [outcome.name for outcome in schema.outcomes]
        self.parents = {number: names.index(one.given) for number, one in enumerate(schema.outcomes) if one.given}
        self.hidden = weights.get("hidden")
        self.labels = sum(not outcome.is_regression for outcome in schema.outcomes)

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        """float32 [rows, K], for one row or more that the model's own encoder gave. Ids are not checked."""
        dense, sparse = (
            np.ascontiguousarray(arrays["dense"], np.float32),
            np.ascontiguousarray(arrays["sparse"], np.int32),
        )
        if self.hidden:
            dense = np.where(self.hidden["dense"], np.float32(np.nan), dense)
            sparse = np.where(self.hidden["sparse"], np.int32(MISSING_ID), sparse)
        statistics = np.empty((len(dense), 2 * len(self.statistics.columns) if self.statistics else 0), np.float32)
        if self.statistics:
            write_scoring_statistics(self.statistics, dense, sparse, statistics)
        inputs = Inputs(dense, sparse, statistics)
        varies = _varying_columns(dense, sparse) if len(dense) >= _MIN_ROWS_TO_SHARE else None
        mean = np.zeros((len(dense), len(self.networks[0].links)))  # float64 keeps the digits of probabilities near 1.
        for network in self.networks:
            heads = network.heads(inputs) if varies is None else network.heads_sharing(inputs, varies)
            add_predictions(network.links, np.ascontiguousarray(heads, np.float32), np.empty(mean.shape[1]), mean)
        mean /= len(self.networks)
        return (self._calibrated(mean, **self.calibration) if self.calibration else mean).astype(np.float32)

    def warm(self, row: Arrays) -> None:
        """Run every loop once, on copies of a row that differ in a single column."""
        rows = {name: array.repeat(_MIN_ROWS_TO_SHARE, 0) for name, array in row.items()}
        for name, array in rows.items():
            varied = array.copy()
            varied[0, -1:] = 1
            self.score_outcomes(rows | {name: varied})

    def _calibrated(self, values: np.ndarray, slopes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        probabilities = values[:, : self.labels].clip(1e-30, 1 - 1e-16)
        values[:, : self.labels] = np.log(probabilities) - np.log1p(-probabilities)
        values = values * slopes + shifts
        values[:, : self.labels] = _sigmoid(values[:, : self.labels])
        for number, parent in self.parents.items():
            if number < self.labels:
                values[:, number] = np.minimum(values[:, number], values[:, parent])
        return values


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 700)))


def _varying_columns(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    bits = dense.view(np.int32)  # NaN does not equal itself, and its bits do.
    return np.concatenate([(bits != bits[0]).any(0), (sparse != sparse[0]).any(0)])
