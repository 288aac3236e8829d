"""A run's recipe, from the user's options, a preset and the dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.errors import PipelineError, listing, suggestion
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.body import body_class
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.declaration import flag, options_of
from dlrm_pipeline.options.preprocessing import USUAL_MIN_COUNT
from dlrm_pipeline.options.recipe import BODY, Recipe
from dlrm_pipeline.options.user_code import CUSTOM, MODULE_OPTIONS, UserCode
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.feature import TrainingFeatures


def choose_recipe(
    data: Data, choices: Mapping[str, Any], code: UserCode | None = None, inherited: Mapping[str, Any] | None = None
) -> Recipe:
    """The recipe for a dataset, from the user's choices, those inherited from an earlier run, and the preset."""
    modules = {option: CUSTOM for option in MODULE_OPTIONS if option in (code or ())}
    given = {**choices, **modules}
    if data.encoder.hash_size and given.get("min_count", 1) > 1:
        raise PipelineError("--min-count needs a vocabulary's counts, and these columns are hashed. Leave it out.")
    if given.get("init") == "regression" and not inherited:
        given = presets.with_regression_shape(given, len(data.schema.outcomes))
    chosen = dataclasses.replace(Recipe(preset="auto"), **{**(inherited or {}), **given})
    if chosen.preset == "auto":
        preset = registry.find(data.schema.task.first_guess)(data, chosen.hidden_columns)
    else:
        # Unless the user set a minimum count for the dataset, it keeps rare ids that these recipes would memorise.
        keeps_rare_ids = not data.encoder.min_count and not data.encoder.hash_size
        preset = dataclasses.replace(presets.PRESETS[chosen.preset], min_count=USUAL_MIN_COUNT if keeps_rare_ids else 1)
    recipe = presets.resolve(preset, given, data.rows["train"], inherited)
    checked = modules if presets.is_whole_recipe(given) else given
    if unread := [flag(name) for name in checked if given[name] is not False and not reads_option(recipe, name)]:
        whose = "A model of your own" if "model" in modules else f"--model {recipe.model}"
        raise PipelineError(f"{whose} has no use for {listing(unread)}. Leave that out.")
    check_columns("--leave-out", recipe.leave_out, [*id_columns(data), *data.schema.scalars])
    if recipe.numeric == "log" and (numbers := [name for name in recipe.leave_out if name in data.schema.scalars]):
        raise PipelineError(f"--leave-out takes numbers, such as {listing(numbers)}, only with --numeric standard.")
    for feature in TrainingFeatures(data.schema).of(recipe):
        recipe = feature.complete_recipe(recipe, data, bool(inherited))
    if modules:
        recipe = registry.find(registry.NAME_USER_MODULE)(Architecture.of(recipe, data.encoder), code)
    return recipe


def options_in_effect(recipe: Recipe) -> dict[str, Any]:
    """Without those that have no effect on this recipe, or that follow from another."""
    idle = {name for name, details in options_of(Recipe).items() if details.needs and not details.needs[1](recipe)}
    idle |= {"mixed_widths"} if recipe.narrow else set()
    return {name: value for name, value in vars(recipe).items() if name not in idle and reads_option(recipe, name)}


def reads_option(recipe: Recipe, name: str) -> bool:
    """Whether an option applies to a recipe. One that belongs to another model's body does not."""
    return name not in options_of(Recipe, BODY) or name in body_class(recipe.model).options


def id_columns(data: Data) -> dict[str, int]:
    """The columns of ids, lists and words, each with its count of ids."""
    sizes, indices = data.encoder.table_sizes, data.encoder.vocabularies
    return {one.name: sizes[indices[one.name]] for one in data.schema.having("categorical", "list", "text")}


def check_columns(flag: str, names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise PipelineError(f"{flag} cannot take the column {unknown[0]!r}. {suggestion(unknown[0], known)}")
