"""`TrainingFeature`: the places at which a feature takes part in training. `Plan` is what it is told of the job."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.user_code import UserCode
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_folder import RunFolder, open_run_folder
from dlrm_pipeline.storage.run_records import RunRecord
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.validation import HeldOutRows

BatchChange = Callable[[Tensors], None]
"""Changes a training batch in place, on its device."""


@dataclass(frozen=True)
class Plan:
    """What a run is to do."""

    data: Data
    out: Path
    record: RunRecord
    features: "TrainingFeatures"
    code: UserCode
    resumed: RunFolder | None = None
    """The folder of the run that --resume goes on with."""

    def open_origin(self) -> RunFolder | None:
        """The run that --init-from names."""
        if (origin := self.record.init_from) is None:
            return None
        earlier = open_run_folder(Path(origin.path))
        if origin.id not in (None, earlier.record.id):
            raise PipelineError(
                f"{origin.path}, which {self.out} starts from, was replaced. Start anew with --overwrite."
            )
        return earlier

    def origin_with_other_rows(self) -> RunFolder | None:
        """The run that --init-from names, unless it was trained on these same rows."""
        origin = self.open_origin()
        if origin is None or origin.record.data is None:
            return origin
        # Rows with a time may repeat an older day. Their times then tell what they may read.
        is_repeat = self.data.record.repeats_earlier and not self.data.folds.is_timed
        is_repeat = is_repeat and origin.encoder.ids_digest == self.data.encoder.record.ancestors[-1]
        return None if is_repeat or origin.record.data.fingerprint == self.data.fingerprint else origin


class TrainingFeature:
    """Each method does nothing by default, and they are called in this order. One instance serves a whole job."""

    def complete_choices(self, choices: dict[str, Any], schema: Schema, data: Data | None) -> dict[str, Any]:
        """The user's options, as the run is to record them. `data` is given if a model is to start afresh on it."""
        return choices

    def complete_recipe(self, recipe: Recipe, data: Data, is_continued: bool) -> Recipe:
        """Check a recipe against the data, and fill in what follows from that."""
        return recipe

    def check(self, architecture: Architecture, earlier: Encoder | None) -> None:
        """Refuse what cannot be done, before anything is written. `earlier` belongs to the run of --init-from."""

    def shared_parts(self, plan: Plan, recipe: Recipe, data: Data, is_stored: bool) -> list[NetworkPart]:
        """The feature's parts that are stored apart. `is_stored` is false for rows that a search has cut anew."""
        return []

    def prepare(self, plan: Plan, step: Step, data: Data) -> None:
        """Change a step, before any weights are loaded."""

    def held_out_rows(self, step: Step, data: Data) -> HeldOutRows | None:
        """Its own way to judge the model, in place of the back end's."""
        return None

    def start(self, model: Network, data: Data, is_continued: bool) -> None:
        """Change the starting weights. A run that resumes does not call this."""

    def save(self, model: Network, folder: Path, is_refit: bool) -> list[str]:
        """Write its parts that are stored apart, unless they are there. Returns the names of the new files."""
        return []

    def describe(self, model: Network, data: Data) -> list[str]:
        """Lines to print when training starts."""
        return []

    def training_rows(self, recipe: Recipe, data: Data) -> Data:
        return data

    def batch_change(self, plan: Plan, model: Network, data: Data) -> BatchChange | None:
        """A function that edits each training batch before the step. Validation and scoring do not call it.

        The batch then still holds `places`, each row's time or group, if the dataset has that array.
        """
        return None


class TrainingFeatures:
    """The features of one job. Each is made when a recipe or a column first calls for it."""

    def __init__(self, schema: Schema) -> None:
        self._roles = {column.role for column in schema.columns}
        self._made: dict[type, TrainingFeature] = {}

    def of(self, recipe: Recipe) -> list[TrainingFeature]:
        kinds = registry.find_wanted(registry.TRAINING_FEATURES, recipe, self._roles)
        return [self._made.setdefault(kind, kind()) for kind in kinds]

    def complete_choices(self, choices: dict[str, Any], schema: Schema, data: Data | None = None) -> dict[str, Any]:
        for feature in self.of(Recipe(**choices)):
            choices = feature.complete_choices(choices, schema, data)
        return choices
