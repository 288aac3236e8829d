"""Presets, and the recipe that results from a preset, the data's size and the user's options."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.base import flag, options_of
from dlrm_pipeline.options.recipe import Recipe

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
OPTIMIZER_OPTIONS = (
    ("optimizer", "learning_rate", "weight_decay"),
    ("table_optimizer", "table_learning_rate", "table_l2"),
)
# Below so many rows: epochs, the tables' rate, their L2 times the rows, and the top MLP. Few rows need more
# passes to take enough steps, and so a lower rate and a higher penalty.
_BY_SIZE = (
    (30_000, 6, 0.05, 200, (256,)),
    (300_000, 3, 0.05, 100, (256,)),
    (20_000_000, 2, 0.1, 40, (256,)),
    (math.inf, 1, 0.1, 40, (512, 256)),
)
_MAX_VECTORS_FOR_DOT = 128
_WARMUP_STEPS = 40


def automatic(rows: int, vectors: int) -> Recipe:
    """The default recipe. docs/accuracy.md has the evidence for each choice."""
    batch_size = 2 ** min(max(round(math.log2(1.3 * math.sqrt(rows))), 5), 16)
    _, epochs, table_rate, table_penalty, top_mlp = next(stage for stage in _BY_SIZE if rows < stage[0])
    steps = epochs * math.ceil(rows / batch_size)
    return Recipe(
        preset="auto",
        bottom_mlp=(64,),
        top_mlp=top_mlp,
        batch_size=batch_size,
        interaction="dot+concat" if vectors <= _MAX_VECTORS_FOR_DOT else "concat",
        numeric="standard",
        numeric_buckets=32,
        init="small",
        epochs=epochs,
        optimizer="adamw",
        learning_rate=4e-3,
        table_optimizer="adagrad",
        table_learning_rate=table_rate,
        schedule="linear",
        warmup_steps=_WARMUP_STEPS,
        # Both penalties are fixed amounts for a whole run, so that they fade as the data grows.
        weight_decay=_two_digits(min(700 / steps, 2)),
        table_l2=_two_digits(table_penalty / rows),
    )


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def resolve(given: Mapping[str, Any], rows: int, vectors: int, inherited: Mapping[str, Any] | None = None) -> Recipe:
    """The user's options, over those inherited from an earlier run, over the preset's."""
    choices = {**(inherited or {}), **given}
    preset = PRESETS.get(choices.get("preset", "auto")) or automatic(rows, vectors)
    for kind, rate, penalty in OPTIMIZER_OPTIONS:
        if choices.get(kind, getattr(preset, kind)) != getattr(preset, kind):
            choices = {rate: _DEFAULT_RATES[choices[kind]], penalty: 0.0} | choices
    if "max_steps" in choices:
        choices = {"epochs": None} | choices
    recipe = dataclasses.replace(preset, **choices)
    if "warmup_steps" not in choices:
        recipe = dataclasses.replace(recipe, warmup_steps=min(recipe.warmup_steps, recipe.total_steps(rows) // 8))
    for name, details in options_of(Recipe).items():
        if name in given and details.needs and not details.needs[1](recipe):
            raise PipelineError(f"{flag(name)} would do nothing without {details.needs[0]}. Add that, or leave it out.")
    return recipe
