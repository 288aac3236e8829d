"""The model that a worker serves, and `--watch`, which swaps a new one in only if it can take over."""

import gc
import hashlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.console import Console, printable
from dlrm_pipeline.base.files import crc32_of, files_below
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.join_specs import JoinSpec
from dlrm_pipeline.reading.inputs import named_files
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.server.prometheus import Metrics
from dlrm_pipeline.server.protocol import PredictRequest, RequestError, parse_request, response_body
from dlrm_pipeline.storage.export_folder import EXPORT
from dlrm_pipeline.storage.folder import Folder
from dlrm_pipeline.storage.run_records import RUN

_LARGEST_COPIED_BYTES = 1 << 30


@dataclass(frozen=True)
class ServedModel:
    scorer: Scorer
    version: str
    """A digest of the folder's marker and of any tables that replace its own, so copies have the same version."""

    @property
    def labels(self) -> tuple[str, float | None]:
        """What the metrics say of the model: its version, and the time of the latest event that it holds."""
        return self.version, self.scorer.encoder.latest_event

    def empty_request(self) -> PredictRequest:
        """One row with no value in any column."""
        return PredictRequest([dict.fromkeys(self.scorer.required_columns)])

    def check(self, request: PredictRequest) -> None:
        outputs = self.scorer.score_request(*request)[0]
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise PipelineError("The model gives scores that are not numbers. Train it again.")

    def describe(self) -> dict[str, Any]:
        columns, required = self.scorer.encoder.schema.inputs, self.scorer.required_columns
        return {
            "version": self.version,
            "columns": [{"name": one.name, "role": one.role, "required": one.name in required} for one in columns],
            "outputs": list(self.scorer.output_names),
        }


@dataclass(frozen=True)
class ModelSource:
    """Where the served model comes from."""

    path: Path
    joins: tuple[JoinSpec, ...]

    def load(self, finished_only: bool = False) -> ServedModel:
        load_scorer(self.path)  # A path that holds no model is reported before anything is copied.
        form: Any = EXPORT if EXPORT.holds(self.path) else RUN
        if finished_only and not Folder(form, self.path).content.get("finished", True):
            raise PipelineError(f"{self.path} is still being trained.")
        with _private_copy(self.path.resolve()) as copy:
            scorer = load_scorer(copy, threads=1, join=self.joins or None)
            scorer.warm()
            checksums = [crc32_of(path) for path in self._table_files()]
            digest = hashlib.sha256((copy / form.marker).read_bytes() + repr(checksums).encode())
        model = ServedModel(scorer, digest.hexdigest()[:12])
        model.check(model.empty_request())
        return model

    def state(self) -> tuple[object, ...]:
        """Changes when any file does, or when the path is a link that now leads elsewhere."""
        with suppress(OSError, RuntimeError, PipelineError):
            folder = self.path.resolve()
            paths = [*(folder / name for name in files_below(folder)), *self._table_files()]
            return folder, *((status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, paths))
        return ()

    def _table_files(self) -> list[Path]:
        return [path for join in self.joins for path in named_files(join.table)]


@contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    """Tables are mapped from their files, so a `cp` over the folder would change or crash a model that is in use.

    A mapping outlives the removal of its file. A large model is not copied: our own commands replace files by renaming.
    """
    names = files_below(path)
    size = sum((path / name).stat().st_size for name in names if (path / name).exists())
    if size > min(_LARGEST_COPIED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dlrm-pipeline-") as folder:
        copy = Path(folder).resolve()
        for name in (name for name in names if (path / name).is_file()):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path / name, copy / name)
        try:
            yield copy
        except PipelineError as error:
            raise PipelineError(str(error).replace(str(copy), str(path))) from error


class Service:
    def __init__(self, model: ServedModel, metrics: Metrics, max_rows: int) -> None:
        self.metrics, self.max_rows = metrics, max_rows
        self.serve(model)
        self.latest_request: PredictRequest | None = None
        """The latest request that was scored. A new model must be able to score it."""

    def serve(self, model: ServedModel) -> None:
        self.model = model
        self.refusal: str | None = None
        """Why the model that is now in the watched folder is not being served."""
        nothing, scorer = np.zeros(len(model.scorer.feature_names), np.int64), model.scorer
        self.metrics.count_rows(dict.fromkeys(scorer.output_names, np.empty(0)), scorer.feature_names, nothing, nothing)

    def predict(self, body: bytes) -> tuple[bytes, str]:
        """The response's body, and the version that scored it."""
        request = parse_request(body, self.max_rows)
        model = self.model  # Read once, so that a swap cannot divide a request between two models.
        try:
            outputs, missing, unseen = model.scorer.score_request(*request)
        except PipelineError as error:
            raise RequestError(400, str(error)) from error
        response = response_body(outputs)
        if request.instances:
            self.latest_request = request
            self.metrics.count_rows(outputs, model.scorer.feature_names, missing, unseen)
        return response, model.version


_SECONDS_BETWEEN_LOOKS = 0.25


class Watcher:
    def __init__(self, source: ModelSource, loaded_state: object, service: Service, console: Console) -> None:
        self.source, self.service, self.console = source, service, console
        self._tried = self._seen = loaded_state
        self._candidate: ServedModel | None = None
        """A sound model that could not score the callers' rows. It is tried again, since they may add a column."""
        self._refusal = ""

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                self._look()
            except Exception as error:  # Whatever is wrong with the new model, the old one must go on serving.
                self._refuse(str(error) if isinstance(error, PipelineError) else repr(error))

    def _look(self) -> None:
        before, self._seen = self._seen, self.source.state()
        if self._seen == before and self._seen != self._tried:  # Files that are still changing are left alone.
            self._tried, self._candidate, self._refusal = self._seen, None, ""
            self._candidate = self.source.load(finished_only=True)
        if self._candidate is not None:
            self._check_can_take_over(self._candidate)
            self._swap(self._candidate)
            self._candidate = None
            gc.collect()  # A model holds reference cycles, and little else here would start a collection.

    def _check_can_take_over(self, candidate: ServedModel) -> None:
        old = self.service.model
        if candidate.scorer.output_names != old.scorer.output_names:
            self._candidate = None
            raise PipelineError(
                f"It predicts {listing(candidate.scorer.output_names)}, and callers expect "
                f"{listing(old.scorer.output_names)}. Restart the server to change that."
            )
        request = self.service.latest_request or old.empty_request()
        for name, enricher in candidate.scorer.encoder.enrichers.items():
            if name in old.scorer.encoder.enrichers:
                enricher.check_in_place_of(
                    old.scorer.encoder.enrichers[name], [*request.instances, request.context or {}]
                )
        try:
            candidate.check(request)
        except PipelineError as error:
            raise PipelineError(f"It is swapped in once it can score the latest request: {error}") from error

    def _swap(self, candidate: ServedModel) -> None:
        is_new = candidate.version != self.service.model.version
        self.service.serve(candidate)
        if is_new:
            self.service.metrics.count_swap("done")
            self.console.say(f"Now serving version {candidate.version}.")

    def _refuse(self, reason: str) -> None:
        self.service.refusal = reason
        if not self._refusal:
            self.service.metrics.count_swap("refused")
            # Python shows a repeated warning only once, and each refusal belongs in the log.
            kept = f"Version {self.service.model.version} goes on serving, and not the new model in {self.source.path}"
            print(printable(f"warning: {kept}. {reason}"), file=sys.stderr, flush=True)
        self._refusal = reason
