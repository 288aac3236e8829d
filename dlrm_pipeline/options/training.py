"""Options of `DLRM` and of `train`: those of the recipe, and those that do not change the result."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from dlrm_pipeline.options.declaration import Option, Options, option, options_of
from dlrm_pipeline.options.preprocessing import MAX_THREADS
from dlrm_pipeline.options.recipe import MODEL, Recipe


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    choices: dict[str, Any] = field(default_factory=dict)
    """The options of the recipe that the user gave. The preset fills in the others."""
    recipe_tag: ClassVar[str | None] = MODEL
    """Which of the recipe's options are accepted; None for all."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        unset = {
            name: dataclasses.replace(details, default=None)
            for name, details in options_of(Recipe, cls.recipe_tag).items()
        }
        return unset | options_of(cls)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        values, fields = cls._convert(keywords), options_of(cls)
        choices = {name: value for name, value in values.items() if name not in fields}
        return cls(choices=choices, **{name: value for name, value in values.items() if name in fields})


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ModelOptions):
    recipe_tag = None

    gpu: bool = option(False, "train on a GPU: CUDA, or MPS on Apple silicon")
    config: str | None = option(None, "read options from this TOML file; each run writes its own", metavar="FILE")
    trials: int | None = option(
        None,
        "recipes to try; 1 trains the first guess alone (default: 3 to 10, by their estimated cost)",
        least=1,
        most=10_000,
    )
    members: int | None = option(
        None, "models whose mean is the result (default: those of the trials that help, up to 5)", least=1, most=1000
    )
    refit: bool = option(False, "once the recipes are chosen, train them again with the validation rows too")
    distill: bool = option(False, "keep one model that has learned from the ensemble, and so is cheaper to serve")
    resume: bool = option(False, "go on from the last checkpoint in --out, or start if there is none")
    overwrite: bool = option(False, "replace the run in --out")
    init_from: str | None = option(None, "start from this run's weights and optimizer state", metavar="RUN")

    host_tables_above: int | None = option(
        None,
        "keep tables of more rows than this in host memory (default: those that do not fit the GPU)",
        "large tables",
        least=0,
        metavar="ROWS",
    )
    shard_above: int = option(
        4096,
        "under torchrun, a table of more rows than this lives on one rank",
        "large tables",
        least=0,
        metavar="ROWS",
    )
    split_rows_above: int | None = option(
        None,
        "under torchrun, spread the rows of a larger table over all ranks (default: those that do not fit one rank)",
        "large tables",
        least=0,
        metavar="ROWS",
    )

    checkpoint_every: int | None = option(
        None, "steps between checkpoints (default: every 10 minutes)", "resources", least=1, metavar="STEPS"
    )
    cache_dir: str | None = option(None, "copy the dataset to this local folder first", "resources", metavar="DIR")
    num_workers: int = option(0, "loader processes", "resources", least=0, most=MAX_THREADS)
    threads: int | None = option(
        None, "CPU threads (default: torch's choice, within any CPU quota)", "resources", least=1, most=MAX_THREADS
    )

    no_report: bool = option(False, "do not write report.html", "output")
    tensorboard: bool = option(False, "also log to RUN/tensorboard", "output")
