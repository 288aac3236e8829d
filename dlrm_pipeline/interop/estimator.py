"""`DLRMClassifier`: the pipeline as a scikit-learn estimator on DataFrames."""

import io
import os
import shutil
import tarfile
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_array, check_is_fitted, column_or_1d

from dlrm_pipeline.base.files import files_below
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.jobs.preprocess import preprocess
from dlrm_pipeline.jobs.train import train
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.options.user_code import pop_user_code
from dlrm_pipeline.preprocessing.job import plan_job
from dlrm_pipeline.scoring.run import Run
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.run_records import RUN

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
    "trials",
    "members",
    "seed",
    "gpu",
)


class InvalidInput(PipelineError, ValueError):
    """scikit-learn's tools expect a ValueError for bad input."""


class _TorchRun(Run):
    """The kernels' last bit depends on a row's place in its batch, which scikit-learn's checks do not allow."""

    def compiled_model(self) -> None:
        return None


class DLRMClassifier(ClassifierMixin, BaseEstimator):
    """A DLRM for two classes. Parameters are the options of `preprocess` and `train`; None is their default.

    `validation_fraction` of the rows choose the best weights: the latest ones if there is a time column, and else
    random ones. `preprocess_options` and `train_options` are dicts of any other options. After `fit`, `run_` is the
    run, in a temporary folder.

    Example:
        >>> probabilities = dp.DLRMClassifier(trials=1, epochs=1).fit(features, clicked).predict_proba(features)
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
        trials: int | None = None,
        members: int | None = None,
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
        self.trials, self.members = trials, members
        self.preprocess_options, self.train_options = preprocess_options, train_options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        frame = self._as_frame(X, fitting=True)
        classes, labels = _two_classes(y, len(frame))
        if not 0 <= self.validation_fraction < 1:
            raise InvalidInput(f"validation_fraction must be at least 0 and below 1, not {self.validation_fraction}.")
        added = {_LABEL: labels} | ({} if sample_weight is None else {_WEIGHT: _weights(sample_weight, len(frame))})
        held_out, rows = round(self.validation_fraction * 10_000), frame.assign(**added)
        settings = {
            "label": _LABEL,
            "weight": _WEIGHT if _WEIGHT in added else None,
            "split": f"{(10_000 - held_out) / 100}/{held_out / 100}/0",
        }
        folder = _temporary_folder()
        try:
            options = settings | self._options(_PREPROCESSING, self.preprocess_options)
            if held_out and not options.get("split_by") and not _runs_in_time(rows, folder / "data", options):
                options["split_by"] = "random"
            data = preprocess(rows, folder / "data", **options | {"overwrite": True})
            training: dict[str, Any] = {"no_report": True} | self._options(_TRAINING, self.train_options)
            run = train(data, folder / "run", **training)
        except BaseException:
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder / "data")
        self.classes_ = classes
        self._own(_TorchRun(run.path, run.device.type != "cpu", run.code), folder)
        return self

    def _options(self, names: tuple[str, ...], others: dict[str, Any] | None) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names} | {"quiet": True} | (others or {})

    def _own(self, run: Run, folder: Path) -> None:
        # Loaded now, so that a forked child can score after its parent has removed the folder.
        _ = run.scoring_model
        run.encoder.load()
        self.run_ = run
        weakref.finalize(run, _remove_folder, folder, os.getpid())

    def _as_frame(self, X: Any, fitting: bool) -> Any:
        """Named columns are matched by name, in any order. Any other input is matched by position."""
        has_names = isinstance(X, pd.Series) or getattr(getattr(X, "dtype", None), "names", None)
        if has_names or type(X) is dict or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
            X = pd.DataFrame(X)
        elif not isinstance(X, pd.DataFrame) and hasattr(X, "__arrow_c_stream__"):  # A Polars frame or an Arrow table.
            X = pa.table(X).to_pandas(integer_object_nulls=True)  # As floats, large ids would be rounded.
        if not isinstance(X, pd.DataFrame):
            with _as_invalid_input():
                array = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
            X = pd.DataFrame(X if isinstance(X, list) else array)  # As one array, large ids beside floats are rounded.
        is_named = any(isinstance(name, str) for name in X.columns)
        frame = X.rename(columns=lambda name: name if isinstance(name, str) else f"x{name}")
        if fitting:
            with _as_invalid_input():
                check_array(np.empty(X.shape, bool), ensure_min_samples=2, estimator=self)
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
            if is_named:
                self.feature_names_in_ = np.asarray(frame.columns, dtype=object)
        if fitting or is_named:
            return frame
        if X.shape[1] != self.n_features_in_:
            raise InvalidInput(
                f"X has {X.shape[1]} features, but DLRMClassifier is expecting {self.n_features_in_} features as input."
            )
        names = [column.name for column in self.run_.encoder.schema.columns if column.name not in (_LABEL, _WEIGHT)]
        is_renumbered = not isinstance(X.columns, pd.RangeIndex) and set(frame.columns) == set(names)
        return frame if is_renumbered else frame.set_axis(names, axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "run_")
        frame = self._as_frame(X, fitting=False)
        known = {column.name for column in self.run_.encoder.schema.columns}
        if extra := [name for name in frame.columns if name not in known]:
            warn(f"X also has {listing(extra)}, which the estimator was not fitted on and does not use.")
        clicks = self.run_.predict(frame).astype(np.float64)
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
            archive, folder = io.BytesIO(), self.run_.current_path()
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name in files_below(folder):
                    entry = tarfile.TarInfo(f"run/{name}")  # With no owner or time, equal models pickle alike.
                    entry.size = (folder / name).stat().st_size
                    with (folder / name).open("rb") as file:
                        tar.addfile(entry, file)
            state["run_"] = archive.getvalue()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.estimator_state(state))
        if "run_" in state:
            folder = _temporary_folder()
            _extract_run(state["run_"], folder / "run")
            code = pop_user_code({"interaction": self.interaction} | (self.train_options or {}))
            self._own(_TorchRun(folder / "run", code=code), folder)


# Pickles then name the public path, which stays the same when this file moves.
DLRMClassifier.__module__ = "dlrm_pipeline"


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(str(error)) from error


def _runs_in_time(rows: Any, out: Path, options: dict[str, Any]) -> bool:
    """Whether a time column says when the rows happened. Only they can tell, so they are preprocessed twice."""
    with warnings.catch_warnings(action="ignore"):
        has_time_column = plan_job(rows, None, None, PreprocessOptions.parse(options)).time
        return bool(has_time_column and preprocess(rows, out, **options).record.cut.time)


def _two_classes(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    if y is None:
        raise InvalidInput("DLRMClassifier requires y to be passed, but the target y is None.")
    with _as_invalid_input():
        y = column_or_1d(y, warn=True)
        if pd.isna(y).any():
            raise ValueError(f"Input y contains NaN, first in row {pd.isna(y).argmax() + 1}. Label or drop such rows.")
        assert_all_finite(y, input_name="y")
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) > 2:
            check_classification_targets(y)
    if len(y) != rows:
        raise InvalidInput(f"y must hold one value for each of the {rows:,} rows, and it has {len(y):,}.")
    if len(classes) != 2:
        raise InvalidInput(
            f"Only binary classification is supported: y must hold two classes, not {len(classes)} class(es)."
        )
    return classes, labels


def _weights(sample_weight: Any, rows: int) -> np.ndarray:
    with _as_invalid_input():
        weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), (rows,)):
        raise InvalidInput(f"sample_weight must have the shape ({rows},), not {weights.shape}.")
    if not weights.any():
        raise InvalidInput("Every sample weight is zero. At least one must be above zero.")
    return np.broadcast_to(weights, rows)


def _temporary_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="dlrm-classifier-"))


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


def _extract_run(archive: bytes, folder: Path) -> None:
    """Unpack a pickled run. Only regular files with a run's own names are written, so none lands outside it."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for entry in tar:
            name = entry.name.removeprefix("run/")
            if entry.isfile() and (name == RUN.marker or RUN.file_names.fullmatch(name)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(archive[entry.offset_data : entry.offset_data + entry.size])
