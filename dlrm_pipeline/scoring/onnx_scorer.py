"""An export folder, scored with ONNX Runtime or, for requests, with its compiled model. Nothing here imports torch."""

import ctypes
import os
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.backends.cpu.compiled_model import VERSION, CompiledModel
from dlrm_pipeline.backends.cpu.weights_file import TableRows, read_weights
from dlrm_pipeline.base.arrays import Arrays, count_rows
from dlrm_pipeline.base.process import available_cores, cpu_quota
from dlrm_pipeline.errors import import_extra
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.encoder_files import open_encoder
from dlrm_pipeline.storage.export_folder import EXPORT, MODEL_FILE, TABLES_FILE, WEIGHTS_FILE
from dlrm_pipeline.storage.folder import Folder

_SLICE_ROWS = 1024


def import_onnx_runtime() -> Any:
    # With its telemetry thread running, any forked child of this process would hang when it exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx")


class Export(Scorer):
    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.path, self.folder = path, Folder(EXPORT, path)
        super().__init__(open_encoder(self.folder), threads)
        self.folder.check(MODEL_FILE)  # Requests may never read it, and other runtimes will.
        self._id_counts = np.array(self.encoder.schema.per_slot(self.encoder.table_sizes), np.int64)
        self._sessions: dict[int, Any] = {}

    @property
    def record(self) -> dict[str, Any]:
        """The content of export.json."""
        return dict(self.folder.content)

    @property
    def session(self) -> Any:
        """Made on first use. A session's threads do not survive a fork, so each process has its own."""
        if os.getpid() not in self._sessions:
            for inherited in self._sessions.values():  # Freeing one would wait for its threads for ever.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
            runtime, _ = import_onnx_runtime(), self._table_bytes
            options = runtime.SessionOptions()
            options.intra_op_num_threads = self.threads or (available_cores() if cpu_quota() else 0)
            # ONNX Runtime's errors share no narrower base class.
            with self.folder.reading(MODEL_FILE, (Exception,)) as path:
                session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            self._sessions[os.getpid()] = session
        return self._sessions[os.getpid()]

    def current_path(self) -> Path:
        """The folder's absolute path. Raises if it no longer holds this export."""
        return self.folder.current().path

    @cached_property
    def _table_bytes(self) -> np.ndarray:
        """The file of the tables, checked and mapped."""
        with self.folder.reading(TABLES_FILE) as path:
            if (size := path.stat().st_size) != self.folder.record.table_bytes:
                raise ValueError(f"it has {size:,} of {self.folder.record.table_bytes:,} bytes")
            return np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)

    def compiled_model(self) -> CompiledModel | None:
        return self._compiled

    @cached_property
    def _compiled(self) -> CompiledModel | None:
        if WEIGHTS_FILE not in self.folder.files:
            return None
        stored = [TableRows(*table.arrays(self._table_bytes)) for table in self.folder.record.layout]
        with self.folder.reading(WEIGHTS_FILE, (zipfile.BadZipFile, KeyError)) as path:
            weights = read_weights(path)
            return CompiledModel(self.encoder.schema, weights, stored) if weights["version"] == VERSION else None

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        scores, session = np.empty((count_rows(arrays), len(self.output_names)), np.float32), self.session
        for start in range(0, len(scores), _SLICE_ROWS):
            inputs = {name: arrays[name][start : start + _SLICE_ROWS] for name in self.encoder.schema.input_arrays}
            inputs["sparse"] = migrations.ids_in_range(inputs["sparse"].astype(np.int64), self._id_counts)
            scores[start : start + _SLICE_ROWS] = np.column_stack(session.run(None, inputs))
        return scores

    def __repr__(self) -> str:
        return f"Export({str(self.path)!r}: {self.folder.record.tables} tables)"
