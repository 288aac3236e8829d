"""What a run and an export share: raw rows to probabilities, through the reader and encoder of preprocessing."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.inputs import open_inputs
from dlrm_pipeline.reading.reader import Block, Reader, report_notes
from dlrm_pipeline.storage.dataset import Data


class Scorer(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.encoder = encoder.Encoder(path.resolve() / encoder.FOLDER)

    @abstractmethod
    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """float32 [rows], for arrays as a dataset folder holds them."""

    def training_data(self) -> Data:
        raise PipelineError(f"{self.path} knows no dataset. Give labelled files, or a dataset with --data.")

    def predict(self, inputs: Any, **keywords: Any) -> np.ndarray:
        """One probability for each row of paths, a DataFrame or a list of dicts, in order.

        Keywords describe text files: `delimiter`, `header`, `quoting`, `decimal` and `chunk_size`.
        """
        blocks = self.score(inputs, ReadOptions.parse(keywords))
        return np.concatenate([np.empty(0, np.float32), *(probabilities for _, _, probabilities in blocks)])

    def score(
        self, inputs: Any, options: ReadOptions, labelled: bool = False, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """Each block of rows with its ids and probabilities. Every input's columns are checked first."""
        if isinstance(inputs, list) and not inputs:
            return
        schema, notes = self.encoder.schema, Counter[str]()
        groups = open_inputs(inputs, options, [column.name for column in schema.columns])
        readers = [
            Reader(source, schema, labelled=labelled, keep=keep, had_decimal_comma=self.encoder.decimal_comma)
            for group in groups
            for source in group
        ]
        for reader in readers:
            reader.report_layout()
            for block in reader.read_all(options.chunk_size):
                notes.update(block.notes)
                ids = self.encoder.ids(block.keys)
                yield block, ids, self.probabilities(block.dense, ids)
        report_notes(notes)
