"""A model that is ready to serve: loaded, warm and checked, and no longer in need of its folder."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.files import files_below
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.serving.load import load
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.serving.server.protocol import PredictRequest
from dlrm_pipeline.storage.export import EXPORT
from dlrm_pipeline.storage.folder import Folder
from dlrm_pipeline.storage.run_records import RUN

_LARGEST_COPIED_BYTES = 1 << 30


@dataclass(frozen=True)
class ServedModel:
    scorer: Scorer
    version: str
    """A digest of the folder's marker, so that copies of one model have the same version."""

    @classmethod
    def load(cls, path: Path, finished_only: bool = False) -> "ServedModel":
        load(path)  # A path that holds no model is reported before anything is copied.
        with _private_copy(path.resolve()) as copy:
            form: Any = EXPORT if EXPORT.holds(copy) else RUN
            if finished_only and not Folder(form, copy).content.get("finished", True):
                raise PipelineError(f"{path} is still being trained.")
            scorer = load(copy)
            scorer.warm()
            model = cls(scorer, hashlib.sha256((copy / form.marker).read_bytes()).hexdigest()[:12])
        model.check(model.empty_request())
        return model

    def empty_request(self) -> PredictRequest:
        """One row with every column and no value."""
        return PredictRequest([dict.fromkeys(column.name for column in self.scorer.encoder.schema.inputs)])

    def check(self, request: PredictRequest) -> None:
        outputs = self.scorer.score_request(*request)[0]
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise PipelineError("The model gives scores that are not numbers. Train it again.")

    def describe(self) -> dict[str, Any]:
        columns = self.scorer.encoder.schema.inputs
        return {
            "version": self.version,
            "columns": [{"name": column.name, "role": column.role} for column in columns],
            "outputs": list(self.scorer.output_names),
        }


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
