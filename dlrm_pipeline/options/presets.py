"""The named presets, and the recipe that results from a preset and the user's options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.declaration import flag, options_of
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.user_code import MODULE_OPTIONS

_MLPERF = Recipe(
    preset="mlperf",
    embedding_dim=128,
    bottom_mlp=(512, 256),
    top_mlp=(1024, 1024, 512, 256),
    batch_size=2048,
    learning_rate=1.0,
    table_learning_rate=1.0,
)
_NAMED = (
    Recipe(preset="dlrm-kaggle"),
    Recipe(preset="dlrm-terabyte", embedding_dim=64, bottom_mlp=(512, 256), top_mlp=(512, 512, 256), batch_size=2048),
    _MLPERF,
    dataclasses.replace(
        _MLPERF,
        preset="mlperf-dcnv2",
        batch_size=65536,
        interaction="cross",
        cross_rank=512,
        optimizer="adagrad",
        learning_rate=0.005,
        table_optimizer="adagrad",
        table_learning_rate=0.005,
    ),
    Recipe(
        preset="bars",
        bottom_mlp=(64,),
        top_mlp=(400, 400, 400),
        batch_size=4096,
        numeric="standard",
        numeric_buckets=32,
        init="small",
        epochs=100,
        optimizer="adamw",
        learning_rate=1e-3,
        table_optimizer="adam",
        table_learning_rate=1e-3,
        table_l2=1e-5,
        schedule="plateau",
        validations_per_epoch=1,
        patience=2,
    ),
)
PRESETS = {recipe.preset: recipe for recipe in _NAMED}
# A preset's rate and penalty suit its own optimizer only. These rates go with one that the user chose in its place.
_DEFAULT_RATES = {"sgd": 0.1, "adamw": 2e-3, "adam": 1e-3, "adagrad": 0.03}
_WARMUP_STEPS = 40
OPTIMIZER_OPTIONS = (
    ("optimizer", "learning_rate", "weight_decay"),
    ("table_optimizer", "table_learning_rate", "table_l2"),
)


def is_whole_recipe(given: Mapping[str, Any]) -> bool:
    """Whether these options leave nothing open, as those of a run do. Some of them will then have no effect.

    An option that can be off need not be among them, and neither need those that a user's code may have replaced.
    """
    needed = {name for name, one in options_of(Recipe).items() if one.default not in (None, ())}
    switches = {name for name, one in options_of(Recipe).items() if one.kind is bool}
    return given.keys() >= needed - switches - {"epochs", *MODULE_OPTIONS}


def resolve(preset: Recipe, given: Mapping[str, Any], rows: int, inherited: Mapping[str, Any] | None = None) -> Recipe:
    """The user's options, over those inherited from an earlier run, over the preset's."""
    choices = {**(inherited or {}), **given}
    for kind, rate, penalty in OPTIMIZER_OPTIONS:
        if choices.get(kind, getattr(preset, kind)) != getattr(preset, kind):
            choices = {rate: _DEFAULT_RATES[choices[kind]], penalty: 0.0} | choices
    is_whole = is_whole_recipe(given)
    if given.get("narrow") and given.get("mixed_widths") and not is_whole:
        raise PipelineError("--narrow gives the widths that --mixed-widths would choose. Pass one of the two.")
    if "max_steps" in choices:
        choices = {"epochs": None} | choices
    if choices.get("numeric_buckets") == 0:
        choices = {"numeric_values": 0} | choices
    recipe = dataclasses.replace(preset, **choices)
    if "warmup_steps" not in choices:
        recipe = dataclasses.replace(recipe, warmup_steps=warmup_steps(recipe, rows))
    for name, details in options_of(Recipe).items():
        if name in given and details.needs and not details.needs[1](recipe) and not is_whole:
            raise PipelineError(f"{flag(name)} would do nothing without {details.needs[0]}. Add that, or leave it out.")
    return recipe


def with_regression_shape(given: Mapping[str, Any], outcomes: int) -> dict[str, Any]:
    """The user's options, with the shape in which a DLRM is a linear model. `features/regression` explains it."""
    layers = {"model": "dlrm", "interaction": "concat", "embedding_dim": 2 * outcomes, "bottom_mlp": (), "top_mlp": ()}
    inputs = {"numeric": "standard", "numeric_buckets": 0, "click_statistics": 0, "min_count": 1}
    shape = layers | inputs | {"qr_above": None, "mixed_widths": False, "narrow": (), "batch_norm": False}
    # A run ends with a checkpoint, and so with a step. This one changes nothing.
    length = {"max_steps": 1, "epochs": None}
    if others := [flag(name) for name, value in (shape | length).items() if given.get(name, value) != value]:
        raise PipelineError(f"--init regression sets the model's shape and length. Leave out {listing(others)}.")
    return {"schedule": "frozen", "new_ids": (), **length, **shape, **given}


def warmup_steps(recipe: Recipe, rows: int) -> int:
    """Unless the user sets it, `auto` warms up for an eighth of the run at most, and other presets not at all."""
    return min(_WARMUP_STEPS, recipe.total_steps(rows) // 8) if recipe.preset == "auto" else 0
