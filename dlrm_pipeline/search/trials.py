"""A trial's result, and the working folder that keeps results for a search that is resumed."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import files, records
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.scores import Scores
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import SEARCH_FOLDER


@dataclass(frozen=True)
class Trial:
    name: str
    recipe: Recipe
    status: str
    """`finished`, `dropped` early as a sure loser, `diverged`, or `too large` for the memory or the disk."""
    loss: float | None = None
    """Its `Objective` on the rows that judge it, for a finished trial that has such rows."""
    auc: float | None = None
    curve: list[list[float]] | None = None
    """At each validation, the share of training that was done and the loss."""
    metrics: dict[str, Any] | None = None
    """Of every outcome, on the rows that judge it."""

    @property
    def all_metrics(self) -> dict[str, Any]:
        return migrations.trial_metrics(self.metrics, self.auc, self.loss)


def ranked(trials: list[Trial]) -> list[Trial]:
    """The finished ones, best first."""
    return sorted((trial for trial in trials if trial.status == "finished"), key=lambda trial: trial.loss or 0.0)


def best_trial(trials: list[Trial]) -> Trial:
    return ranked(trials)[0]


class TrialStore:
    """A hidden folder inside the run, which is removed when the run is finished. Only the first rank writes to it."""

    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / f"{SEARCH_FOLDER}{run.record.id}"
        self.outcomes = run.encoder.schema.outcomes

    def run_path(self, name: str) -> Path:
        """Where a trial trains, as a run of its own."""
        return self.path / name

    def save(self, trial: Trial, scores: Scores | None) -> None:
        self.path.mkdir(exist_ok=True)
        if scores is not None:
            with files.replacing(self.path / f"{trial.name}.npz") as partial, partial.open("wb") as file:
                np.savez(file, scores.table)  # A zip file has a checksum.
        files.write_json(self.path / f"{trial.name}.json", records.to_json(trial))

    def load(self, name: str) -> Trial | None:
        if not (path := self.path / f"{name}.json").exists():
            return None
        try:
            return records.from_json(Trial, json.loads(path.read_bytes()))
        except ValueError as error:
            raise self._damaged(path) from error

    def scores(self, trial: Trial) -> Scores:
        path = self.path / f"{trial.name}.npz"
        try:
            with np.load(path) as file:
                return Scores(self.outcomes, file["arr_0"])
        except Exception as error:  # The readers of zip and .npy files raise many kinds.
            raise self._damaged(path) from error

    def discard_weights(self, trial: Trial) -> None:
        shutil.rmtree(self.run_path(trial.name), ignore_errors=True)

    def _damaged(self, path: Path) -> PipelineError:
        return PipelineError(f"{path} is damaged. Remove {self.path} and pass --resume, to run its trials again.")
