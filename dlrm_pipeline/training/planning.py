"""Settling what a run is to do, and refusing what it cannot, before anything is written."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm_pipeline.base import files
from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.model.architecture import SHAPE_OPTIONS, Architecture, most_vectors
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.base import flag
from dlrm_pipeline.options.data import DEFAULT_DATA
from dlrm_pipeline.options.presets import Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage.dataset import Data, open_data
from dlrm_pipeline.storage.run import RUN, RunFolder, run_record

# What a run takes over from the one that it starts from. Its length and batch size follow its own data.
_INHERITED = (
    *SHAPE_OPTIONS,
    "preset",
    "init",
    "max_ids",
    "optimizer",
    "learning_rate",
    "table_optimizer",
    "table_learning_rate",
)


@dataclass(frozen=True)
class Plan:
    data: Data
    architecture: Architecture
    init_from: dict[str, str] | None
    resumes: bool
    """Whether the output folder holds this run already."""

    def record(self) -> dict[str, Any]:
        data = self.data
        return run_record(self.architecture.recipe, self.architecture.factored) | {
            "init_from": self.init_from,
            "data": {
                "path": str(data.path.resolve()),
                "fingerprint": data.fingerprint,
                "rows": data.rows,
                "options": data.manifest["options"],
            },
        }


def fresh_name() -> Path:
    stem = time.strftime("%Y%m%d-%H%M%S")
    names = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in names if not path.exists() and not files.beside(path, "lock").exists())


def make_plan(given_data: Any, out: Path, options: TrainOptions, choices: dict[str, Any]) -> Plan:
    if options.resume and options.overwrite:
        raise PipelineError("--resume keeps the run and --overwrite replaces it. Pass one of the two.")
    if options.resume and RUN.holds(out):
        return _resumed(RunFolder(out), given_data, options, choices)
    RUN.check_target(out, options.overwrite, hint="--resume to go on with it, ")
    data = _open(given_data, DEFAULT_DATA)
    _check_usable(data, choices)
    if options.init_from is None:
        recipe = presets.resolve(choices, data.rows["train"], most_vectors(data.schema))
        return Plan(data, Architecture.of(recipe, data.encoder), None, resumes=False)
    return _continued(RunFolder(Path(options.init_from)), data, out, choices)


def _open(given: Any, default: str) -> Data:
    if isinstance(given, Data):
        return given
    if given is not None and not isinstance(given, str | Path):
        raise PipelineError(
            f"train takes a dataset or its folder, not a {type(given).__name__}. Call preprocess first."
        )
    return open_data(given or default)


def _check_usable(data: Data, choices: dict[str, Any]) -> None:
    if not data.rows["val"] and (choices.get("patience") or choices.get("schedule") == "plateau"):
        raise PipelineError(f"{data.path} has no validation rows, which --patience and --schedule plateau need.")
    if data.manifest["clicks"]["train"] in (0, data.rows["train"]):
        warn(f"The training rows of {data.path} hold one class only, so the model can learn nothing from them.")


def _resumed(folder: RunFolder, given_data: Any, options: TrainOptions, choices: dict[str, Any]) -> Plan:
    """Options that are left out keep the values that the run has."""
    record = folder.record
    if not record["data"]:
        raise PipelineError(f"{folder.path} was imported, so there is nothing to resume. Use --init-from.")
    data, recipe = _open(given_data, record["data"]["path"]), Recipe.from_json(record["recipe"])
    changes = _changes(recipe, choices)
    if data.fingerprint != record["data"]["fingerprint"]:
        changes.append(f"--data: {data.path} holds other data than the run was trained on")
    started_from = (record["init_from"] or {}).get("path")
    if options.init_from and str(Path(options.init_from).resolve()) != started_from:
        changes.append(f"--init-from was {started_from}")
    if changes:
        raise PipelineError(
            f"Cannot resume {folder.path} with changes that alter its result: {'; '.join(changes)}. Leave them out, or "
            "start a new run with --init-from."
        )
    return Plan(data, Architecture.of(recipe, data.encoder, record["factored"]), record["init_from"], resumes=True)


def _changes(recipe: Recipe, choices: dict[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {getattr(recipe, name)} and is now {value}"
        for name, value in choices.items()
        if value != getattr(recipe, name)
    ]


def _continued(earlier: RunFolder, data: Data, out: Path, choices: dict[str, Any]) -> Plan:
    if earlier.path.resolve() == out.resolve():
        raise PipelineError("--init-from and --out are the same folder. Choose another --out.")
    old = Recipe.from_json(earlier.record["recipe"])
    if difference := data.encoder.difference_from(encoder.Encoder(earlier.path / encoder.FOLDER)):
        raise PipelineError(
            f"The ids of {data.path} are unrelated to those of {earlier.path}: {difference}. Preprocess with --extend "
            "and the dataset that the run was trained on."
        )
    fixed = {name: value for name, value in choices.items() if name in (*SHAPE_OPTIONS, "preset", "init")}
    if changes := _changes(old, fixed):
        raise PipelineError(f"--init-from keeps the model's shape, but {listing(changes)}. Leave that out.")
    inherited = {name: getattr(old, name) for name in _INHERITED}
    for prefix in ("", "table_"):
        if choices.get(f"{prefix}optimizer", inherited[f"{prefix}optimizer"]) != inherited[f"{prefix}optimizer"]:
            del inherited[f"{prefix}learning_rate"]
    recipe = presets.resolve(choices, data.rows["train"], most_vectors(data.schema), inherited)
    origin = {"path": str(earlier.path.resolve()), "snapshot": earlier.best.name}
    return Plan(data, Architecture.of(recipe, data.encoder, earlier.record["factored"]), origin, resumes=False)
