"""Deciding what a run is to do, and refusing what it cannot do, before anything is written."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base import files
from dlrm_pipeline.encoding.encoder import added_inputs
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.options.declaration import flag, options_of
from dlrm_pipeline.options.preprocessing import DEFAULT_DATA
from dlrm_pipeline.options.presets import OPTIMIZER_OPTIONS
from dlrm_pipeline.options.recipe import FIXED, INHERITED, Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.options.user_code import UserCode, loss_name
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.dataset import Data, as_data
from dlrm_pipeline.storage.folder import DamagedFile, Folder
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot, open_run_folder
from dlrm_pipeline.storage.run_records import RUN, Member, Origin, RunRecord
from dlrm_pipeline.training.feature import Plan, TrainingFeatures
from dlrm_pipeline.training.recipes import choose_recipe


def pending_replacement(out: Path) -> Path | None:
    """The hidden folder of a run that --overwrite began, if the run that it was to replace is still in `out`."""
    built = writing.build_path(out)
    return built if RUN.holds(built) and RUN.holds(out) and RunFolder(built).record.replaces == _id_of(out) else None


def _id_of(run: Path) -> str:
    try:
        return Folder(RUN, run).record.id
    except DamagedFile:
        return "damaged"


def default_run_path() -> Path:
    stem = time.strftime("%Y%m%d-%H%M%S")
    paths = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in paths if not path.exists() and not files.hidden_sibling(path, "lock").exists())


def make_plan(given_data: Any, out: Path, options: TrainOptions, code: UserCode) -> Plan:
    if options.resume and options.overwrite:
        raise PipelineError("--resume keeps the run and --overwrite replaces it. Pass one of the two.")
    if "loss" in code:
        options = dataclasses.replace(options, choices=options.choices | {"loss": loss_name(code["loss"])})
    if options.resume and RUN.holds(out):
        plan = _plan_resumed(open_run_folder(pending_replacement(out) or out), given_data, out, options, code)
    else:
        writing.check_target(RUN, out, options.overwrite, hint="--resume to go on with it, ")
        plan = _plan_new(as_data(DEFAULT_DATA if given_data is None else given_data), out, options, code)
    _check_cache_dir(options, out, plan.data)
    return plan


def _plan_new(data: Data, out: Path, options: TrainOptions, code: UserCode) -> Plan:
    _check_training_rows(data)
    features, earlier = TrainingFeatures(data.schema), None
    # A switch that is off chooses nothing, unless an earlier run had it on.
    choices = {name: value for name, value in options.choices.items() if value is not False or options.init_from}
    choices = features.complete_choices(choices, data.schema, None if options.init_from else data)
    options = dataclasses.replace(options, choices=choices)
    if options.init_from is None:
        recipe, origin = choose_recipe(data, options.choices, code), None
        starts = [Member(recipe, Architecture.of(recipe, data.encoder).factored, "")]
    else:
        earlier = open_run_folder(files.as_path(options.init_from, "--init-from"))
        _check_origin(earlier, data, out)
        starts = earlier.read_best(lambda snapshots: [_continued(one, data, options.choices) for one in snapshots])
        origin = Origin(str(earlier.folder.path), starts[0].snapshot, earlier.record.id, earlier.record.learned_rows)
    starts = [
        dataclasses.replace(one, recipe=_adapt_to_validation_rows(one.recipe, data, options.choices)) for one in starts
    ]
    first = Architecture.of(starts[0].recipe, data.encoder, starts[0].factored)
    for feature in features.of(first.recipe):
        feature.check(first, earlier.encoder if earlier else None)
    record = RunRecord.new(starts[0].recipe, starts[0].factored, data.reference, origin)
    replaces = _id_of(out) if RUN.holds(out) else None
    asks_for_more = options.trials or options.members or options.refit or options.distill
    may_train_more = first.recipe.preset == "auto" or asks_for_more or earlier
    search = registry.find(data.schema.task.plan_search)(options, data, starts) if may_train_more else None
    return Plan(data, out, dataclasses.replace(record, search=search, replaces=replaces), features, code)


def _check_training_rows(data: Data) -> None:
    data.folder.current()
    if not data.has_both_classes("train"):
        warn(f"The training rows of {data.path} hold one class only, so the model can learn nothing from them.")
    if data.schema.weight and not any(block["weights"].any() for block in data.splits["train"].blocks(1 << 13)):
        raise PipelineError(f"Every training row of {data.path} has the weight 0. Preprocess with another --weight.")


def _adapt_to_validation_rows(recipe: Recipe, data: Data, choices: dict[str, Any]) -> Recipe:
    """Check that there are validation rows for whatever depends on them."""
    if data.has_both_classes("val"):
        return recipe
    if data.rows["val"]:
        warn(
            f"The validation rows of {data.path} hold one class only, so they cannot stop training or choose its best "
            f"weights, and the last ones are kept. {data.record.cut.one_class_remedy}."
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


def _plan_resumed(run: RunFolder, given_data: Any, out: Path, options: TrainOptions, code: UserCode) -> Plan:
    """Options that are left out keep the values that the run has."""
    record = run.record
    if not record.data:
        raise PipelineError(f"{run.path} was imported, so there is nothing to resume. Use --init-from.")
    data = as_data(record.data.path if given_data is None else given_data)
    features = TrainingFeatures(data.schema)
    asked = (record.search and record.search.first_recipe) or record.recipe
    changes = _changes(asked, features.complete_choices(options.choices, run.encoder.schema))
    if data.fingerprint != record.data.fingerprint:
        changes.append(f"--data: {data.path} holds other data than the run was trained on")
    for name in ("trials", "members"):
        saved = getattr(record.search, name) if record.search else 1
        if getattr(options, name) not in (None, saved):
            changes.append(f"{flag(name)} was {saved or 'left out'}")
    for name in ("refit", "distill"):
        if getattr(options, name) and not (record.search and getattr(record.search, name)):
            changes.append(f"{flag(name)} was left out")
    started_from = record.init_from.path if record.init_from else None
    if options.init_from and str(files.as_path(options.init_from, "--init-from").resolve()) != started_from:
        changes.append(f"--init-from was {started_from}")
    if changes:
        raise PipelineError(
            f"Cannot resume {run.path} with changes that alter its result: {'; '.join(changes)}. Leave them out, or "
            "start a new run with --init-from."
        )
    return Plan(data, out, record, features, code, run)


def _changes(recipe: Recipe, choices: dict[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {getattr(recipe, name)} and is now {value}"
        for name, value in choices.items()
        if value != getattr(recipe, name)
    ]


def _check_origin(earlier: RunFolder, data: Data, out: Path) -> None:
    if earlier.path.resolve() == out.resolve():
        raise PipelineError("--init-from and --out are the same folder. Choose another --out.")
    if not data.encoder.extends(earlier.encoder) and (difference := data.encoder.difference_from(earlier.encoder)):
        raise PipelineError(
            f"The ids of {data.path} are unrelated to those of {earlier.path}: {difference}. Preprocess with --extend "
            "and the dataset that the run was trained on."
        )
    old, new = earlier.encoder.schema.outcomes, data.schema.outcomes
    # A lone outcome may have another name.
    if old != new and not (len(old) == len(new) == 1 and old[0].is_regression == new[0].is_regression):
        raise PipelineError(
            f"{earlier.path} has other outcomes than {data.path}, so its model cannot predict "
            f"{listing(one.name for one in new)}. Preprocess with --extend, or leave out --init-from."
        )
    added = added_inputs(data.encoder, earlier.encoder)
    for option in earlier.record.recipe.user_module if added else ():
        raise PipelineError(
            f"{data.path} adds {listing(added)}, and the weights of a custom {option} cannot be placed in a larger "
            "model. Leave out --init-from."
        )


def _continued(snapshot: Snapshot, data: Data, choices: dict[str, Any]) -> Member:
    """The new model keeps the earlier one's shape and rates. Unless it is an update, the rest follows its own data."""
    old, fixed = snapshot.recipe, options_of(Recipe, FIXED)
    if changes := _changes(old, {name: value for name, value in choices.items() if name in fixed}):
        raise PipelineError(f"--init-from keeps the model's shape, but {listing(changes)}. Leave that out.")
    inherited = {name: getattr(old, name) for name in fixed | options_of(Recipe, INHERITED)}
    inherited |= registry.find(registry.UPDATE_CHOICES)(old, snapshot.folder.record, data)
    if "max_steps" in choices:
        inherited.pop("epochs", None)
    for kind, rate, penalty in OPTIMIZER_OPTIONS:
        if choices.get(kind, inherited[kind]) != inherited[kind]:
            del inherited[rate]
            inherited.pop(penalty, None)
    recipe = choose_recipe(data, choices, None, inherited)
    architecture = Architecture.of(recipe, data.encoder)
    if data.encoder.hash_size and architecture.kept_ids != Architecture.of(old, data.encoder).kept_ids:
        raise PipelineError(
            f"--max-ids was {old.max_ids} in {snapshot.folder.path}. The columns are hashed, so another cap would give "
            "their values other rows. Leave it out."
        )
    # An earlier table keeps its form, however it has grown.
    newly_factored = (name for name in architecture.factored if name not in snapshot.encoder.vocabularies)
    return Member(recipe, (*snapshot.factored, *newly_factored), snapshot.name)
