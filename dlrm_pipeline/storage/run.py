"""The run folder: what it records, and which of its snapshots are the best and the last."""

import dataclasses
import platform
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import map_array
from dlrm_pipeline.base.files import FolderFormat, read_json
from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.presets import Recipe
from dlrm_pipeline.storage.dataset import DATASET, Data, open_data

METRICS_FILE, HISTORY_FILE, SCORES_FILE, REPORT_FILE = ("metrics.json", "history.json", "scores.npy", "report.html")
TENSORBOARD_FOLDER, SNAPSHOTS = "tensorboard", "step-[0-9]*"
RUN = FolderFormat(
    "run",
    "run.json",
    version=1,
    entries=(encoder.FOLDER, SNAPSHOTS, METRICS_FILE, HISTORY_FILE, SCORES_FILE, REPORT_FILE, TENSORBOARD_FOLDER),
    remedy="Name a folder that train wrote.",
    is_renamed=False,
)


def snapshot_name(step: int) -> str:
    return f"step-{step:09}"


def run_record(recipe: Recipe, factored: Sequence[str]) -> dict[str, Any]:
    """The start of a run.json."""
    versions = {name: sys.modules[name].__version__ for name in ("dlrm_pipeline", "torch", "numpy")}
    return {
        "id": uuid.uuid4().hex,
        "recipe": dataclasses.asdict(recipe),
        "factored": list(factored),
        "versions": versions | {"python": platform.python_version()},
        "init_from": None,
        "data": None,
        "held_out": None,
    }


class RunFolder:
    """run.json names the snapshots that count. Replacing it is the one step that commits a save."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = RUN.read(path)
        self.metrics: dict[str, Any] = read_json(path / METRICS_FILE) if self.record["finished"] else {}

    def _current(self) -> dict[str, Any]:
        """run.json as it is now. Files are read on first use, and by then the folder may have moved on."""
        record = RUN.read(self.path)
        if record["id"] != self.record["id"]:
            raise PipelineError(f"{self.path} was replaced by another run after it was opened. Load it again.")
        return record

    @classmethod
    def create(cls, path: Path, record: dict[str, Any], run_encoder: encoder.Encoder) -> "RunFolder":
        """Start a run in `path`, in place of any that is there. The caller holds the lock."""
        path.mkdir(exist_ok=True)
        RUN.write(path, record | {"best": None, "checkpoint": None, "finished": False})
        for entry in path.iterdir():
            if entry.name != RUN.marker and RUN.owns(entry):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        run_encoder.copy_to(path)
        return cls(path)

    def update(self, **changes: Any) -> None:
        RUN.write(self.path, self.record | changes)
        self.record |= changes

    def remove_unnamed_snapshots(self) -> None:
        for snapshot in self.path.glob(SNAPSHOTS):
            if snapshot.name not in (self.record["best"], self.record["checkpoint"]):
                shutil.rmtree(snapshot)

    @property
    def best(self) -> Path:
        """The snapshot to score with: the best on validation rows, or else the last."""
        record = self._current()
        if name := record["best"] or record["checkpoint"]:
            return self.path / str(name)
        raise PipelineError(f"{self.path} has no weights yet. Finish it: train --out {self.path} --resume")

    @property
    def history(self) -> list[dict[str, Any]]:
        self._current()
        return list(read_json(self.path / HISTORY_FILE)) if (self.path / HISTORY_FILE).exists() else []

    def held_out_metrics(self) -> dict[str, Any]:
        if not self.record["finished"]:
            raise PipelineError(f"{self.path} is not finished. Finish it: train --out {self.path} --resume")
        if not self.record["held_out"]:
            raise PipelineError(f"{self.path} was scored on no held-out rows. Evaluate it on labelled files.")
        return dict(self.metrics[self.record["held_out"]["split"]])

    def scores(self) -> np.ndarray:
        """float32 [3, rows]: the probability, label and weight of held-out rows."""
        self._current()
        return np.array(map_array(self.path / SCORES_FILE))

    def training_data(self) -> Data:
        recorded = self.record["data"]
        if not recorded:
            raise PipelineError(f"{self.path} was imported, and has no dataset. Give labelled files.")
        path = Path(recorded["path"])
        if not DATASET.holds(path) or (data := open_data(path)).fingerprint != recorded["fingerprint"]:
            raise PipelineError(
                f"The dataset that {self.path} was trained on is no longer at {path}. Put it back, or give evaluate "
                "its new place with --data, or labelled files."
            )
        return data
