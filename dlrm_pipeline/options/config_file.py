"""--config: options of `train` in a TOML file."""

import tomllib
from collections.abc import Mapping
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.base.records import toml_value
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.declaration import options_of
from dlrm_pipeline.options.recipe import BODY, Recipe
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.options.user_code import CODE_OPTIONS, CUSTOM


def with_config(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are given, over the options of any file that `config` names."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if "config" not in given:
        return dict(keywords)
    path = as_path(given.pop("config"), "--config")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        options = {name.replace("-", "_"): value for name, value in content.items()}
        if unfit := [name for name in ("config", "data", "out") if name in options]:
            raise ValueError(f"pass --{unfit[0]} to the command itself")
        code = [name for name in CODE_OPTIONS if str(options.get(name)).startswith(CUSTOM)]
        TrainOptions.parse({name: value for name, value in options.items() if name not in code})
    except (OSError, ValueError, PipelineError) as error:
        raise PipelineError(
            f"Cannot use the config {path}: {str(error).rstrip('.')}"
            f"{'' if str(error).endswith('?') else '.'} It takes TOML in UTF-8, with a line such as batch_size = 512 "
            "for each option."
        ) from error
    return (_for_model(options, given["model"]) if "model" in given else options) | given


def _for_model(options: dict[str, Any], model: Any) -> dict[str, Any]:
    """Without the lines that only another model reads."""
    path = registry.MODELS.get(model) if isinstance(model, str) else None
    unread = options_of(Recipe, BODY).keys() - set(registry.find(path).options if path else ())
    return {name: value for name, value in options.items() if name not in unread}


def config_text(options: Mapping[str, Any]) -> str:
    """A file that trains one model with these options."""
    lines = ["# To train this recipe again, pass this file to train --config. Flags take the place of its lines."]
    lines += [f"{name} = {toml_value(value)}" for name, value in options.items() if value is not None]
    return "\n".join([*lines, "trials = 1", ""])
