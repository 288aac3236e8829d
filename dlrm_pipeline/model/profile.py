"""Measuring a dataset's training rows, and choosing a recipe from that."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.model import drift
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.base import body_class
from dlrm_pipeline.model.custom import CustomInteraction, recorded_name
from dlrm_pipeline.model.numeric import even_sample, frequent_value_keys
from dlrm_pipeline.model.statistics.selection import candidate_count, select_statistics
from dlrm_pipeline.model.widths import with_mixed_widths
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.automatic import DataProfile, automatic
from dlrm_pipeline.options.base import flag, options_of
from dlrm_pipeline.options.data import USUAL_MIN_COUNT
from dlrm_pipeline.options.recipe import BODY, CUSTOM, Recipe
from dlrm_pipeline.schema import FIRST_ID
from dlrm_pipeline.storage.dataset import Data

# A run ends with a checkpoint, and so with a step. This one changes nothing.
_NO_TRAINING: dict[str, Any] = {"max_steps": 1, "schedule": "frozen", "new_ids": ()}


def measure_data(data: Data) -> DataProfile:
    """Of the validation rows only the times are read, and of the test rows nothing."""
    schema, encoder, selection = data.schema, data.encoder, select_statistics(data)
    pooled = [feature for feature in schema.features if not feature.history]
    counts = [] if encoder.hash_size else [encoder.counts(name)[FIRST_ID:] for name in encoder.vocabularies]
    rare_shares = [column[column < USUAL_MIN_COUNT].sum() / max(column.sum(), 1) for column in counts]
    return DataProfile(
        rows=data.rows["train"],
        validation_rows=data.rows["val"],
        vectors=1 + len(schema.vectors) + len(pooled) + len(schema.scalars) + 2 * len(schema.histories),
        frequent_values=len(frequent_value_keys(even_sample(data.splits["train"], len(schema.scalars)))),
        rare_share=0.0 if encoder.min_count else float(max(rare_shares, default=0)),
        single_gain=selection.single_gain,
        pair_gain=selection.pair_gain,
        useful_statistics=selection.useful,
        has_history=bool(schema.histories),
        is_timed=data.folds.is_timed,
        columns_with_turnover=drift.columns_with_turnover(data),
        hours_in_use=drift.hours_in_use(data),
    )


def choose_recipe(
    data: Data, choices: Mapping[str, Any], custom: CustomInteraction | None, inherited: Mapping[str, Any] | None = None
) -> Recipe:
    """The recipe for a dataset, from the user's choices, those inherited from an earlier run, and the preset."""
    given = {**choices, "interaction": CUSTOM} if custom is not None else dict(choices)
    if data.encoder.hash_size and given.get("min_count", 1) > 1:
        raise PipelineError("--min-count needs a vocabulary's counts, and these columns are hashed. Leave it out.")
    if given.get("init") == "regression" and not inherited:
        shape = presets.regression_options(len(data.schema.outcomes))
        if others := [flag(name) for name, value in shape.items() if given.get(name, value) != value]:
            raise PipelineError(f"--init regression sets the model's shape. Leave out {listing(others)}.")
        given = _NO_TRAINING | shape | given
    name = {**(inherited or {}), **given}.get("preset", "auto")
    if name == "auto":
        preset = automatic(measure_data(data))
    else:
        # Unless the user set a minimum count for the dataset, it keeps rare ids that these recipes would memorise.
        keeps_rare_ids = not data.encoder.min_count and not data.encoder.hash_size
        preset = dataclasses.replace(presets.PRESETS[name], min_count=USUAL_MIN_COUNT if keeps_rare_ids else 1)
    recipe = presets.resolve(preset, given, data.rows["train"], inherited)
    if unread := [flag(name) for name in given if not reads_option(recipe, name)]:
        raise PipelineError(f"--model {recipe.model} has no use for {listing(unread)}. Leave that out.")
    if recipe.click_statistics > (most := candidate_count(data)):
        raise PipelineError(f"--click-statistics can be at most {most} for these columns. Give a smaller number.")
    drift.check_drift_options(recipe, data)
    recipe = recipe if inherited else with_mixed_widths(recipe, data.encoder)
    if custom is not None:
        vectors = Architecture.of(recipe, data.encoder).vectors
        return dataclasses.replace(recipe, interaction=recorded_name(custom, vectors, recipe.embedding_dim))
    return recipe


def reads_option(recipe: Recipe, name: str) -> bool:
    """False for an option of other models' bodies."""
    return name not in options_of(Recipe, BODY) or name in body_class(recipe.model).options
