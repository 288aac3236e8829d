"""The warning for a model that is too good to be true."""

from typing import Any

from dlrm_pipeline.errors import typed
from dlrm_pipeline.metrics.importance import Importance
from dlrm_pipeline.storage.dataset import DataReference

_SUSPICIOUS = {"auc": ("AUC", 0.995), "r2": ("R²", 0.999)}
_MIN_ROWS = 30


def leak_warning(metrics: dict[str, Any], data: DataReference, importance: Importance) -> str | None:
    """`metrics` is the content of metrics.json. `importance` is empty if it was not measured."""
    for split in ("test", "val"):
        first = metrics.get(split, {})
        for outcome, found in {"": first, **first.get("outcomes", {})}.items():
            for key, (heading, limit) in _SUSPICIOUS.items():
                if (found.get(key) or 0) >= limit and found["rows"] >= _MIN_ROWS:
                    columns = importance.get(outcome) or next(iter(importance.values()), {})
                    return (
                        f"The {split} {heading}{f' of {outcome}' if outcome else ''} is {found[key]:.4f}. So near 1, "
                        f"the {'label' if key == 'auc' else 'target'} has usually leaked, through a column that is "
                        f"filled in after the outcome or through rows that are also in training. "
                        f"{_remedy(data, columns)}."
                    )
    return None


def _remedy(data: DataReference, columns: dict[str, float]) -> str:
    if leaks := [name for finding in data.findings if finding.kind == "leak" for name in finding.columns]:
        return f"The review of the data suspects {', '.join(leaks)}: preprocess with {typed('--ignore', *leaks)}"
    if columns:
        return f"The model leans most on {next(iter(columns))}: if that is one, preprocess with --ignore"
    return "Look for one, and preprocess with --ignore"
