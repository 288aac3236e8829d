"""A run folder, opened to look at and to score with."""

import dataclasses
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import torch

from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.metrics.importance import run_importance
from dlrm_pipeline.metrics.metrics import describe_metrics
from dlrm_pipeline.metrics.results import Results
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.calibration import Calibration
from dlrm_pipeline.model.custom import CustomInteraction, build_custom_interaction
from dlrm_pipeline.model.devices import choose_device
from dlrm_pipeline.model.ensemble import combine
from dlrm_pipeline.model.network import ClickModel, Network
from dlrm_pipeline.model.placement import PlacementPlanner
from dlrm_pipeline.model.statistics.saving import load_statistics
from dlrm_pipeline.model.weights import load_weights, split_tables
from dlrm_pipeline.serving.compiled.conversion import can_compile, compile_model
from dlrm_pipeline.serving.compiled.model import CompiledModel
from dlrm_pipeline.serving.torch_scorer import TorchScorer
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run import Snapshot, open_run_folder


class Run(TorchScorer):
    def __init__(
        self, path: Path, gpu: bool = False, interaction: CustomInteraction | None = None, threads: int | None = None
    ) -> None:
        self.path, self.folder, self.interaction = path, open_run_folder(path), interaction
        super().__init__(self.folder.encoder, threads)
        self.device, record = choose_device(gpu), self.folder.record
        self.is_refit = bool(record.search and record.search.refit)
        if interaction is not None:
            with torch.random.fork_rng(devices=[]):  # A wrong module is reported now, and not on first use.
                build_custom_interaction(
                    interaction, Architecture.of(record.recipe, self.encoder).vectors, record.recipe
                )

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json; empty until the run is finished."""
        return self.folder.metrics

    @property
    def options(self) -> dict[str, Any]:
        """Every option that decided the result, with the preset's filled in. For an ensemble, its best member's."""
        return dict(to_json(self.folder.record.recipe))

    @property
    def history(self) -> Any:
        """A DataFrame with a row for each validation."""
        import pandas

        return pandas.DataFrame([dataclasses.asdict(entry) for entry in self.folder.history])

    def plot(self) -> Any:
        """A matplotlib figure: learning curves, and each outcome's ROC curve or errors, and calibration."""
        return Results.of(self.folder).figure()

    def importance(self, outcome: str | None = None) -> Any:
        """A Series, as the report shows it: how much the loss rises when each column is shuffled, largest first."""
        return run_importance(self.folder, self.score_outcomes, outcome)

    @cached_property
    def model(self) -> ClickModel:
        """The best weights as an `nn.Module`, loaded on first use. An ensemble has its models in `members`.

        The caller may change it in any way, so from then on it does all the scoring, in place of its compiled copy.
        """
        return self._saved_model

    @property
    def scoring_model(self) -> ClickModel:
        return self.model if "model" in vars(self) else self._saved_model

    @cached_property
    def _saved_model(self) -> ClickModel:
        model = self.folder.read_best(self._load_members)
        if found := self.folder.record.calibration:
            model.calibration = Calibration(found.slopes, found.shifts, self.encoder.schema.outcomes).to(model.device)
        model.data_reference = self.folder.record.data
        model.use_fast_paths(self.device.type != "mps")
        return model.eval()

    def compiled_model(self) -> CompiledModel | None:
        return None if "model" in vars(self) else self._compiled

    @cached_property
    def _compiled(self) -> CompiledModel | None:
        is_compilable = self.device.type == "cpu" and can_compile(self._saved_model)
        return compile_model(self._saved_model) if is_compilable else None

    def _load_members(self, snapshots: list[Snapshot]) -> ClickModel:
        networks, needs_statistics = [], any(snapshot.recipe.click_statistics for snapshot in snapshots)
        statistics = load_statistics(self.folder) if needs_statistics else None
        for snapshot in snapshots:
            architecture = Architecture.of(snapshot.recipe, self.encoder, snapshot.factored)
            planner = PlacementPlanner(architecture, self.device, training=False)
            placement = planner.plan_for_scoring(split_tables(snapshot, architecture))
            networks.append(Network(architecture, placement, self.interaction, statistics))
            load_weights(snapshot, networks[-1])
        return combine(networks)

    def current_path(self) -> Path:
        """The folder's absolute path. Raises if it no longer holds this run."""
        return self.folder.folder.current().path

    def training_data(self) -> Data:
        return self.folder.training_data()

    def __repr__(self) -> str:
        splits = [
            (split, metrics) for split, metrics in self.metrics.items() if split in ("val", "test") and metrics["rows"]
        ]
        described = "; ".join(f"{split} {describe_metrics(metrics)}" for split, metrics in splits)
        return f"Run({str(self.path)!r}: {described or 'no held-out metrics'})"

    def _repr_html_(self) -> str:
        return f"<p>Run <code>{escape(str(self.path))}</code></p>{Results.of(self.folder).metrics_html()}"
