"""A run folder, opened to look at and to score with."""

from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.metrics.metrics import describe
from dlrm_pipeline.metrics.report import held_out_scores, metrics_table
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import CustomInteraction, Network
from dlrm_pipeline.model.placement import Planner, choose_device, free_device_memory
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.options.presets import Recipe
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import RunFolder


class Run(Scorer):
    def __init__(self, path: Path, gpu: bool = False, interaction: CustomInteraction | None = None) -> None:
        self.folder, self._interaction = RunFolder(path.resolve()), interaction
        super().__init__(path)
        self.device = choose_device(gpu)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json; empty until the run is finished."""
        return self.folder.metrics

    @property
    def options(self) -> dict[str, Any]:
        """Every option that decided the result, with the preset's values filled in."""
        return dict(self.folder.record["recipe"])

    @property
    def history(self) -> Any:
        """A DataFrame with a row for each validation."""
        import pandas

        return pandas.DataFrame(self.folder.history)

    def plot(self) -> Any:
        """A matplotlib figure: learning curves, ROC and calibration."""
        from dlrm_pipeline.metrics.plots import draw

        return draw(self.folder.history, *held_out_scores(self.folder))

    @cached_property
    def model(self) -> Network:
        """The best weights as an `nn.Module`, loaded on first use."""
        record = self.folder.record
        architecture = Architecture.of(Recipe.from_json(record["recipe"]), self.encoder, record["factored"])
        planner = Planner(architecture, self.device, training=False)
        placement = planner.plan(free=free_device_memory(self.device))
        planner.require_host_memory(placement, range(1))
        model = Network(architecture, placement, self._interaction)
        load_weights(self.folder.best, model)
        model.use_fast_paths(True)
        return model.eval()

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        return inference.probabilities(self.model, self.device, dense, sparse)

    def training_data(self) -> Data:
        return self.folder.training_data()

    def __repr__(self) -> str:
        scored = [
            f"{split} {describe(found)}" for split, found in self.metrics.items() if split != "train" and found["rows"]
        ]
        return f"Run({str(self.path)!r}: {'; '.join(scored) or 'no held-out metrics'})"

    def _repr_html_(self) -> str:
        return f"<p>Run <code>{escape(str(self.path))}</code></p>{metrics_table(self.folder).html()}"
