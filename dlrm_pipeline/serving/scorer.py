"""What runs, exports and in-memory models share: raw rows to predictions, read as preprocessing reads them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows
from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.rows import EncodedBlock, RowEncoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.schema import MISSING_ID, RARE_ID, Schema
from dlrm_pipeline.storage.dataset import Data

PROBABILITY = "probability"
Context = Mapping[str, Any] | None
"""The values that all rows of a call share."""


def output_names(schema: Schema) -> tuple[str, ...]:
    """`probability` for the first label, and its own name for any other outcome, unless that name is taken."""
    taken = (PROBABILITY, *schema.input_arrays)
    names = [f"predicted_{outcome.name}" if outcome.name in taken else outcome.name for outcome in schema.outcomes]
    return tuple(names) if schema.outcomes[0].is_amount else (PROBABILITY, *names[1:])


class ScoredRequest(NamedTuple):
    outputs: dict[str, np.ndarray]
    """float32 [rows] for each of `Scorer.output_names`."""
    missing: np.ndarray
    """For each of `Scorer.feature_names`, the count of rows that have no value."""
    unseen: np.ndarray
    """Likewise, the count of rows with a value that has no id of its own."""


class Scorer(ABC):
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, schema = encoder, encoder.schema
        self.output_names = output_names(schema)
        self.feature_names = tuple(name for array in ("dense", "sparse") for name in schema.arrays[array].columns or ())
        self._row_encoder = RowEncoder(encoder, labelled=False)

    @abstractmethod
    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        """float32 [rows, K], for arrays as a dataset folder holds them. An id that the model lacks is read as rare."""

    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        """As `score_outcomes`, for the first outcome: float32 [rows]."""
        return np.ascontiguousarray(self.score_outcomes(arrays)[:, 0])

    def training_data(self) -> Data:
        raise PipelineError("This model knows no dataset. Give labelled files, or a dataset with --data.")

    def warm(self) -> None:
        """Read and check all that scoring needs, so that no call waits for it and the folder may be replaced."""
        self.encoder.load()
        self.score_request([dict.fromkeys(column.name for column in self.encoder.schema.inputs)])

    def predict(self, inputs: Any, context: Context = None, **keywords: Any) -> np.ndarray:
        """One probability for each row of paths, a DataFrame or a list of dicts, in order.

        Keywords describe text files: `delimiter`, `columns`, `header`, `quoting`, `decimal` and `chunk_size`.
        """
        return self.predict_outcomes(inputs, context, **keywords)[self.output_names[0]]

    def predict_outcomes(self, inputs: Any, context: Context = None, **keywords: Any) -> dict[str, np.ndarray]:
        """As `predict`, with an array for each of `output_names`."""
        inputs = [{**context, **row} for row in inputs] if context else inputs
        blocks = [scores for _, scores in self.score_blocks(inputs, ReadOptions.parse(keywords))]
        return self._by_name(np.concatenate([np.empty((0, len(self.output_names)), np.float32), *blocks]))

    def score_request(self, rows: Sequence[Mapping[str, Any]], context: Context = None) -> ScoredRequest:
        """As `predict_outcomes` for a list of dicts, with the counts that a server reports."""
        arrays, specs = self.encode(rows, context), self.encoder.schema.arrays
        numbers = [arrays["dense"][:, slots] for slots in (specs["dense"].columns or {}).values()]
        ids = [arrays["sparse"][:, slots] for slots in (specs["sparse"].columns or {}).values()]
        missing = [np.isnan(one).all(1).sum() for one in numbers] + [(one == MISSING_ID).all(1).sum() for one in ids]
        unseen = [0] * len(numbers) + [(one == RARE_ID).any(1).sum() for one in ids]
        return ScoredRequest(self._by_name(self.score_outcomes(arrays)), np.array(missing), np.array(unseen))

    def encode(self, rows: Sequence[Mapping[str, Any]], context: Context = None) -> Arrays:
        """The model's input arrays for a list of dicts."""
        schema, reader = self.encoder.schema, self._row_encoder
        empty = {
            name: np.empty((0, schema.arrays[name].width), schema.arrays[name].dtype) for name in schema.input_arrays
        }
        rows = [{**(context or {}), **row} for row in rows]
        blocks = [block.arrays for block in reader.encode(reader.open(rows, ReadOptions()))] if rows else [empty]
        return concatenate_rows(blocks)

    def _by_name(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.output_names, np.ascontiguousarray(predictions.T), strict=True))

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """One probability for each row of arrays that are already encoded, as `data.test[:]` gives them."""
        return self.score_arrays({"dense": np.asarray(dense, np.float32), "sparse": np.asarray(sparse, np.int64)})

    def score_all(self, inputs: Any, options: ReadOptions) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *(scores for _, scores in self.score_rows(inputs, options))])

    def score_rows(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[EncodedBlock, np.ndarray]]:
        """As `score_blocks`, for the first outcome."""
        return ((block, scores[:, 0]) for block, scores in self.score_blocks(*arguments, **keywords))

    def score_blocks(
        self,
        inputs: Any,
        options: ReadOptions,
        labelled: bool = False,
        keep: Sequence[str] = (),
        counts: ValueCounts | None = None,
    ) -> Iterator[tuple[EncodedBlock, np.ndarray]]:
        """Each block of raw rows, encoded, with its predictions [rows, K]. The rows' values are added to `counts`."""
        if isinstance(inputs, list) and not inputs:
            return
        row_encoder = RowEncoder(self.encoder, labelled, keep) if labelled or keep else self._row_encoder
        counts = counts or ValueCounts(self.encoder)
        for block in row_encoder.encode(row_encoder.open(inputs, options)):
            counts.add(block.arrays)
            yield block, self.score_outcomes(block.arrays)
        counts.warn()
