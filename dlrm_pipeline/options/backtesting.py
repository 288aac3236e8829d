"""Options of `backtest`: its own, and those of `preprocess` and `train`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from dlrm_pipeline.base.durations import format_duration, parse_duration
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.declaration import Option, Options, option, options_of
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.options.training import TrainOptions

_SET_BY_THE_REPLAY = ("extend", "init_from", "resume", "no_report", "tensorboard")


@dataclass(frozen=True, kw_only=True)
class BacktestOptions(Options):
    every: str = option(
        "1d",
        "the length of a period, as in 6h or 7d",
        metavar="TIME",
        parse=lambda given: format_duration(parse_duration(given, "--every")),
    )
    first_periods: int | None = option(
        None, "periods that the first model learns (default: those that hold three tenths of the rows)", least=1
    )
    overwrite: bool = option(False, "replace an earlier backtest")
    preprocessing: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    """The keywords for each. Both get --seed and --threads. Only the first gets --min-count and --ignore."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        passed = TrainOptions.declared() | PreprocessOptions.declared()
        passed["trials"] = dataclasses.replace(passed["trials"], help="recipes to try in each training (default: 1)")
        kept = {name: details for name, details in passed.items() if name not in _SET_BY_THE_REPLAY}
        return options_of(cls) | kept | options_of(cls)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        values = cls._convert(keywords)
        if values.get("every") == "0s":
            raise PipelineError("--every must be above 0. Give a length such as 1d.")
        own = {name: values.pop(name) for name in options_of(cls) if name in values}
        preprocessing = {name: value for name, value in values.items() if name in PreprocessOptions.declared()}
        for_training = TrainOptions.declared().keys() - {"min_count", "ignore"}
        training = {name: value for name, value in values.items() if name in for_training}
        return cls(preprocessing=preprocessing, training=training, **own)
