"""Deciding what a run is to do, and refusing what it cannot do, before anything is written."""

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm_pipeline.base import files
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.model.architecture import Architecture, choose_recipe
from dlrm_pipeline.model.custom import CustomInteraction
from dlrm_pipeline.options.base import flag, options_of
from dlrm_pipeline.options.data import DEFAULT_DATA
from dlrm_pipeline.options.presets import OPTIMIZER_OPTIONS
from dlrm_pipeline.options.recipe import FIXED, INHERITED, Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.dataset import Data, as_data
from dlrm_pipeline.storage.run import RUN, Origin, RunFolder, RunRecord, Snapshot, open_run_folder


@dataclass(frozen=True)
class Plan:
    data: Data
    architecture: Architecture
    resumed: RunFolder | None = None
    """The run that --resume goes on with."""
    init_from: Snapshot | None = None
    """The snapshot of another run that this one starts from."""

    def new_record(self) -> RunRecord:
        start = self.init_from
        origin = None if start is None else Origin(str(start.folder.path), start.name, start.folder.record.id)
        return RunRecord.new(self.architecture.recipe, self.architecture.factored, self.data.reference, origin)


def default_run_path() -> Path:
    stem = time.strftime("%Y%m%d-%H%M%S")
    paths = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in paths if not path.exists() and not files.hidden_sibling(path, "lock").exists())


def make_plan(given_data: Any, out: Path, options: TrainOptions, custom: CustomInteraction | None) -> Plan:
    if options.resume and options.overwrite:
        raise PipelineError("--resume keeps the run and --overwrite replaces it. Pass one of the two.")
    if options.resume and RUN.holds(out):
        # An interrupted --overwrite has left the old run in place, and the new one in the build folder.
        replacement = writing.build_folder(out)
        plan = _plan_resumed(open_run_folder(replacement if RUN.holds(replacement) else out), given_data, options)
    else:
        writing.check_target(RUN, out, options.overwrite, hint="--resume to go on with it, ")
        data = as_data(DEFAULT_DATA if given_data is None else given_data)
        if options.init_from is None:
            recipe = _suit_validation(choose_recipe(data, options.choices, custom), data, options.choices)
            plan = Plan(data, Architecture.of(recipe, data.encoder))
        else:
            plan = _plan_continued(open_run_folder(files.as_path(options.init_from, "--init-from")), data, out, options)
        _check_training_rows(data)
    _check_cache_dir(options, out, plan.data)
    return plan


def _check_training_rows(data: Data) -> None:
    data.folder.current()
    if not data.has_both_classes("train"):
        warn(f"The training rows of {data.path} hold one class only, so the model can learn nothing from them.")
    if data.schema.weight and not any(block["weights"].any() for block in data.splits["train"].blocks(1 << 13)):
        raise PipelineError(f"Every training row of {data.path} has the weight 0. Preprocess with another --weight.")


def _suit_validation(recipe: Recipe, data: Data, choices: dict[str, Any]) -> Recipe:
    """Check that there are validation rows for whatever depends on them."""
    if data.has_both_classes("val"):
        return recipe
    if data.rows["val"]:
        warn(
            f"The validation rows of {data.path} hold one class only, so they cannot stop training or choose its best "
            "weights, and the last ones are kept. If the rows are sorted by label, preprocess with --split-by random."
        )
    elif choices.get("patience") or choices.get("schedule") == "plateau":
        raise PipelineError(f"{data.path} has no validation rows, which --patience and --schedule plateau need.")
    if recipe.patience and not choices.keys() & {"epochs", "max_steps", "patience"}:
        warn(
            f"--preset {recipe.preset} stops on the validation loss, which {data.path} cannot give. It trains for one "
            "epoch; pass --epochs for more."
        )
        return dataclasses.replace(recipe, epochs=1)
    return recipe


def _check_cache_dir(options: TrainOptions, out: Path, data: Data) -> None:
    for folder, name in ((out, "--out"), (data.folder.path, "--data")) if options.cache_dir else ():
        if files.as_path(options.cache_dir, "--cache-dir").resolve().is_relative_to(folder.resolve()):
            raise PipelineError(f"--cache-dir {options.cache_dir} is within {name}. Choose a folder of its own.")


def _plan_resumed(run: RunFolder, given_data: Any, options: TrainOptions) -> Plan:
    """Options that are left out keep the values that the run has."""
    record = run.record
    if not record.data:
        raise PipelineError(f"{run.path} was imported, so there is nothing to resume. Use --init-from.")
    data, changes = (
        as_data(record.data.path if given_data is None else given_data),
        _changes(record.recipe, options.choices),
    )
    if data.fingerprint != record.data.fingerprint:
        changes.append(f"--data: {data.path} holds other data than the run was trained on")
    started_from = record.init_from.path if record.init_from else None
    if options.init_from and str(files.as_path(options.init_from, "--init-from").resolve()) != started_from:
        changes.append(f"--init-from was {started_from}")
    if changes:
        raise PipelineError(
            f"Cannot resume {run.path} with changes that alter its result: {'; '.join(changes)}. Leave them out, or "
            "start a new run with --init-from."
        )
    start = None
    if (origin := record.init_from) and not record.checkpoint:
        start = Snapshot(open_run_folder(Path(origin.path)).folder, origin.snapshot)
        if origin.id not in (None, start.folder.record.id):
            raise PipelineError(
                f"{origin.path}, which {run.path} starts from, was replaced. Start anew with --overwrite."
            )
    return Plan(data, Architecture.of(record.recipe, data.encoder, record.factored), run, start)


def _changes(recipe: Recipe, choices: dict[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {getattr(recipe, name)} and is now {value}"
        for name, value in choices.items()
        if value != getattr(recipe, name)
    ]


def _plan_continued(earlier: RunFolder, data: Data, out: Path, options: TrainOptions) -> Plan:
    """The new run keeps the earlier one's shape and rates. Its length and batch size follow its own data."""
    if earlier.path.resolve() == out.resolve():
        raise PipelineError("--init-from and --out are the same folder. Choose another --out.")
    if difference := data.encoder.difference_from(earlier.encoder):
        raise PipelineError(
            f"The ids of {data.path} are unrelated to those of {earlier.path}: {difference}. Preprocess with --extend "
            "and the dataset that the run was trained on."
        )
    old, choices, fixed = earlier.record.recipe, options.choices, options_of(Recipe, FIXED)
    if changes := _changes(old, {name: value for name, value in choices.items() if name in fixed}):
        raise PipelineError(f"--init-from keeps the model's shape, but {listing(changes)}. Leave that out.")
    inherited = {name: getattr(old, name) for name in fixed | options_of(Recipe, INHERITED)}
    for kind, rate, _ in OPTIMIZER_OPTIONS:
        if choices.get(kind, inherited[kind]) != inherited[kind]:
            del inherited[rate]
    recipe = _suit_validation(choose_recipe(data, choices, None, inherited), data, choices)
    architecture = Architecture.of(recipe, data.encoder, earlier.record.factored)
    if data.encoder.hash_size and architecture.kept_ids != Architecture.of(old, data.encoder).kept_ids:
        raise PipelineError(
            f"--max-ids was {old.max_ids} in {earlier.path}. The columns are hashed, so another cap would give their "
            "values other rows. Leave it out."
        )
    return Plan(data, architecture, init_from=earlier.read_best(lambda snapshot: snapshot))
