"""`DLRMClassifier`: the pipeline as a scikit-learn estimator on DataFrames."""

import io
import shutil
import tarfile
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.preprocessing.pipeline import preprocess
from dlrm_pipeline.serving.run import Run
from dlrm_pipeline.training.train import train

_LABEL, _WEIGHT = "(label)", "(weight)"
_PREPROCESSING = ("dense", "categorical", "min_count", "hash_size", "seed")
_TRAINING = (
    "preset",
    "epochs",
    "batch_size",
    "embedding_dim",
    "interaction",
    "learning_rate",
    "table_learning_rate",
    "seed",
    "gpu",
)


class DLRMClassifier(ClassifierMixin, BaseEstimator):
    """A DLRM for two classes. Parameters are the options of `preprocess` and `train`; None is their default.

    `validation_fraction` of the rows, drawn at random, choose the best weights. `preprocess_options` and
    `train_options` are dicts of any other options. After `fit`, `run_` is the run, in a temporary folder.
    """

    def __init__(
        self,
        *,
        dense: Any = None,
        categorical: Any = None,
        min_count: int | None = None,
        hash_size: int | None = None,
        preset: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        embedding_dim: int | None = None,
        interaction: Any = None,
        learning_rate: float | None = None,
        table_learning_rate: float | None = None,
        validation_fraction: float = 0.1,
        seed: int = 0,
        gpu: bool = False,
        preprocess_options: dict[str, Any] | None = None,
        train_options: dict[str, Any] | None = None,
    ) -> None:
        self.dense, self.categorical, self.min_count, self.hash_size = (dense, categorical, min_count, hash_size)
        self.preset, self.epochs, self.batch_size, self.embedding_dim = (preset, epochs, batch_size, embedding_dim)
        self.interaction, self.learning_rate, self.table_learning_rate = (
            interaction,
            learning_rate,
            table_learning_rate,
        )
        self.validation_fraction, self.seed, self.gpu = validation_fraction, seed, gpu
        self.preprocess_options, self.train_options = preprocess_options, train_options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        frame, (classes, labels) = _frame(X), np.unique(np.asarray(y).ravel(), return_inverse=True)
        if len(classes) != 2 or len(labels) != len(frame):
            raise PipelineError(
                f"y must hold two classes and one value for each row. It has {len(classes)} and {len(labels):,}."
            )
        if not 0 <= self.validation_fraction < 1:
            raise PipelineError(f"validation_fraction must be at least 0 and below 1, not {self.validation_fraction}.")
        self.classes_, self.n_features_in_ = classes, frame.shape[1]
        self.feature_names_in_ = np.asarray(frame.columns, dtype=object)
        added = {_LABEL: labels} | ({} if sample_weight is None else {_WEIGHT: np.asarray(sample_weight)})
        held = round(self.validation_fraction * 10_000)
        settings = {
            "label": _LABEL,
            "weight": _WEIGHT if _WEIGHT in added else None,
            "split": f"{(10_000 - held) / 100}/{held / 100}/0",
            "split_by": "random" if held else "order",
        }
        folder = _temporary_folder()
        try:
            options = settings | self._options(_PREPROCESSING, self.preprocess_options)
            data = preprocess(frame.assign(**added), folder / "data", **options)
            run = train(data, folder / "run", **{"no_report": True} | self._options(_TRAINING, self.train_options))
        except BaseException:
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder / "data")
        self._adopt(run, folder)
        return self

    def _options(self, names: tuple[str, ...], others: dict[str, Any] | None) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names} | {"quiet": True} | (others or {})

    def _adopt(self, run: Run, folder: Path) -> None:
        self.run_ = run
        weakref.finalize(run, shutil.rmtree, folder, ignore_errors=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        clicks = self.run_.predict(_frame(X)).astype(np.float64)
        return np.column_stack([1 - clicks, clicks])

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A pickle carries the run's files, since their folder does not outlive this object."""
        state = dict(super().__getstate__())
        if "run_" in state:
            archive = io.BytesIO()
            with tarfile.open(fileobj=archive, mode="w") as files:
                files.add(self.run_.path, "run")
            state["run_"] = archive.getvalue()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))
        if "run_" in state:
            folder = _temporary_folder()
            with tarfile.open(fileobj=io.BytesIO(state["run_"])) as files:
                files.extractall(folder, filter="data")
            self._adopt(
                Run(folder / "run", interaction=self.interaction if callable(self.interaction) else None), folder
            )


def _temporary_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="dlrm-classifier-"))


def _frame(rows: Any) -> Any:
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows)
    return frame.rename(columns=lambda name: name if isinstance(name, str) else f"x{name}")
