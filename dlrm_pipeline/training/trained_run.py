"""What every open run offers, whatever it has learned."""

from pathlib import Path
from typing import Any

from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.devices import choose_device
from dlrm_pipeline.model.network import ClickModel, Network, combine
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.model.placement import PlacementPlanner
from dlrm_pipeline.model.weights import load_weights, split_tables
from dlrm_pipeline.options.user_code import MODULE_OPTIONS, CodeName, UserCode
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import Snapshot, open_run_folder


class TrainedRun:
    def __init__(self, path: Path, gpu: bool = False, code: UserCode | None = None) -> None:
        self.path, self.folder, self.code = path, open_run_folder(path), code or {}
        self.encoder, self.device = self.folder.encoder, choose_device(gpu)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json; empty until the run is finished."""
        return self.folder.metrics

    @property
    def options(self) -> dict[str, Any]:
        """Every option of the recipe, or of an ensemble's best one. `train(data, **run.options)` trains it again."""
        options = dict(to_json(self.folder.record.recipe))
        return options | {name: CodeName.of(options[name], code) for name, code in self.code.items()}

    @property
    def user_modules(self) -> dict[str, Any]:
        """The part of the user's code that scoring needs."""
        return {name: code for name, code in self.code.items() if name in MODULE_OPTIONS}

    @property
    def history(self) -> Any:
        """A DataFrame with a row for each validation."""
        import pandas

        return pandas.DataFrame([entry.as_row() for entry in self.folder.history])

    def load_best(self) -> ClickModel:
        return self.folder.read_best(self._load_members)

    def _load_members(self, snapshots: list[Snapshot]) -> ClickModel:
        networks, shared = [], dict[type, NetworkPart]()
        for snapshot in snapshots:
            architecture = Architecture.of(snapshot.recipe, self.encoder, snapshot.factored)
            planner = PlacementPlanner(architecture, self.device, training=False)
            placement = planner.plan_for_scoring(split_tables(snapshot, architecture))
            shared |= {
                kind: kind.saved(self.folder)
                for kind in architecture.parts
                if kind.is_stored_apart and kind not in shared
            }
            networks.append(Network(architecture, placement, self.code, list(shared.values())))
            load_weights(snapshot, networks[-1])
        return combine(networks)

    def current_path(self) -> Path:
        """The folder's absolute path. Raises if it no longer holds this run."""
        return self.folder.folder.current().path

    def training_data(self) -> Data:
        return self.folder.training_data()
