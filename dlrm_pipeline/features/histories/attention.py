"""Attention over a user's history, with the candidate item as the query (DIN: Zhou et al., arXiv:1706.06978).

An item's vector is its own embedding plus that of each of its attributes, in the history as for the candidate. Both
come from the same tables, so the dot product of two such vectors says how well one item follows the other.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.columns.schema import MISSING_ID
from dlrm_pipeline.features.histories.column import HistoryFeatures, histories_of
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.constants import GAIN
from dlrm_pipeline.model.embeddings import list_means
from dlrm_pipeline.model.part import NetworkPart

_NEVER = -1e4


class HistoryAttention(nn.Module):
    """An item's weight is a softmax of its match with the candidate plus a bias for its recency.

    The softmax has one more entry, for no item. A history with nothing like the candidate, or an empty one, can thus
    give a short vector, and several matching items give a longer one than a single match does.
    """

    positions: Tensor
    usual_recency: Tensor

    def __init__(self, history: HistoryFeatures, architecture: Architecture) -> None:
        super().__init__()
        self.slots, self.length = history.items.slots, history.items.length
        parts = (history.candidate, *(of_candidate for _, of_candidate in history.attributes))
        self.candidate_parts = [
            architecture.computed_vectors + architecture.pooled_features.index(feature) for feature in parts
        ]
        self.recency = nn.Parameter(torch.zeros(self.length))
        self.sharpness = nn.Parameter(torch.zeros(1))
        self.no_item = nn.Parameter(torch.zeros(1))
        self.match_weights = nn.Parameter(torch.zeros(len(architecture.schema.outcomes)))
        self.register_buffer("positions", torch.arange(self.length), persistent=False)
        self.register_buffer("usual_recency", -0.5 * self.positions.float().log1p(), persistent=False)

    def forward(self, vectors: Tensor, items: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
        """Attend over `items` [B, L, D], given `vectors` [B, F, D].

        Returns vectors [B, 2, D] and logit terms [B, K].
        """
        candidate = torch.stack([vectors[:, index] for index in self.candidate_parts]).sum(0).unsqueeze(1)
        matches = torch.bmm(candidate, items.transpose(1, 2)).squeeze(1).float()
        weights = self.weights(matches, sparse[:, self.slots] != MISSING_ID)
        interest = torch.bmm(weights.unsqueeze(1).to(items.dtype), items)
        match = (weights * matches).sum(1, keepdim=True)
        return torch.cat([interest, interest * candidate], 1), match * (1 + GAIN * self.match_weights)

    def weights(self, matches: Tensor, present: Tensor) -> Tensor:
        """[B, L]. Padding gets 0, and the newest item has the age 0 however long the history is."""
        ages = (present.sum(1, keepdim=True) - 1 - self.positions).clamp(min=0)
        by_age = (self.usual_recency + GAIN * self.recency).expand(present.shape[0], -1).gather(1, ages)
        scores = torch.where(present, matches * (1 + GAIN * self.sharpness) + by_age, _NEVER)
        return nn.functional.pad(scores - GAIN * self.no_item, (0, 1)).softmax(1)[:, :-1]


class Histories(NetworkPart):
    """The attention of each history."""

    name = "histories"

    @classmethod
    def trailing_vectors(cls, architecture: Architecture) -> list[str]:
        columns = architecture.schema.having("history")
        return [f"{column.name} {vector}" for column in columns for vector in ("interest", "product")]

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.histories = histories_of(architecture.schema)
        self.attentions = nn.ModuleList(HistoryAttention(history, architecture) for history in self.histories)

    def pool_borrowed(self, rows: Mapping[Feature, Tensor], sparse: Tensor) -> list[Tensor]:
        """For each history, [B, L, D]: each item's own vector plus those of its attributes."""
        return [
            sum(
                (list_means(rows[feature], sparse, feature, history.items.length) for feature, _ in history.attributes),
                start=rows[history.items],
            )
            for history in self.histories
        ]

    def before_body(self, vectors: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """Replace the items at the end of `vectors` by two vectors for each history.

        The term for the logits lets the tables learn from the first step, before the body has found the product.
        """
        lengths = [history.items.length for history in self.histories]
        others, *items = vectors.split([vectors.shape[1] - sum(lengths), *lengths], 1)
        attended = [attend(others, its, inputs["sparse"]) for attend, its in zip(self.attentions, items, strict=True)]
        interests, terms = zip(*attended, strict=True)
        return torch.cat([others, *interests], 1), torch.stack(terms).sum(0).squeeze(1)
