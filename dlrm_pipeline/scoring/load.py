"""`load`: open a run or an export, importing only what that one needs."""

import sys
from typing import Any

from dlrm_pipeline import registry
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.user_code import UserCode
from dlrm_pipeline.scoring.onnx_scorer import Export
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.encoder_files import open_encoder
from dlrm_pipeline.storage.export_folder import EXPORT, MODEL_FILE
from dlrm_pipeline.storage.folder import Folder, retry_if_replaced
from dlrm_pipeline.storage.run_records import RUN

# What torch.compile and data-parallel training put around a model.
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel")


def load(
    path: Any,
    *,
    gpu: bool = False,
    model: Any = None,
    interaction: Any = None,
    threads: int | None = None,
    join: Any = None,
) -> Any:
    """Open a model, and return an object whose `predict` scores raw rows.

    Args:
        path: A run, an export, the folder of either, or a `DLRM`.
        gpu: Whether a run scores on a GPU.
        model: The class of your own that the run was trained with, if any.
        interaction: Likewise, its interaction.
        threads: The most threads that one call may use.
        join: Side tables to use in place of the saved ones, as in `"items.csv:item_id"`.

    Example:
        >>> dp.load("runs/first").predict("today.csv").dtype
        dtype('float32')
    """
    code = {name: given for name, given in (("model", model), ("interaction", interaction)) if given is not None}
    scorer = _open(path, gpu, code, threads)
    return scorer.with_joins(join) if join else scorer


def load_scorer(path: Any, gpu: bool = False, **keywords: Any) -> Any:
    """As `load`, for the commands that need a prediction for each row."""
    if not isinstance(model := load(path, gpu=gpu, **keywords), Scorer):
        raise PipelineError(model.refusal)
    return model


def _open(path: Any, gpu: bool, code: UserCode, threads: int | None) -> Any:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise PipelineError(f"threads must be a whole number of at least 1, not {threads!r}.")
    if isinstance(path, Scorer) and not gpu and not code and threads in (None, path.threads):
        return path
    if "torch" in sys.modules and isinstance(path, sys.modules["torch"].nn.Module):
        return _in_memory(path, gpu, threads)
    code = code or getattr(path, "code", {})
    path = as_path(path.current_path() if hasattr(path, "current_path") else path, "The model")
    if EXPORT.holds(path) or (path / EXPORT.marker).exists() or (not RUN.holds(path) and (path / MODEL_FILE).exists()):
        if gpu or code:
            raise PipelineError(f"{path} is an export, which scores on the CPU as it is. For --gpu, give the run.")
        return retry_if_replaced(lambda: Export(path, threads))
    task = retry_if_replaced(lambda: open_encoder(Folder(RUN, path))).schema.task
    return registry.find(task.run)(path, gpu, code, threads)


def _in_memory(model: Any, gpu: bool, threads: int | None) -> Scorer:
    from dlrm_pipeline.model.network import ClickModel
    from dlrm_pipeline.scoring.run import InMemoryModel

    if type(model).__name__ in _WRAPPERS:
        model = next((module for module in model.modules() if isinstance(module, ClickModel)), model)
    if not isinstance(model, ClickModel):
        raise PipelineError(f"This takes a DLRM, a run or an export, not a {type(model).__name__}.")
    if gpu and model.device.type == "cpu":
        raise PipelineError(
            "A model in memory is scored where it is. Move it with model.cuda(), or leave out gpu=True."
        )
    return InMemoryModel(model, threads)
