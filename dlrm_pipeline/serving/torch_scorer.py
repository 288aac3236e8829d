"""Scoring with a torch model."""

from abc import abstractmethod

import numpy as np
import torch

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.devices import using_threads
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.storage.dataset import Data


class TorchScorer(Scorer):
    @property
    @abstractmethod
    def scoring_model(self) -> ClickModel: ...

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        threads = None if self.threads == torch.get_num_threads() else self.threads
        with inference.evaluating(self.scoring_model), using_threads(threads):
            return inference.predictions(self.scoring_model, arrays)


class InMemoryModel(TorchScorer):
    """A `DLRM` that the user trained in a loop of their own. It is scored with its weights of the moment."""

    def __init__(self, model: ClickModel, threads: int | None = None) -> None:
        super().__init__(model.encoder, threads)
        self.model = model

    @property
    def scoring_model(self) -> ClickModel:
        return self.model

    def training_data(self) -> Data:
        return self.model.data_reference.open() if self.model.data_reference else super().training_data()
