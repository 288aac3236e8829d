"""A model as an ONNX graph, with its tables in a file beside it, since a graph itself ends at 2 GB."""

import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import write_at
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.serving.onnx_scorer import MODEL_FILE, TABLES_FILE

_OPSET = 18
_ROWS_AT_ONCE = 1 << 16
_ALIGNMENT = 64


class Standalone(nn.Module):
    """A model whose tables are arguments, so that the exporter never sees or copies them."""

    def __init__(self, model: Network, int8: bool) -> None:
        super().__init__()
        if any(parameter.is_cuda for parameter in model.parameters()):
            raise PipelineError("Exporting runs on the CPU. Pass the run's folder, or load it without gpu=True.")
        self.hidden = (model,)  # In a tuple it is no submodule, so its tables are no parameters of this one.
        self.layers = nn.ModuleList(
            part for part in (model.numeric, model.bottom, model.interaction, model.top) if part
        )
        weights = [group.weight.detach() for group in model.embeddings.groups]
        self.tables = [part for weight in weights for part in (_quantized(weight) if int8 else (weight,))]
        self.int8 = int8

    def forward(self, dense: Tensor, sparse: Tensor, tables: list[Tensor]) -> Tensor:
        return self.logits(dense, sparse, tables).sigmoid()

    def logits(self, dense: Tensor, sparse: Tensor, tables: list[Tensor]) -> Tensor:
        model, found = self.hidden[0], []
        for group in model.embeddings.groups:  # On one CPU there is at most one.
            rows = group.rows(model.row_numbers(dense, sparse))
            parts = [nn.functional.embedding(rows, table).float() for table in tables]
            found.append(parts[0] * parts[1] if self.int8 else parts[0])
        return model.head(dense, sparse, found)

    def probabilities(self, dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        return inference.probabilities(partial(self.logits, tables=self.tables), torch.device("cpu"), dense, sparse)


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as 8-bit integers, and its scale."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for rows, own, scale in zip(*(tensor.split(_ROWS_AT_ONCE) for tensor in (weight, integers, scales)), strict=True):
        scale.copy_(rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127)
        own.copy_((rows / scale).round())
    return integers, scales


def write_model(standalone: Standalone, folder: Path) -> None:
    names = ["table", "table_scales"][: len(standalone.tables)]
    model, offset = _traced(standalone, names), 0
    (folder / TABLES_FILE).touch()
    del model.graph.input[2:]
    for name, table in zip(names, standalone.tables, strict=True):
        array = table.numpy()
        write_at(folder / TABLES_FILE, offset, [array])
        tensor = model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in {"location": TABLES_FILE, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold stack traces, with paths of the exporting machine.
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())


def _traced(standalone: Standalone, table_names: list[str]) -> Any:
    network = standalone.hidden[0]
    schema, batch = network.architecture.schema, {0: "batch"}
    example = torch.zeros(3, len(schema.dense)), torch.zeros(3, schema.slot_count, dtype=torch.int64)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    network.use_fast_paths(False)
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                standalone.eval(),
                (*example, standalone.tables),
                input_names=["dense", "sparse", *table_names],
                output_names=["probability"],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
                dynamic_shapes=(batch, batch, [None] * len(table_names)),
            )
    except torch.onnx.OnnxExporterError as error:
        raise PipelineError(
            f"torch cannot write this model as ONNX: {str(error.__cause__ or error).splitlines()[0]}. If it has a "
            "custom interaction, use operations that torch.onnx supports."
        ) from error
    finally:
        logger.setLevel(level)
        network.use_fast_paths(True)
    assert program is not None
    return program.model_proto
