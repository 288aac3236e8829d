"""What runs, exports and in-memory models share: raw rows to probabilities, read as preprocessing reads them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.rows import EncodedBlock, RowEncoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.storage.dataset import Data


class Scorer(ABC):
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._row_encoder = RowEncoder(encoder, labelled=False)

    @abstractmethod
    def score_arrays(self, arrays: Arrays) -> np.ndarray:
        """float32 [rows], for arrays as a dataset folder holds them. An id that the model lacks is read as rare."""

    def training_data(self) -> Data:
        raise PipelineError("This model knows no dataset. Give labelled files, or a dataset with --data.")

    def predict(self, inputs: Any, **keywords: Any) -> np.ndarray:
        """One probability for each row of paths, a DataFrame or a list of dicts, in order.

        Keywords describe text files: `delimiter`, `columns`, `header`, `quoting`, `decimal` and `chunk_size`.
        """
        return self.score_all(inputs, ReadOptions.parse(keywords))

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """One probability for each row of arrays that are already encoded, as `data.test[:]` gives them."""
        return self.score_arrays({"dense": np.asarray(dense, np.float32), "sparse": np.asarray(sparse, np.int64)})

    def score_all(self, inputs: Any, options: ReadOptions) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *(scores for _, scores in self.score_rows(inputs, options))])

    def score_rows(
        self,
        inputs: Any,
        options: ReadOptions,
        labelled: bool = False,
        keep: Sequence[str] = (),
        counts: ValueCounts | None = None,
    ) -> Iterator[tuple[EncodedBlock, np.ndarray]]:
        """Each block of raw rows, encoded, with its probabilities. The rows' values are added to `counts`."""
        if isinstance(inputs, list) and not inputs:
            return
        row_encoder = RowEncoder(self.encoder, labelled, keep) if labelled or keep else self._row_encoder
        counts = counts or ValueCounts(self.encoder)
        for block in row_encoder.encode(row_encoder.open(inputs, options)):
            counts.add(block.arrays)
            yield block, self.score_arrays(block.arrays)
        counts.warn()
