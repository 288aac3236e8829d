"""A torch model to the weights of a `CompiledModel`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.model import history, outputs
from dlrm_pipeline.model.architecture import Table
from dlrm_pipeline.model.bodies.dlrm import DLRMBody
from dlrm_pipeline.model.bodies.interactions import Cross, Dot
from dlrm_pipeline.model.key_table import CODE_BITS, CODE_PRIME, KeyTable
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.model.network import ClickModel, Network
from dlrm_pipeline.model.numeric import CLIP_DEVIATIONS, NumericInput
from dlrm_pipeline.model.projections import Projection
from dlrm_pipeline.model.statistics.tables import PRIOR_ROWS, ClickStatistics
from dlrm_pipeline.options.recipe import CUSTOM
from dlrm_pipeline.schema import Feature, History
from dlrm_pipeline.serving.compiled.model import VERSION, CompiledModel
from dlrm_pipeline.serving.compiled.weights import TableRows, Weights

Locate = Callable[[Network, Table], tuple[int, int]]
"""Gives the number of the stored array that holds a table, and the table's first row in it."""
_CODES = {"code_bits": CODE_BITS, "code_prime": CODE_PRIME}


def can_compile(model: ClickModel) -> bool:
    """True for DLRMs that have a built-in interaction, and in which no user has put a layer of their own."""
    return all(map(_is_built_in_dlrm, model.networks))


def _is_built_in_dlrm(network: Network) -> bool:
    body, mlps = network.body, (network.bottom,) if network.bottom else ()
    if type(body) is not DLRMBody or network.architecture.recipe.interaction.startswith(CUSTOM):
        return False
    has_built_in_parts = type(body.interaction) in (Dot, Cross, nn.Flatten) and all(
        type(mlp) is MLP and all(type(layer) is nn.Linear for layer in mlp.layers) for mlp in (body.top, *mlps)
    )
    return has_built_in_parts and network.numeric.mean.dtype == torch.float32


def compile_model(model: ClickModel) -> CompiledModel:
    """The result reads the model's own tables."""
    stored, locate = grouped_tables(model)
    return CompiledModel(model.encoder.schema, model_weights(model, locate), stored)


def grouped_tables(model: ClickModel) -> tuple[list[TableRows], Locate]:
    """The model's own groups of tables, without a copy, in the order of its networks."""
    groups = [(network, group) for network in model.networks for group in network.embeddings.groups]
    places = {
        (network, table): (number, span.start)
        for number, (network, group) in enumerate(groups)
        for table, span in group.spans.items()
    }
    return [TableRows(_array(group.weight)) for _, group in groups], lambda *key: places[key]


def model_weights(model: ClickModel, locate: Locate) -> Weights:
    weights = {"version": VERSION, "networks": _numbered(_network(one, locate) for one in model.networks)}
    if statistics := next((one.statistics for one in model.networks if one.statistics is not None), None):
        weights["statistics"] = _statistics(statistics)
    if model.calibration is not None:
        weights["calibration"] = _arrays(model.calibration, "slopes", "shifts")
    return weights


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _arrays(module: nn.Module, *names: str) -> Weights:
    return {name: _array(getattr(module, name)) for name in names}


def _numbered(parts: Iterable[Weights]) -> Weights:
    return {str(number): part for number, part in enumerate(parts)}


def _network(network: Network, locate: Locate) -> Weights:
    architecture = network.architecture
    tables = [table for table in architecture.tables if table.kind != "remainder"]
    table_of = {slot: number for number, table in enumerate(tables) for slot in table.slots}
    features = [
        (vector, table_of[one.start], one.start, one.length) for vector, one in enumerate(architecture.pooled_features)
    ]
    attentions = network.histories.attentions if network.histories else ()
    weights = {
        "width": architecture.recipe.embedding_dim,
        "numbers": _numbers(network.numeric),
        "reads_statistics": network.statistics is not None,
        "projections": _numbered(map(_projection, network.projections or ())),
        "tables": _numbered(_table(network, table, locate) for table in tables),
        "features": _lists(features),
        "buckets": _lists([(column, len(tables) - 1, column, 1) for column in range(architecture.bucketed)]),
        "histories": _numbered(
            _history(*pair, table_of) for pair in zip(architecture.schema.histories, attentions, strict=True)
        ),
        "body": _body(network.body),
        "amounts": {number: _amount(amount) for number, amount in network.outputs.amounts.items()},
    }
    return weights | ({"bottom": _mlp(network.bottom)} if network.bottom else {})


def _lists(rows: Sequence[tuple[int, int, int, int]]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, 4)


def _table(network: Network, table: Table, locate: Locate) -> Weights:
    def place(table: Table) -> Weights:
        stored, first = locate(network, table)
        return {"stored": stored, "first": first, "rows": table.rows}

    architecture, weights = network.architecture, {"place": place(table), "ids": table.rows, "wraps": False}
    if table.kind == "buckets":
        return weights
    feature = next(index for index, one in enumerate(architecture.schema.features) if one.start == table.slots[0])
    weights |= {"ids": architecture.kept_ids[feature], "wraps": bool(architecture.encoder.hash_size)}
    if architecture.frequent_ids is not None and not architecture.frequent_ids[feature].all():
        weights["has_row"] = architecture.frequent_ids[feature]
    if network.widening and table in network.widening.numbers:
        weights["projection"] = _array(network.widening.matrices[network.widening.numbers[table]])
    if table.kind == "quotient":
        quotients, remainders = (
            [one for one in architecture.tables if one.kind == kind] for kind in ("quotient", "remainder")
        )
        weights["remainders"] = place(remainders[quotients.index(table)])
    return weights


def _numbers(numeric: NumericInput) -> Weights:
    values = _arrays(numeric.frequent_values or KeyTable(0), "keys", "slots", "primes")
    limit = CLIP_DEVIATIONS if numeric.standard else 0.0
    return _arrays(numeric, "logged", "mean", "scale", "edges") | {"limit": limit, "values": values} | _CODES


def _statistics(statistics: ClickStatistics) -> Weights:
    codes, schema = statistics.codes, statistics.schema
    columns = np.array([*range(codes.numbers), *(len(schema.dense) + _array(codes.slots)), -1])
    return _arrays(statistics, "totals", "count_center", "least_rows") | {
        "columns": np.ascontiguousarray(columns[statistics.counts.columns]),
        "table": _arrays(statistics.table, "keys", "slots", "primes"),
        "prior_rows": PRIOR_ROWS,
        **_CODES,
    }


def _projection(projection: Any) -> Weights:
    assert isinstance(projection, Projection)
    layers = _numbered([_linear(projection.linear)])
    return _arrays(projection, "mean", "scale") | {"layers": layers, "limit": CLIP_DEVIATIONS}


def _history(column: History, attention: Any, table_of: dict[int, int]) -> Weights:
    def item_list(item: int, feature: Feature) -> tuple[int, int, int, int]:
        length = feature.length // column.items.length
        return item, table_of[feature.start], feature.start + item * length, length

    of_items = (column.items, *(pair[0] for pair in column.attributes))
    of_candidate = (column.candidate, *(pair[1] for pair in column.attributes))
    return {
        "candidate": _lists([(0, table_of[one.start], one.start, one.length) for one in of_candidate]),
        "items": _lists([item_list(item, feature) for item in range(column.items.length) for feature in of_items]),
        "by_age": _array(attention.usual_recency + history.GAIN * (attention.recency - attention.no_item)),
        "sharpness": 1 + history.GAIN * attention.sharpness.item(),
        "match_weights": _array(1 + history.GAIN * attention.match_weights),
    }


def _amount(amount: Any) -> Weights:
    numbers = {"center": amount.center.item(), "slope": amount.spread.item() / 2, "limit": outputs.MAX_EXPONENT}
    return numbers | {"is_skewed": bool(amount.is_skewed)}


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
    return {"weight": _array(weight), "bias": _array(bias), "relu": relu}
