"""Presets, and the recipe that results from a preset, the data's size and the user's options."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.base import Options, flag


@dataclass(frozen=True)
class Recipe:
    """Every option that decides a run's result, filled in. The defaults are the reference's."""

    preset: str
    embedding_dim: int
    bottom_mlp: tuple[int, ...]
    top_mlp: tuple[int, ...]
    batch_size: int
    seed: int = 0
    interaction: str = "dot"
    cross_layers: int = 3
    cross_rank: int = 64
    numeric: str = "log"
    numeric_buckets: int = 0
    init: str = "reference"
    max_ids: int | None = None
    qr_above: int | None = None
    qr_collisions: int = 4
    epochs: int | None = 1
    max_steps: int | None = None
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    weight_decay: float = 0.0
    table_optimizer: str = "sgd"
    table_learning_rate: float = 0.1
    table_l2: float = 0.0
    schedule: str = "constant"
    warmup_steps: int = 0
    validations_per_epoch: int = 4
    patience: int = 0
    precision: str | None = None
    plain: bool = False

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Recipe":
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in content.items()
        }
        return cls(**values)


_MLPERF = Recipe("mlperf", 128, (512, 256), (1024, 1024, 512, 256), 2048, learning_rate=1.0, table_learning_rate=1.0)
_FIXED = (
    Recipe("dlrm-kaggle", 16, (512, 256, 64), (512, 256), 128),
    Recipe("dlrm-terabyte", 64, (512, 256), (512, 512, 256), 2048),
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
        "bars",
        16,
        (64,),
        (400, 400, 400),
        4096,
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
PRESETS = {recipe.preset: recipe for recipe in _FIXED}
# A preset's rate and penalty suit its own optimizer only. These rates go with one that the user chose in its place.
_RATES = {"sgd": 0.1, "adamw": 2e-3, "adam": 1e-3, "adagrad": 0.03}
_OPTIMIZER_OPTIONS = (
    ("optimizer", "learning_rate", "weight_decay"),
    ("table_optimizer", "table_learning_rate", "table_l2"),
)
# Below so many rows: epochs, the tables' rate, their penalty for each epoch, and the top MLP. Few rows need more
# passes to take enough steps, and so smaller steps under a firmer penalty.
_BY_SIZE = (
    (30_000, 6, 0.05, 200, (256,)),
    (300_000, 3, 0.05, 100, (256,)),
    (20_000_000, 2, 0.1, 40, (256,)),
    (math.inf, 1, 0.1, 40, (512, 256)),
)
_MOST_VECTORS_TO_PAIR = 128


def automatic(rows: int, vectors: int) -> Recipe:
    """The default recipe. docs/accuracy.md has the evidence for each choice."""
    batch_size = 2 ** min(max(round(math.log2(1.3 * math.sqrt(rows))), 5), 16)
    _, epochs, table_rate, table_penalty, top_mlp = next(stage for stage in _BY_SIZE if rows < stage[0])
    steps = epochs * math.ceil(rows / batch_size)
    return Recipe(
        "auto",
        16,
        (64,),
        top_mlp,
        batch_size,
        interaction="dot+concat" if vectors <= _MOST_VECTORS_TO_PAIR else "concat",
        numeric="standard",
        numeric_buckets=32,
        init="small",
        epochs=epochs,
        optimizer="adamw",
        learning_rate=4e-3,
        table_optimizer="adagrad",
        table_learning_rate=table_rate,
        schedule="linear",
        warmup_steps=min(40, steps // 8),
        # Both penalties are fixed amounts for a whole run, so that they fade as the data grows.
        weight_decay=_rounded(min(700 / steps, 2)),
        table_l2=_rounded(table_penalty / rows),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def chosen(options: Options) -> dict[str, Any]:
    """The recipe's options that the user gave."""
    values = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Recipe)}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def resolve(given: Mapping[str, Any], rows: int, vectors: int, inherited: Mapping[str, Any] | None = None) -> Recipe:
    """The user's options, over those inherited from an earlier run, over the preset's."""
    choices = {**(inherited or {}), **given}
    base = PRESETS.get(choices.get("preset", "auto")) or automatic(rows, vectors)
    for kind, rate, penalty in _OPTIMIZER_OPTIONS:
        if choices.get(kind, getattr(base, kind)) != getattr(base, kind):
            choices = {rate: _RATES[choices[kind]], penalty: 0.0} | choices
    if "max_steps" in choices:
        choices = {"epochs": None, "warmup_steps": min(base.warmup_steps, choices["max_steps"] // 8)} | choices
    recipe = dataclasses.replace(base, **choices)
    _refuse_idle_options(recipe, given)
    return recipe


def _refuse_idle_options(recipe: Recipe, given: Mapping[str, Any]) -> None:
    requirements = (
        (("cross_layers", "cross_rank"), recipe.interaction == "cross", "--interaction cross"),
        (("qr_collisions",), recipe.qr_above is not None, "--qr-above"),
        (("table_l2",), recipe.table_optimizer != "sgd" or not recipe.table_l2, "--table-optimizer adagrad or adam"),
    )
    for names, met, needed in requirements:
        if not met and (idle := [flag(name) for name in names if name in given]):
            raise PipelineError(f"{listing(idle)} would do nothing without {needed}. Add that, or leave it out.")
