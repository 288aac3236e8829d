"""Scoring with torch: a run folder, or a model in memory."""

import copy
from abc import abstractmethod
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dlrm_pipeline import registry
from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.definitions import describe_metrics
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.devices import using_threads
from dlrm_pipeline.model.network import ClickModel, build_body
from dlrm_pipeline.model.outputs import Calibration
from dlrm_pipeline.options.user_code import UserCode
from dlrm_pipeline.reporting.importance import run_importance
from dlrm_pipeline.scoring.scorer import CompiledScorer, Scorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.backend import choose_backend
from dlrm_pipeline.training.trained_run import TrainedRun
from dlrm_pipeline.training.world import World

_MAX_COPIED_BYTES = 64 << 20


class TorchScorer(Scorer):
    @property
    @abstractmethod
    def scoring_model(self) -> ClickModel: ...

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        with inference.evaluating(self.scoring_model), using_threads(self.threads):
            model = self.scoring_model
            return inference.predictions(model, arrays, choose_backend(World(model.device)).scoring_lookups(model))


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


class Run(TrainedRun, TorchScorer):
    def __init__(self, path: Path, gpu: bool = False, code: UserCode | None = None, threads: int | None = None) -> None:
        TrainedRun.__init__(self, path, gpu, code)
        TorchScorer.__init__(self, self.folder.encoder, threads)
        record = self.folder.record
        self.is_refit = bool(record.members and record.search and record.search.refit)
        self.is_continued = record.init_from is not None
        if self.user_modules:
            with torch.random.fork_rng(devices=[]):  # A wrong module is reported now, and not on first use.
                build_body(Architecture.of(record.recipe, self.encoder), self.code)

    def __getstate__(self) -> dict[str, Any]:
        """Scoring needs no loss, which is often a function that cannot be pickled."""
        return super().__getstate__() | {"code": self.user_modules}

    def plot(self) -> Any:
        """A matplotlib figure: learning curves, and each outcome's ROC curve or errors, and calibration."""
        from dlrm_pipeline.reporting.plots import charts_of  # matplotlib takes half a second to import.

        return charts_of(Results.of(self.folder))

    def importance(self, outcome: str | None = None) -> Any:
        """A Series, as the report shows it: how much the loss rises when each column is shuffled, largest first.

        A notebook shows it as a chart, which its `plot()` returns.
        """
        return run_importance(self.folder, self.score_outcomes, outcome)

    @cached_property
    def model(self) -> ClickModel:
        """The best weights as an `nn.Module`, loaded on first use. An ensemble has its models in `members`.

        It is a copy, so changing it leaves the run's own scores as they are. To score with it, pass it to `load`.
        """
        own = self.scoring_model
        if self.device.type != "cpu" or sum(parameter.nbytes for parameter in own.parameters()) > _MAX_COPIED_BYTES:
            return self._load_model()  # This finds room for the tables, or leaves them in their files.
        return copy.deepcopy(own, {id(network.architecture): network.architecture for network in own.networks})

    @cached_property
    def scoring_model(self) -> ClickModel:
        return self._load_model()

    def _load_model(self) -> ClickModel:
        model = self.load_best()
        if found := self.folder.record.calibration:
            model.calibration = Calibration(found.slopes, found.shifts, self.encoder.schema.outcomes).to(model.device)
        model.data_reference = self.folder.record.data
        model.use_fast_paths(self.device.type != "mps")
        return model.eval()

    def compiled_model(self) -> CompiledScorer | None:
        return self._compiled

    @cached_property
    def _compiled(self) -> CompiledScorer | None:
        return registry.find(registry.COMPILE_MODEL)(self.scoring_model) if self.device.type == "cpu" else None

    def __repr__(self) -> str:
        splits = [
            (split, metrics) for split, metrics in self.metrics.items() if split in ("val", "test") and metrics["rows"]
        ]
        described = "; ".join(f"{split} {describe_metrics(metrics)}" for split, metrics in splits)
        return f"Run({str(self.path)!r}: {described or 'no held-out metrics'})"

    def _repr_html_(self) -> str:
        return f"<p>Run <code>{escape(str(self.path))}</code></p>{Results.of(self.folder).metrics_html()}"
