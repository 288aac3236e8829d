"""An export folder, scored with ONNX Runtime. Nothing here imports torch."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.files import FolderFormat
from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.serving.scorer import Scorer

MODEL_FILE, TABLES_FILE, SAMPLE_ROWS_FILE, SAMPLE_ARRAYS_FILE = ("model.onnx", "tables.bin", "sample.csv", "sample.npz")
EXPORT = FolderFormat(
    "export",
    "export.json",
    version=1,
    entries=(encoder.FOLDER, MODEL_FILE, TABLES_FILE, SAMPLE_ROWS_FILE, SAMPLE_ARRAYS_FILE),
    remedy="Name a folder that export wrote.",
)
_SLICE_ROWS = 1024


class Export(Scorer):
    def __init__(self, path: Path) -> None:
        self.record = EXPORT.read(path)
        super().__init__(path)

    @cached_property
    def session(self) -> Any:
        runtime, model = import_extra("onnxruntime", "onnx"), self.encoder.folder.parent / MODEL_FILE
        try:
            return runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise PipelineError(f"Cannot load {model}: {error} Copy the folder again, or export anew.") from error

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        scores = np.empty(len(dense), np.float32)
        for start in range(0, len(dense), _SLICE_ROWS):
            part = slice(start, start + _SLICE_ROWS)
            inputs = {"dense": dense[part].astype(np.float32), "sparse": sparse[part].astype(np.int64)}
            scores[part] = self.session.run(None, inputs)[0]
        return scores

    def __repr__(self) -> str:
        return f"Export({str(self.path)!r}: {self.record['tables']} tables)"
