"""A run's or an export's networks, from encoded rows to predictions.

Columns that are equal in all rows of a call, as those of a context are, are found by looking at the rows. Their vectors
are computed once, and so is their part of the first layer.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.schema import Schema
from dlrm_pipeline.serving.compiled import vectors
from dlrm_pipeline.serving.compiled.bodies import Heads, build_body
from dlrm_pipeline.serving.compiled.embeddings import Tables
from dlrm_pipeline.serving.compiled.layers import TILE_HEIGHT
from dlrm_pipeline.serving.compiled.numbers import Numbers, Statistics
from dlrm_pipeline.serving.compiled.vectors import Inputs, Wanted
from dlrm_pipeline.serving.compiled.weights import TableRows, Weights

VERSION = 1
"""Of the weights. An export that has another version is scored by ONNX Runtime alone."""
# The vectors and features of a slice should stay in the cache.
_SLICE_VECTORS = 3072
# For fewer rows, preparing the shared part costs more than it saves.
_MIN_ROWS_TO_SHARE = 6


class CompiledNetwork:
    def __init__(
        self, schema: Schema, weights: Weights, stored: Sequence[TableRows], statistics: Statistics | None
    ) -> None:
        numbers, tables = Numbers(weights["numbers"]), Tables(weights.get("tables", {}), stored, weights["width"])
        self.parts: list[vectors.Part] = []
        if "bottom" in weights:
            statistics = statistics if weights["reads_statistics"] else None
            self.parts.append(vectors.Bottom(schema, weights["bottom"], numbers, statistics))
        for vector, own in zip(schema.vectors, weights.get("projections", {}).values(), strict=True):
            self.parts.append(vectors.Projection(schema, own, vector.slots))
        for name, source in (("features", None), ("buckets", numbers)):
            if len(weights[name]):
                self.parts.append(vectors.Embedded(schema, weights[name], tables, source))
        for history, own in zip(schema.histories, weights.get("histories", {}).values(), strict=True):
            self.parts.append(vectors.History(schema, own, history.items.slots, tables))
        self._depends = np.concatenate([part.depends for part in self.parts])
        self._starts = [0, *accumulate(len(part.depends) for part in self.parts)]
        self.body = build_body(weights["body"], len(self._depends), weights["width"])
        self.amounts = {int(number): amount for number, amount in weights.get("amounts", {}).items()}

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
    """It holds no state of a call, so threads and forked processes can share it."""

    def __init__(self, schema: Schema, weights: Weights, stored: Sequence[TableRows]) -> None:
        self.statistics = Statistics(weights["statistics"]) if "statistics" in weights else None
        self.networks = [CompiledNetwork(schema, one, stored, self.statistics) for one in weights["networks"].values()]
        self.calibration, names = weights.get("calibration"), [outcome.name for outcome in schema.outcomes]
        self.parents = {number: names.index(one.given) for number, one in enumerate(schema.outcomes) if one.given}
        self.labels = sum(not outcome.is_amount for outcome in schema.outcomes)

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        """float32 [rows, K], for one row or more that the model's own encoder gave. Ids are not checked."""
        dense, sparse = (
            np.ascontiguousarray(arrays["dense"], np.float32),
            np.ascontiguousarray(arrays["sparse"], np.int32),
        )
        inputs = Inputs(dense, sparse, self.statistics(dense, sparse) if self.statistics else None)
        varies = _varying_columns(dense, sparse) if len(dense) >= _MIN_ROWS_TO_SHARE else None
        heads = [one.heads(inputs) if varies is None else one.heads_sharing(inputs, varies) for one in self.networks]
        values = self._predictions(np.array(heads, np.float64))
        mean = values[0] if len(values) == 1 else values.sum(0) / len(values)
        return (self._calibrated(mean, **self.calibration) if self.calibration else mean).astype(np.float32)

    def warm(self, row: Arrays) -> None:
        """Run every loop once, on copies of a row that differ in a single column."""
        rows = {name: array.repeat(_MIN_ROWS_TO_SHARE, 0) for name, array in row.items()}
        for name, array in rows.items():
            varied = array.copy()
            varied[0, -1:] = 1
            self.score_outcomes(rows | {name: varied})

    def _predictions(self, heads: np.ndarray) -> np.ndarray:
        """`Outputs` for heads [networks, rows, K], on probabilities. float64 keeps their digits near 1."""
        values = _sigmoid(heads)
        for member, network in enumerate(self.networks):
            for number, amount in network.amounts.items():
                values[member, :, number] = _amount(heads[member, :, number], **amount)
        for number, parent in self.parents.items():
            values[:, :, number] *= values[:, :, parent]
        return values

    def _calibrated(self, values: np.ndarray, slopes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        probabilities = values[:, : self.labels].clip(1e-30, 1 - 1e-16)
        values[:, : self.labels] = np.log(probabilities) - np.log1p(-probabilities)
        values = values * slopes + shifts
        values[:, : self.labels] = _sigmoid(values[:, : self.labels])
        for number, parent in self.parents.items():
            if number < self.labels:
                values[:, number] = np.minimum(values[:, number], values[:, parent])
        return values


def _amount(head: np.ndarray, center: float, slope: float, limit: float, is_skewed: bool) -> np.ndarray:
    return center * np.exp(head.clip(-limit, limit)) if is_skewed else center + slope * head


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 700)))


def _varying_columns(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    bits = dense.view(np.int32)  # NaN does not equal itself, and its bits do.
    return np.concatenate([(bits != bits[0]).any(0), (sparse != sparse[0]).any(0)])
