"""The weights that the kernels of training and of scoring both read, as plain arrays."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from dlrm_pipeline.backends.cpu.weights_file import Weights
from dlrm_pipeline.model.constants import CLIP_DEVIATIONS, CODE_BITS, CODE_PRIME, MAX_EXPONENT, PRIOR_ROWS
from dlrm_pipeline.model.key_table import KeyTable
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.numeric import NumericInput

# An export states the constants too, since the scorer of format version 2 may read them from it.
_CODES = {"code_bits": CODE_BITS, "code_prime": CODE_PRIME}


def numpy_view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def arrays_of(module: nn.Module, *names: str) -> Weights:
    return {name: numpy_view(getattr(module, name)) for name in names}


def numeric_weights(numeric: NumericInput) -> Weights:
    values = arrays_of(numeric.frequent_values or KeyTable(0), "keys", "slots", "primes")
    limit = CLIP_DEVIATIONS if numeric.standard else 0.0
    return arrays_of(numeric, "logged", "mean", "scale", "edges") | {"limit": limit, "values": values} | _CODES


def statistics_weights(statistics: Any) -> Weights:
    return arrays_of(statistics, "totals", "count_center", "least_rows") | {
        "columns": np.ascontiguousarray(coded_columns(statistics)[statistics.counts.columns]),
        "table": arrays_of(statistics.table, "keys", "slots", "primes"),
        "prior_rows": PRIOR_ROWS,
        **_CODES,
    }


def coded_columns(statistics: Any) -> np.ndarray:
    """For each of a row's codes, its column: counted through `dense` and then `sparse`, with -1 for the last."""
    codes = statistics.codes
    return np.array([*range(codes.numbers), *(len(statistics.schema.dense) + numpy_view(codes.slots)), -1])


def target_weights(network: Network) -> Weights:
    """The link of each regression target, by the number of its outcome."""
    links: Any = network.outputs.amounts
    return {
        number: {
            "center": link.center.item(),
            "slope": link.spread.item() / 2,
            "limit": MAX_EXPONENT,
            "is_skewed": bool(link.is_skewed),
        }
        for number, link in links.items()
    }
