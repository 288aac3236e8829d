"""From the body's heads to the model's logits, and from those to predictions.

A label's logit is its log odds over all rows, also if it is `--given` another. A target's is its value itself, in the
user's units. With one label, the head is the logit, and none of this has any state.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dlrm_pipeline.columns.schema import Outcome, Schema
from dlrm_pipeline.loading.collate import outcome_columns, to_tensors
from dlrm_pipeline.model.constants import MAX_EXPONENT
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.split import Split

_SAMPLE_ROWS = 1 << 20
_MIN_SKEWNESS = 1.0


class TargetLink(nn.Module):
    """Turns a head of about unit size into a target. A skewed target that is never negative has a log link."""

    center: Tensor
    """What a head of 0 stands for: the mean, among the rows that have the parent if there is one."""
    spread: Tensor
    """The standard deviation among the same rows."""
    is_skewed: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"center": 0.0, "spread": 1.0, "is_skewed": False}.items():
            self.register_buffer(name, torch.tensor(value))

    def fit(self, values: np.ndarray, weights: np.ndarray, least: float) -> None:
        """`least` is the lowest value of all training rows, of which these are a sample."""
        center, spread, skewness = _moments(values, weights)
        self.center.fill_(center)
        self.spread.fill_(spread)
        self.is_skewed.fill_(bool(skewness > _MIN_SKEWNESS and least >= 0))

    def forward(self, head: Tensor) -> Tensor:
        # A logit of 2 moves an even label by about one standard deviation. With the same scale, the same rates suit.
        linear = self.center + self.spread * head / 2
        return torch.where(self.is_skewed, self.center * head.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp(), linear)


class Outputs(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.outcomes, names = schema.outcomes, [outcome.name for outcome in schema.outcomes]
        self.parents = {number: names.index(one.given) for number, one in enumerate(self.outcomes) if one.given}
        """For each outcome that is given another, the number of that one, which is a label and comes earlier."""
        self.amounts = nn.ModuleDict({str(k): TargetLink() for k, one in enumerate(self.outcomes) if one.is_regression})

    def link(self, number: int) -> TargetLink:
        link = self.amounts[str(number)]
        assert isinstance(link, TargetLink)
        return link

    def fit(self, data: Data) -> Tensor:
        """Take the targets' scales from the training rows. Returns the heads [K] that predict each outcome's mean."""
        heads = [0.0 if self.outcomes[0].is_regression else data.click_log_odds]
        if len(self.outcomes) == 1 and not self.amounts:
            return torch.tensor(heads)
        values, row_weights = sample_outcomes(data)
        values, weights = np.nan_to_num(values), row_weights * ~np.isnan(values)
        heads += [0.0] * (len(self.outcomes) - 1)
        for number, outcome in enumerate(self.outcomes):
            given = weights[number] * (values[self.parents[number]] if outcome.given else 1)
            if outcome.is_regression:
                least = data.record.outcomes[outcome.name]["train"].least
                self.link(number).fit(values[number], given, least or 0.0)
            elif number:
                positive = given @ values[number]
                heads[number] = float(np.log((positive + 0.5) / (given.sum() - positive + 0.5)))
        return torch.tensor(heads)

    def forward(self, heads: Tensor) -> Tensor:
        """The body's output, [B] or [B, K], to logits of the same shape."""
        if not self.parents and not self.amounts:
            return heads
        columns = list(as_columns(heads).float().unbind(1))
        for number in map(int, self.amounts):
            columns[number] = self.link(number)(columns[number])
        for number, parent_number in self.parents.items():
            own, parent = columns[number], columns[parent_number]
            columns[number] = parent.sigmoid() * own if self.outcomes[number].is_regression else _both(parent, own)
        return torch.stack(columns, 1).squeeze(1)

    def predictions(self, logits: Tensor) -> Tensor:
        """[B, K]: each label's probability, and each target."""
        columns = as_columns(logits)
        return self._by_kind(columns.sigmoid(), columns)

    def mean(self, logits: Tensor) -> Tensor:
        """The logits of the mean prediction of several models, whose logits are stacked."""
        # Both sums are taken, since 1 - p would lose its digits near 1.
        odds = logits.sigmoid().sum(0).clamp(min=1e-30).log() - (-logits).sigmoid().sum(0).clamp(min=1e-30).log()
        return self._by_kind(as_columns(odds), as_columns(logits.mean(0))).squeeze(1) if self.amounts else odds

    def _by_kind(self, for_labels: Tensor, for_amounts: Tensor) -> Tensor:
        """Take the labels' columns from one tensor [B, K], and the targets' from the other. The labels come first."""
        labels = len(self.outcomes) - len(self.amounts)
        return torch.cat([for_labels[:, :labels], for_amounts[:, labels:]], 1) if self.amounts else for_labels


def as_columns(logits: Tensor) -> Tensor:
    """[B] or [B, K] to [B, K]."""
    return logits.unsqueeze(1) if logits.dim() == 1 else logits


def _both(first: Tensor, second: Tensor) -> Tensor:
    """The logit of the product of two probabilities, from their logits (ESMM: Ma et al., arXiv:1804.07931)."""
    return -torch.stack([-first, -second, -first - second], 1).logsumexp(1)


def sample_outcomes(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Some training rows' outcomes [K, rows], and their weights, in which down-sampled rows count in full."""
    stored = data.splits["train"].arrays
    outcomes = Split({name: array for name, array in stored.items() if name not in data.schema.input_arrays})
    rows = outcomes.sample(_SAMPLE_ROWS, in_runs=True)
    values = outcome_columns(to_tensors(rows)).numpy().T.astype(np.float64)
    weights = rows["weights"].astype(np.float64) if "weights" in rows else np.ones(values.shape[1])
    return values, weights / (weights.mean() or 1) * np.where(values[0] == 0, 1 / data.options.keep_negatives, 1)


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """The mean, the standard deviation (1 for a constant) and the skewness."""
    shares = weights / (weights.sum() or 1)
    centred = values - (mean := shares @ values)
    deviation = np.sqrt(shares @ centred**2)
    deviation = deviation if deviation > 1e-9 * abs(mean) else 1.0
    return float(mean), float(deviation), float(shares @ (centred / deviation) ** 3)


class Calibration(nn.Module):
    """Logits [B] or [B, K] to corrected ones. It is stored in run.json, so it is no part of a state dict."""

    slopes: Tensor
    shifts: Tensor

    def __init__(self, slopes: Sequence[float], shifts: Sequence[float], outcomes: Sequence[Outcome] = ()) -> None:
        super().__init__()
        names = [outcome.name for outcome in outcomes]
        self.parents = {
            k: names.index(one.given) for k, one in enumerate(outcomes) if one.given and not one.is_regression
        }
        """For each label that is given another, the number of that one. It is never made likelier than that one."""
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32), persistent=False)
        self.register_buffer("shifts", torch.tensor(shifts, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits * self.slopes + self.shifts
        if not self.parents:
            return logits
        columns = list(logits.unbind(1))
        for number, parent in self.parents.items():
            columns[number] = torch.minimum(columns[number], columns[parent])
        return torch.stack(columns, 1)
