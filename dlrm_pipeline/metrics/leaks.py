"""The warning for a model that is too good to be true."""

from typing import Any

from dlrm_pipeline.errors import typed
from dlrm_pipeline.storage.dataset import DataReference

_SUSPICIOUS_AUC = 0.995
_MIN_ROWS = 30


def leak_warning(metrics: dict[str, Any], data: DataReference, importance: dict[str, float]) -> str | None:
    """`metrics` is the content of metrics.json, and `importance` is sorted, or empty if it was not measured."""
    judged = {split: metrics[split] for split in ("test", "val") if metrics.get(split, {}).get("auc")}
    split = next(
        (split for split, found in judged.items() if found["auc"] >= _SUSPICIOUS_AUC and found["rows"] >= _MIN_ROWS),
        None,
    )
    if split is None:
        return None
    leaks = [name for finding in data.findings if finding.kind == "leak" for name in finding.columns]
    if leaks:
        remedy = f"The review of the data suspects {', '.join(leaks)}: preprocess with {typed('--ignore', *leaks)}"
    elif importance:
        remedy = f"The model leans most on {next(iter(importance))}: if that is one, preprocess with --ignore"
    else:
        remedy = "Look for one, and preprocess with --ignore"
    return (
        f"The {split} AUC is {judged[split]['auc']:.4f}. So near 1, the label has usually leaked, through a column "
        f"that is filled in after the outcome or through rows that are also in training. {remedy}."
    )
