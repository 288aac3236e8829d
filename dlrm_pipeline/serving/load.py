"""`load`: open a run or an export, importing only what that one needs."""

from pathlib import Path
from typing import Any

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.serving.onnx_scorer import EXPORT, Export
from dlrm_pipeline.serving.scorer import Scorer
from dlrm_pipeline.storage.run import RUN


def load(path: Any, *, gpu: bool = False, interaction: Any = None) -> Any:
    """Open a run folder or an export. A run with a custom interaction needs that module again."""
    if isinstance(path, Scorer):
        if not gpu and interaction is None:
            return path
        path, interaction = path.path, interaction or getattr(path, "_interaction", None)
    if (Path(path) / EXPORT.marker).exists():
        if gpu or interaction is not None:
            raise PipelineError(f"{path} is an export, which scores on the CPU as it is. For --gpu, give the run.")
        return Export(Path(path))
    RUN.read(Path(path))  # A wrong path is reported before torch is imported.
    from dlrm_pipeline.serving.run import Run

    return Run(Path(path), gpu, interaction)
