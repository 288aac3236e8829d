"""The tables of counts and clicks, and the inputs that a model reads from them.

A training row reads the counts of some folds only, by the rule of `storage/folds.py`, and so never its own label. A
batch may bring its rows' folds. Independent rows get theirs from a hash of their values: that needs no row numbers, so
it holds in a user's own loop too, and equal rows cannot reveal their labels to each other.
"""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import Tensor, nn

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import CODE_BITS, FOLD_PRIME, FOLD_SHIFT, PRIOR_ROWS
from dlrm_pipeline.model.key_table import KeyTable, id_codes, value_codes
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.model.weights import save_tensors
from dlrm_pipeline.storage.folds import FOLDS, readable_folds
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import REFIT_STATISTICS_FILE, STATISTICS_FILE

MAX_STATISTICS = 127
"""The number of a statistic and the two codes of a pair share 63 bits."""


def column_names(schema: Schema) -> list[str]:
    """The columns that can have statistics: all but the lists and vectors."""
    return [*schema.scalars, *(feature.name for feature in schema.features if feature.length == 1)]


def clicks_of(schema: Schema, arrays: Arrays) -> np.ndarray:
    """What the statistics count: the first outcome, or if that is a target, whether it is above its mean."""
    first = arrays["labels"]
    return first > first.mean(dtype=np.float64) if schema.outcomes[0].is_regression else first


class RowCodes(nn.Module):
    """Each row as a code for each column of `column_names`, then a 0 that stands for no second column."""

    slots: Tensor
    multipliers: Tensor

    def __init__(self, schema: Schema, fold_multipliers: np.ndarray | None = None) -> None:
        super().__init__()
        self.numbers = len(schema.scalars)
        slots = [feature.start for feature in schema.features if feature.length == 1]
        multipliers = [pow(48_271, power + 2, 2**20 + 7) for power in range(len(column_names(schema)) + 1)]
        multipliers = multipliers if fold_multipliers is None else fold_multipliers.tolist()
        self.register_buffer("slots", torch.tensor(slots, dtype=torch.int64), persistent=False)
        self.register_buffer("multipliers", torch.tensor(multipliers), persistent=False)

    def forward(self, inputs: Tensors) -> Tensor:
        parts = [value_codes(inputs["dense"][:, : self.numbers])] if self.numbers else []
        parts += [id_codes(inputs["sparse"].index_select(1, self.slots))] if len(self.slots) else []
        return nn.functional.pad(torch.cat(parts, 1) if parts else inputs["sparse"][:, :0], (0, 1))

    def folds(self, codes: Tensor) -> Tensor:
        mixed = (codes * self.multipliers).sum(1) % FOLD_PRIME
        return (mixed * (mixed + FOLD_SHIFT)) % FOLD_PRIME % FOLDS


@dataclass(frozen=True)
class Counts:
    columns: np.ndarray
    """int64 [P, 2]: each statistic's positions in the row codes."""
    count_center: np.ndarray
    """float32 [P]: the mean log count of a training row's value."""
    keys: np.ndarray
    """int64 [entries], the most frequent first."""
    by_fold: np.ndarray
    """float32 [entries + 1, FOLDS, 2]: rows and clicks. The last entry is for all rows together."""
    fold_multipliers: np.ndarray | None = None
    """Set if columns are hidden or were added. Those get 0, so that a row stays in the fold that counted it."""
    last_second: np.ndarray | None = None
    """int64 [1]: where the folds are periods, the time of the latest row that was counted."""

    def least_rows(self) -> np.ndarray:
        """float32 [P]: the lowest count that a training row reads.

        An unseen value is given that count. If every training value is frequent, as a weekday is, a count of 0 would be
        far outside what the model has learned from, and would shift every score.
        """
        rows, statistic, count = self.by_fold[:-1, :, 0], self.keys >> 2 * CODE_BITS, len(self.columns)
        totals, least = rows.sum(1), np.full(count, np.inf, np.float32)
        if self.last_second is None:
            np.minimum.at(least, statistic, totals - rows.max(1))
        else:  # The rows of the last period are those that a row to score is like.
            np.minimum.at(least, statistic, totals - rows[:, -1])
        # Training rows whose keys were dropped as too rare read 0.
        is_whole = np.bincount(statistic, totals, count) > (1 - 1e-5) * self.by_fold[-1, :, 0].sum()
        return np.where(is_whole, least, 0).astype(np.float32)


class ClickStatistics(NetworkPart):
    """For each of P columns or pairs of columns: the log odds of its value's click rate, and its log count."""

    columns: Tensor
    totals: Tensor
    count_center: Tensor
    least_rows: Tensor
    key_prefixes: Tensor
    other_folds: Tensor | None

    name, is_stored_apart = "statistics", True

    @classmethod
    def number_count(cls, architecture: Architecture) -> int:
        return 2 * architecture.recipe.click_statistics

    @classmethod
    def saved(cls, run: RunFolder) -> "NetworkPart":
        if not (statistics := load_statistics(run)):
            raise run.folder.damaged(STATISTICS_FILE, "run.json does not list it")
        return statistics

    def shared_inputs(self, inputs: Tensors) -> Tensors:
        return {self.name: self.numbers(inputs)[0]}

    def numbers(self, inputs: Tensors) -> list[Tensor]:
        if self.name in inputs:
            return [inputs[self.name]]
        return [self(inputs | {"sparse": inputs["sparse"].long()})]  # Its keys need 64 bits.

    def __init__(self, schema: Schema, counts: Counts) -> None:
        super().__init__()
        self.schema, self.counts = schema, counts
        self.codes, self.table = RowCodes(schema, counts.fold_multipliers), KeyTable(len(counts.keys))
        self.table.fill(counts.keys)
        self.register_buffer("columns", torch.from_numpy(counts.columns.T.copy()))
        self.register_buffer("count_center", torch.from_numpy(counts.count_center.copy()))
        self.register_buffer("least_rows", torch.from_numpy(counts.least_rows()))
        self.register_buffer("totals", self._by_fold().sum(1))
        self.register_buffer("key_prefixes", torch.arange(len(counts.columns)) << 2 * CODE_BITS, persistent=False)
        self.register_buffer("other_folds", None, persistent=False)

    def _by_fold(self) -> Tensor:
        """With a first entry of zeros, for absent keys."""
        return nn.functional.pad(torch.from_numpy(self.counts.by_fold), (0, 0, 0, 0, 1, 0))

    def describe(self) -> str:
        names = column_names(self.schema)
        pairs = [
            "*".join(names[index] for index in pair if index < len(names)) for pair in self.counts.columns.tolist()
        ]
        lines = textwrap.wrap(", ".join(pairs), 100, initial_indent="  ", subsequent_indent="  ", max_lines=4)
        return "\n".join([f"Counts and click rates of {len(self.counts.keys):,} values and pairs:", *lines])

    def _totals_for(self, inputs: Tensors, codes: Tensor, entries: Tensor) -> Tensor:
        if not self.training:
            return nn.functional.embedding(entries, self.totals)
        folds = inputs["folds"] if "folds" in inputs else self.codes.folds(codes)
        cells = entries * FOLDS + folds.unsqueeze(1)
        return nn.functional.embedding(cells, self.out_of_fold_totals())

    def out_of_fold_totals(self) -> Tensor:
        """[entries * FOLDS, 2]: for each entry and fold, the rows and clicks of the folds that it may read."""
        if self.other_folds is None:  # Built on first use: a model that only scores never needs it.
            # The other folds are added up, since subtracting a row's own would leave a rounded trace of its label.
            readable = torch.from_numpy(readable_folds(self.counts.last_second is not None))
            with torch.autocast("cpu", enabled=False):
                others = torch.einsum("efc,gf->egc", self._by_fold(), readable)
            self.other_folds = others.reshape(-1, 2).to(self.totals.device)
        return self.other_folds

    def forward(self, inputs: Tensors) -> Tensor:
        """[B, 2P]"""
        codes = self.codes(inputs)
        first, second = codes.index_select(1, self.columns[0]), codes.index_select(1, self.columns[1])
        entries = self.table(self.key_prefixes + first * (1 << CODE_BITS) + second)
        totals = self._totals_for(inputs, codes, nn.functional.pad(entries, (0, 1), value=len(self.totals) - 1))
        rows, clicks = totals.unbind(2)
        prior = (clicks[:, -1:] + 0.5) / (rows[:, -1:] + 1)
        rows, clicks = rows[:, :-1], clicks[:, :-1]
        odds = (clicks / prior + PRIOR_ROWS) / ((rows - clicks) / (1 - prior) + PRIOR_ROWS)
        rows = rows if self.training else rows.maximum(self.least_rows)
        return torch.cat([odds.log(), ((rows + 1).log() - self.count_center) / 2], 1)


def log_odds(rows: np.ndarray, clicks: np.ndarray, prior: float) -> np.ndarray:
    """The first input of `ClickStatistics`, in NumPy."""
    return np.log((clicks / prior + PRIOR_ROWS) / ((rows - clicks) / (1 - prior) + PRIOR_ROWS))


_OPTIONAL = ("fold_multipliers", "last_second")


def save_statistics(statistics: ClickStatistics, path: Path) -> None:
    """Most keys occur in one fold alone, so only the cells that hold rows are saved."""
    counts, by_cell = statistics.counts, statistics.counts.by_fold.reshape(-1, 2)
    cells = np.flatnonzero(by_cell[:, 0])
    arrays = {"columns": counts.columns, "count_center": counts.count_center, "keys": counts.keys}
    arrays |= {"cells": cells.astype(np.int32), "rows_and_clicks": by_cell[cells]}
    arrays |= {name: array for name in _OPTIONAL if (array := getattr(counts, name)) is not None}
    save_tensors(path, {name: torch.from_numpy(array) for name, array in arrays.items()})


def load_statistics(run: RunFolder) -> ClickStatistics | None:
    folder = run.folder.current()
    name = REFIT_STATISTICS_FILE if REFIT_STATISTICS_FILE in folder.files else STATISTICS_FILE
    if name not in folder.files:
        return None
    with folder.reading(name, (SafetensorError,)) as path:
        saved = load_file(path)
    by_fold = np.zeros((len(saved["keys"]) + 1, FOLDS, 2), np.float32)
    by_fold.reshape(-1, 2)[saved["cells"]] = saved["rows_and_clicks"]
    counts = Counts(saved["columns"], saved["count_center"], saved["keys"], by_fold, *map(saved.get, _OPTIONAL))
    return ClickStatistics(run.encoder.schema, counts)
