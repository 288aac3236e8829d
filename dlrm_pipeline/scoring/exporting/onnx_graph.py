"""A model as an ONNX graph, with its tables in a file beside it, since a graph is limited to 2 GB."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset18
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import Arrays, take_rows, write_at
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors, to_tensors
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.model.tables import Lookup, TableGroup
from dlrm_pipeline.storage.export_folder import MODEL_FILE, TABLES_FILE, StoredTable

_OPSET = 18
_CHUNK_ROWS = 1 << 16
_ALIGNMENT = 64


class _GivenTables(Lookup):
    """Looks up in tensors that are not the model's: each group's table, or that as int8 rows and their scales."""

    def __init__(self, groups: Sequence[TableGroup], tables: list[list[Tensor]]) -> None:
        super().__init__(groups)
        self.tables = tables

    def __call__(self, indices: Tensor) -> list[Tensor]:
        return [_gather(group.rows(indices), parts) for group, parts in zip(self.groups, self.tables, strict=True)]


def _gather(rows: Tensor, parts: list[Tensor]) -> Tensor:
    values, *scales = (nn.functional.embedding(rows, part).float() for part in parts)
    return values * scales[0] if scales else values


class ExportModule(nn.Module):
    """A model whose tables are arguments, so that the exporter never sees or copies them."""

    def __init__(self, model: ClickModel, int8: bool) -> None:
        super().__init__()
        self.unregistered = (model,)  # In a tuple it is no submodule, so its tables are not parameters of this one.
        self.layers = nn.ModuleList(dict.fromkeys(_without_tables(model)))
        groups = [group for network in model.networks for group in network.embeddings.groups]
        self.names = {group: _table_names(number)[: 1 + int8] for number, group in enumerate(groups)}
        self.tables: dict[str, Tensor] = {}
        for group, names in self.names.items():
            self.tables |= zip(
                names, _quantized(group.weight.detach()) if int8 else [group.weight.detach()], strict=True
            )

    def forward(self, inputs: Tensors, tables: Tensors) -> tuple[Tensor, ...]:
        """A prediction [B] for each outcome."""
        model = self.unregistered[0]
        return model.predictions(model.logits_with(inputs, self._lookups(tables))).unbind(1)

    def score_outcomes(self, arrays: Arrays) -> np.ndarray:
        return inference.predictions(self.unregistered[0], arrays, self._lookups(self.tables))

    def _lookups(self, tables: Tensors) -> list[Lookup]:
        groups = [network.embeddings.groups for network in self.unregistered[0].networks]
        return [_GivenTables(own, [[tables[name] for name in self.names[group]] for group in own]) for own in groups]


def _without_tables(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of a module that hold no table."""
    if not any(isinstance(part, TableGroup) for part in module.modules()):
        yield module
    elif not isinstance(module, TableGroup):
        for child in module.children():
            yield from _without_tables(child)


def _table_names(number: int) -> tuple[str, str]:
    name = f"table_{number + 1}" if number else "table"
    return name, f"{name}_scales"


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as 8-bit integers, and its scale."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for rows, rounded, scale in zip(*(tensor.split(_CHUNK_ROWS) for tensor in (weight, integers, scales)), strict=True):
        scale.copy_(rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127)
        rounded.copy_((rows / scale).round())
    return integers, scales


def write_model(module: ExportModule, example: Arrays, output_names: Sequence[str], folder: Path) -> list[StoredTable]:
    """`example` holds some rows of the model's input arrays. Returns where each group of tables was put."""
    model, offset = _traced(module, to_tensors(take_rows(example, slice(3)))), 0
    offsets = {}
    (folder / TABLES_FILE).touch()
    del model.graph.input[len(example) :]
    for name, table in module.tables.items():
        array, offsets[name] = table.numpy(), offset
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
    _name_outputs(model.graph, output_names)
    for node in model.graph.node:
        del node.metadata_props[:]  # They hold stack traces, with paths of the exporting machine.
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    return [
        StoredTable(names[0], len(group.weight), group.weight.shape[1], *(offsets[name] for name in names))
        for group, names in module.names.items()
    ]


def _name_outputs(graph: Any, names: Sequence[str]) -> None:
    """An outcome may have the name of a value inside the graph, such as `view`. That value is renamed."""
    renamed = {name: f"inner/{name}" for name in names}
    renamed |= {output.name: name for output, name in zip(graph.output, names, strict=True)}
    for value in (*graph.output, *graph.initializer, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for values in (values for node in graph.node for values in (node.input, node.output)):
        values[:] = [renamed.get(name, name) for name in values]


def _squeeze(values: Any, dim: int) -> Any:
    """torch leaves a dimension alone unless its size is 1, as with the logits of several outcomes. ONNX would fail."""
    axes: Any = [dim]
    return opset18.Squeeze(values, axes) if values.shape[dim] == 1 else opset18.Identity(values)


def _traced(module: ExportModule, example: Tensors) -> Any:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                kwargs={"inputs": example, "tables": module.tables},
                input_names=[*example, *module.tables],
                opset_version=_OPSET,
                dynamo=True,
                custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
                verbose=False,
                dynamic_shapes={
                    "inputs": {name: {0: "batch"} for name in example},
                    "tables": dict.fromkeys(module.tables),
                },
            )
    except torch.onnx.OnnxExporterError as error:
        raise PipelineError(
            f"torch cannot write this model as ONNX: {str(error.__cause__ or error).splitlines()[0]}. If it has a "
            "module of your own, use operations that torch.onnx supports."
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto
