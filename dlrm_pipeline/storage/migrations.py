"""All that is needed to open what earlier releases wrote. No other file knows of their formats.

Version 1 had no checksums, no list of its files, one label, and the DLRM's layers directly in the model. Version 2
differs from today's only in what it lacks, and whatever is absent from a record takes its field's default.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.base.files import files_below
from dlrm_pipeline.columns.schema import RARE_ID
from dlrm_pipeline.options.declaration import options_of
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.user_code import CUSTOM

_VERSION_1_OPTIONS = (
    "preset", "embedding_dim", "bottom_mlp", "top_mlp", "batch_size", "seed", "interaction", "cross_layers",
    "cross_rank", "numeric", "numeric_buckets", "init", "max_ids", "qr_above", "qr_collisions", "epochs", "max_steps",
    "optimizer", "learning_rate", "weight_decay", "table_optimizer", "table_learning_rate", "table_l2", "schedule",
    "warmup_steps", "validations_per_epoch", "patience", "precision", "plain",
)  # fmt: skip


def check_run_marker(content: dict[str, Any]) -> dict[str, Any]:
    """Check a marker of version 1. It has no checksum, so damage shows only in absent or meaningless options."""
    if content["format_version"] == 1:
        declared = options_of(Recipe)
        for name in _VERSION_1_OPTIONS:
            value, choices = content["recipe"][name], declared[name].choices
            if choices and value not in (*choices, None) and not str(value).startswith(CUSTOM):
                raise ValueError(f"{name} cannot be {value!r}")
    return content


def listed_files(content: dict[str, Any], folder: Path, file_names: re.Pattern[str]) -> Any:
    """A marker's list of files. For version 1 it is made from the files that are there, and has no checksums."""
    if "files" in content:
        return content["files"]
    # Until a run is finished, its history.json is rewritten before each commit.
    unlisted = () if content.get("finished", True) else ("history.json",)
    names = (name for name in files_below(folder) if file_names.fullmatch(name) and name not in unlisted)
    return {name: {"size": (folder / name).stat().st_size, "crc32": None} for name in names}


def implausible_arrays(rows: Arrays, id_counts: Sequence[int]) -> list[str]:
    """The arrays that hold a value which preprocessing never writes. This serves where there are no checksums."""
    is_valid = {
        "dense": lambda numbers: ~np.isinf(numbers),
        "sparse": lambda ids: (ids >= 0) & (ids < id_counts),
        "labels": lambda labels: labels <= 1,
        "weights": lambda weights: np.isfinite(weights) & (weights >= 0),
    }
    return [name for name, array in rows.items() if not is_valid[name](array).all()]


def tensor_name(saved: str, prefix: str = "") -> str:
    """Today's name of a saved tensor. `prefix` is that of the model within a larger one."""
    return re.sub(rf"^({re.escape(prefix)})(?=(interaction|top)\.)", r"\1body.", saved)


def rename_tensors(_: object, state: dict[str, Any], prefix: str, *__: object) -> None:
    """A hook for `load_state_dict`."""
    for name in list(state):
        state[tensor_name(name, prefix)] = state.pop(name)


def validation_loss(loss: float | None, log_loss: float | None) -> float | None:
    """A history of version 1 has only the log loss, which is the whole loss of its one label."""
    return log_loss if loss is None else loss


def trial_metrics(metrics: dict[str, Any] | None, auc: float | None, loss: float | None) -> dict[str, Any]:
    """A trial that was saved without its metrics had one label."""
    return metrics or {"auc": auc, "logloss": loss}


def names_module(recorded: str, given: object, module: object) -> bool:
    """Whether a run's name of a user's module fits this one, or the class or function that made it.

    For a function, version 1 recorded the function's own name, which tells nothing. Only a class's name begins with a
    capital.
    """
    names = type(module).__name__, getattr(given, "__name__", type(given).__name__)
    return recorded in names or not recorded.lstrip("_")[:1].isupper()


def ids_in_range(ids: np.ndarray, id_counts: np.ndarray) -> np.ndarray:
    """The ONNX graphs of version 1 do not check their ids, so one that is out of range is made rare beforehand."""
    return np.where((ids >= 0) & (ids < id_counts), ids, RARE_ID)


def estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `DLRMClassifier` that version 1 pickled lacks two of today's parameters."""
    return {"trials": None, "members": None} | state
