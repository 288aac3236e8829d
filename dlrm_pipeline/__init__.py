"""From a raw click log to a trained click-through-rate model. Only `__all__` is public."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each name's module. Names load on first use: torch and scikit-learn each take over a second to import.
_MODULES = {
    "Batch": "loading.collate",
    "DLRM": "interop.own_loop",
    "DLRMClassifier": "interop.estimator",
    "PipelineError": "errors",
    "PipelineWarning": "errors",
    "StreamingDataset": "scoring.streaming",
    "backtest": "backtesting.backtest",
    "calibrate": "evaluation.calibrate",
    "check": "evaluation.check",
    "collate": "loading.collate",
    "collate_lengths": "loading.collate",
    "collate_offsets": "loading.collate",
    "collate_outcomes": "loading.collate",
    "compare": "evaluation.compare",
    "cycle": "loading.loader",
    "embeddings": "scoring.embeddings",
    "evaluate": "evaluation.evaluate",
    "explain": "evaluation.explain",
    "export": "scoring.exporting.export",
    "generate": "generating.criteo",
    "import_checkpoint": "interop.reference_checkpoint",
    "load": "scoring.load",
    "make_loader": "loading.loader",
    "open_data": "storage.dataset",
    "predict": "scoring.predict",
    "preprocess": "jobs.preprocess",
    "recommend": "features.retrieval.recommend",
    "refresh": "scoring.refresh",
    "serve": "server.serve",
    "train": "jobs.train",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
