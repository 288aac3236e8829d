"""The parts of a network that give the body its vectors. Each knows which input columns its vectors depend on."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from dlrm_pipeline.schema import Schema
from dlrm_pipeline.serving.compiled.attention import attend
from dlrm_pipeline.serving.compiled.embeddings import Tables, as_lists
from dlrm_pipeline.serving.compiled.layers import MLP
from dlrm_pipeline.serving.compiled.numbers import Numbers, Statistics
from dlrm_pipeline.serving.compiled.weights import Weights

Wanted = np.ndarray | None
"""Whether each of a part's vectors is to be computed, or None for all."""


class Inputs(NamedTuple):
    dense: np.ndarray
    sparse: np.ndarray
    statistics: np.ndarray | None

    def take(self, rows: slice) -> "Inputs":
        return Inputs(self.dense[rows], self.sparse[rows], None if self.statistics is None else self.statistics[rows])


class Part(ABC):
    def __init__(self, schema: Schema, count: int) -> None:
        self.depends = np.zeros((count, len(schema.dense) + schema.slot_count), bool)
        """For each vector, whether it depends on each column of `dense` and then of `sparse`."""

    @abstractmethod
    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, np.ndarray | None]:
        """The vectors [rows, wanted, D], and any term [rows, K] to add to the heads."""


class Bottom(Part):
    def __init__(self, schema: Schema, weights: Weights, numbers: Numbers, statistics: Statistics | None) -> None:
        super().__init__(schema, 1)
        self.layers, self.numbers, self.has_statistics = MLP(weights), numbers, statistics is not None
        self.depends[0, : numbers.count] = True
        if statistics:
            self.depends[0, statistics.columns[statistics.columns >= 0]] = True

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, None]:
        values = np.empty((len(inputs.dense), len(self.layers.layers[0].weight)), np.float32)
        self.numbers.transform(inputs.dense, values)
        if self.has_statistics:
            values[:, self.numbers.count :] = inputs.statistics
        return self.layers(values)[:, None], None


class Projection(Part):
    def __init__(self, schema: Schema, weights: Weights, slots: slice) -> None:
        super().__init__(schema, 1)
        self.layers, self.slots = MLP(weights["layers"]), slots
        self.mean, self.scale, self.limit = weights["mean"], weights["scale"], weights["limit"]
        self.depends[0, slots] = True

    def __call__(self, inputs: Inputs, wanted: Wanted) -> tuple[np.ndarray, None]:
        values = ((inputs.dense[:, self.slots] - self.mean) * self.scale).clip(-self.limit, self.limit)
        values[np.isnan(values)] = 0
        return self.layers(values)[:, None], None


class Embedded(Part):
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
        return self.tables.embed(self.numbers.buckets(inputs.dense) if self.numbers else inputs.sparse, lists), None


class History(Part):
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
