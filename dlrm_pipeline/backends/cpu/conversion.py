"""A torch model as the plain arrays that the kernels read."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from torch import nn

from dlrm_pipeline.backends.cpu.compiled_model import VERSION, CompiledModel
from dlrm_pipeline.backends.cpu.shared_weights import (
    arrays_of,
    numeric_weights,
    numpy_view,
    statistics_weights,
    target_weights,
)
from dlrm_pipeline.backends.cpu.weights_file import TableRows, Weights
from dlrm_pipeline.backends.ported import has_only, is_built_in_dlrm
from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.features.histories.column import HistoryFeatures, histories_of
from dlrm_pipeline.features.vectors.projection import Projection
from dlrm_pipeline.model.architecture import Table
from dlrm_pipeline.model.bodies.dlrm import Cross, Dot
from dlrm_pipeline.model.constants import CLIP_DEVIATIONS, GAIN
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.model.network import ClickModel, Network


def can_compile(model: ClickModel) -> bool:
    parts = "projections", "widening", "quotients", "histories", "statistics"
    return all(is_built_in_dlrm(network) and has_only(network, parts) for network in model.networks)


def compile_model(model: ClickModel) -> CompiledModel | None:
    """The result reads the model's own tables. A model that the kernels cannot compute gives None."""
    if not can_compile(model):
        return None
    stored = [TableRows(numpy_view(group.weight)) for network in model.networks for group in network.embeddings.groups]
    return CompiledModel(model.encoder.schema, model_weights(model), stored)


def model_weights(model: ClickModel) -> Weights:
    """Each table is given by the number of its group, counted through the networks, and its first row in that."""
    groups = count()

    weights = {"version": VERSION, "networks": _numbered(_network(one, groups) for one in model.networks)}
    if statistics := next(
        (one.part("statistics") for one in model.networks if one.part("statistics") is not None), None
    ):
        weights["statistics"] = statistics_weights(statistics)
    if (blanking := model.networks[0].part("blanking")) is not None:
        weights["hidden"] = arrays_of(blanking, "dense", "sparse")
    if model.calibration is not None:
        weights["calibration"] = arrays_of(model.calibration, "slopes", "shifts")
    return weights


def _numbered(parts: Iterable[Weights]) -> Weights:
    return {str(number): part for number, part in enumerate(parts)}


def _network(network: Network, group_numbers: Iterator[int]) -> Weights:
    architecture = network.architecture
    places = {
        table: {"stored": number, "first": span.start, "rows": table.rows}
        for group, number in zip(network.embeddings.groups, group_numbers, strict=False)
        for table, span in group.spans.items()
    }
    tables = [table for table in architecture.tables if table.kind != "remainder"]
    table_of = {slot: number for number, table in enumerate(tables) for slot in table.slots}
    features = [
        (vector, table_of[one.start], one.start, one.length) for vector, one in enumerate(architecture.pooled_features)
    ]
    attentions = network.part("histories").attentions if network.part("histories") else ()
    weights = {
        "width": architecture.recipe.embedding_dim,
        "numbers": numeric_weights(network.numeric),
        "reads_statistics": network.part("statistics") is not None,
        "projections": _numbered(map(_projection, network.part("projections") or ())),
        "tables": _numbered(_table(network, table, places) for table in tables),
        "features": _lists(features),
        "buckets": _lists([(column, len(tables) - 1, column, 1) for column in range(architecture.bucketed)]),
        "histories": _numbered(
            _history(*pair, table_of) for pair in zip(histories_of(architecture.schema), attentions, strict=True)
        ),
        "body": _body(network.body),
        "amounts": target_weights(network),
    }
    return weights | ({"bottom": _mlp(network.bottom)} if network.bottom else {})


def _lists(rows: Sequence[tuple[int, int, int, int]]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, 4)


def _table(network: Network, table: Table, places: dict[Table, Weights]) -> Weights:
    architecture, weights = network.architecture, {"place": places[table], "ids": table.rows, "wraps": False}
    if table.kind == "buckets":
        return weights
    feature = next(index for index, one in enumerate(architecture.schema.features) if one.start == table.slots[0])
    weights |= {"ids": architecture.kept_ids[feature], "wraps": bool(architecture.encoder.hash_size)}
    if architecture.frequent_ids is not None and not architecture.frequent_ids[feature].all():
        weights["has_row"] = architecture.frequent_ids[feature]
    if network.part("widening") and table in network.part("widening").matrix_of:
        weights["projection"] = numpy_view(network.part("widening").matrices[network.part("widening").matrix_of[table]])
    if table.kind == "quotient":
        weights["remainders"] = places[architecture.tables_of(table.feature)[1]]
    return weights


def _projection(projection: Any) -> Weights:
    assert isinstance(projection, Projection)
    layers = _numbered([_linear(projection.linear)])
    return arrays_of(projection, "mean", "scale") | {"layers": layers, "limit": CLIP_DEVIATIONS}


def _history(column: HistoryFeatures, attention: Any, table_of: dict[int, int]) -> Weights:
    def item_list(item: int, feature: Feature) -> tuple[int, int, int, int]:
        length = feature.length // column.items.length
        return item, table_of[feature.start], feature.start + item * length, length

    of_items = (column.items, *(pair[0] for pair in column.attributes))
    of_candidate = (column.candidate, *(pair[1] for pair in column.attributes))
    return {
        "candidate": _lists([(0, table_of[one.start], one.start, one.length) for one in of_candidate]),
        "items": _lists([item_list(item, feature) for item in range(column.items.length) for feature in of_items]),
        "by_age": numpy_view(attention.usual_recency + GAIN * (attention.recency - attention.no_item)),
        "sharpness": 1 + GAIN * attention.sharpness.item(),
        "match_weights": numpy_view(1 + GAIN * attention.match_weights),
    }


def _body(body: Any) -> Weights:
    weights: Weights = {"top": _mlp(body.top)}
    if isinstance(body.interaction, Dot):
        weights["passed"] = body.interaction.passed
    elif isinstance(body.interaction, Cross):
        layers: Any = body.interaction.layers
        weights["cross"] = _numbered(_numbered(map(_linear, layer)) for layer in layers)
    return weights


def _mlp(mlp: MLP) -> Weights:
    last, norms = len(mlp.layers) - 1, dict(enumerate(mlp.norms))
    return _numbered(
        _linear(layer, number < last or mlp.relu_last, norms.get(number)) for number, layer in enumerate(mlp.layers)
    )


def _linear(layer: nn.Linear, relu: bool = False, norm: Any = None) -> Weights:
    """A batch norm is folded into the layer."""
    weight = layer.weight.T
    bias = weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    if norm is not None:
        factors = norm.weight / (norm.running_var + norm.eps).sqrt()
        weight, bias = weight * factors, (bias - norm.running_mean) * factors + norm.bias
    return {"weight": numpy_view(weight), "bias": numpy_view(bias), "relu": relu}
