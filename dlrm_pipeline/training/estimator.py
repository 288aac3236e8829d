"""Pickles of format version 1 name this module, so it must stay. The class is in `interop/estimator.py`."""

from typing import Any

import dlrm_pipeline


def __getattr__(name: str) -> Any:
    if name != "DLRMClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return dlrm_pipeline.DLRMClassifier
