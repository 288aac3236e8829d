"""A run folder, opened to look at and to score with."""

import dataclasses
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import torch

from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.metrics.metrics import describe_metrics
from dlrm_pipeline.metrics.report import Results
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.custom import CustomInteraction, build_custom_interaction
from dlrm_pipeline.model.devices import choose_device
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import PlacementPlanner, free_device_memory
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.serving.torch_scorer import TorchScorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import open_run_folder


class Run(TorchScorer):
    def __init__(self, path: Path, gpu: bool = False, interaction: CustomInteraction | None = None) -> None:
        self.path, self.folder, self.interaction = path, open_run_folder(path), interaction
        super().__init__(self.folder.encoder)
        self.device, record = choose_device(gpu), self.folder.record
        self._architecture = Architecture.of(record.recipe, self.encoder, record.factored)
        if interaction is not None:
            with torch.random.fork_rng(devices=[]):  # A wrong module is reported now, and not on first use.
                build_custom_interaction(interaction, self._architecture.vectors, record.recipe)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json; empty until the run is finished."""
        return self.folder.metrics

    @property
    def options(self) -> dict[str, Any]:
        """Every option that decided the result, with the preset's values filled in."""
        return dict(to_json(self.folder.record.recipe))

    @property
    def history(self) -> Any:
        """A DataFrame with a row for each validation."""
        import pandas

        return pandas.DataFrame([dataclasses.asdict(entry) for entry in self.folder.history])

    def plot(self) -> Any:
        """A matplotlib figure: learning curves, ROC and calibration."""
        return Results.of(self.folder).figure()

    @cached_property
    def model(self) -> Network:
        """The best weights as an `nn.Module`, loaded on first use."""
        planner = PlacementPlanner(self._architecture, self.device, training=False)
        placement = planner.plan(free=free_device_memory(self.device))
        planner.require_host_memory(placement, range(1))
        model = Network(self._architecture, placement, self.interaction)
        model.data_reference = self.folder.record.data
        self.folder.read_best(lambda snapshot: load_weights(snapshot, model))
        model.use_fast_paths(self.device.type != "mps")
        return model.eval()

    def current_path(self) -> Path:
        """The folder's absolute path. Raises if it no longer holds this run."""
        return self.folder.folder.current().path

    def training_data(self) -> Data:
        return self.folder.training_data()

    def __repr__(self) -> str:
        splits = [(split, metrics) for split, metrics in self.metrics.items() if split != "train" and metrics["rows"]]
        described = "; ".join(f"{split} {describe_metrics(metrics)}" for split, metrics in splits)
        return f"Run({str(self.path)!r}: {described or 'no held-out metrics'})"

    def _repr_html_(self) -> str:
        return f"<p>Run <code>{escape(str(self.path))}</code></p>{Results.of(self.folder).metrics_table().html()}"
