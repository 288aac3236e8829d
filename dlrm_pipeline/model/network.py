"""The whole model: numeric input and bottom MLP, embeddings, and a body from their vectors to logits."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.base import Body, body_class
from dlrm_pipeline.model.bodies.dlrm import DLRMBody
from dlrm_pipeline.model.calibration import Calibration
from dlrm_pipeline.model.custom import CustomInteraction, build_custom_interaction
from dlrm_pipeline.model.devices import note_threads_in_use
from dlrm_pipeline.model.embeddings import Embeddings
from dlrm_pipeline.model.history import Histories
from dlrm_pipeline.model.mlp import MLP, HasFastPath
from dlrm_pipeline.model.numeric import NumericInput
from dlrm_pipeline.model.outputs import Outputs
from dlrm_pipeline.model.projections import Projections
from dlrm_pipeline.model.statistics.tables import ClickStatistics
from dlrm_pipeline.model.tables import Lookup, Placement
from dlrm_pipeline.model.widths import Widening
from dlrm_pipeline.storage.dataset import Data, DataReference

# A DLRM's body parts can be reached, and replaced, on the model itself.
_BODY_PARTS = ("interaction", "top")
_STORED_APART = ("embeddings.", "statistics.")


class ClickModel(nn.Module):
    """What users score with: one `Network`, or an ensemble of them."""

    data_reference: DataReference | None = None
    calibration: Calibration | None

    def __init__(self) -> None:
        super().__init__()
        self.calibration = None

    @property
    def networks(self) -> list["Network"]:
        raise NotImplementedError

    def logits_with(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        """`lookups` has one for each network."""
        logits = self.uncalibrated_logits(inputs, lookups)
        return logits if self.calibration is None else self.calibration(logits)

    def uncalibrated_logits(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        raise NotImplementedError

    def forward(self, dense: Tensor, sparse: Tensor | None = None) -> Tensor:
        """Logits from `dense` [B, N] and `sparse` [B, S] as a `Batch` holds them, or from a `Batch`.

        They are [B] for one outcome and [B, K] for several. An amount's logit is the amount itself.
        """
        if sparse is None:
            dense, sparse = dense[0], dense[1]
        return self.logits_with({"dense": dense, "sparse": sparse}, self.plain_lookups())

    def predictions(self, logits: Tensor) -> Tensor:
        """This model's logits to [B, K]: each label's probability, and each amount."""
        return self.networks[0].outputs.predictions(logits)

    def plain_lookups(self) -> list[Lookup]:
        return [Lookup(network.embeddings.groups) for network in self.networks]

    @property
    def encoder(self) -> Encoder:
        return self.networks[0].architecture.encoder

    @property
    def device(self) -> torch.device:
        return self.networks[0].numeric.mean.device

    def use_fast_paths(self, fast: bool) -> None:
        """They give the same results up to rounding, and cannot be traced or differentiated twice."""
        for module in self.modules():
            if isinstance(module, HasFastPath):
                module.fast = fast


class Network(ClickModel):
    """The layers of an architecture. Its tables hold nothing until they are initialized or loaded."""

    def __init__(
        self,
        architecture: Architecture,
        placement: Placement,
        custom: CustomInteraction | None = None,
        statistics: ClickStatistics | None = None,
    ) -> None:
        super().__init__()
        note_threads_in_use()
        self.architecture, recipe = architecture, architecture.recipe
        numbers, count, outcomes = architecture.bottom_inputs, architecture.vectors, len(architecture.schema.outcomes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.stream_seed)
            self.numeric = NumericInput(architecture)
            self.bottom = MLP([numbers, *recipe.bottom_mlp, recipe.embedding_dim], relu_last=True) if numbers else None
            interaction = build_custom_interaction(custom, count, recipe)
            self.body: Body = (
                body_class(recipe.model)(count, recipe, outcomes)
                if interaction is None
                else DLRMBody(count, recipe, outcomes, interaction)
            )
            for module in self.modules() if recipe.init == "reference" else ():
                if isinstance(module, MLP):
                    module.initialize_as_reference()
            self.projections = Projections(architecture) if architecture.schema.vectors else None
            self.widening = Widening(architecture) if recipe.narrow else None
        self.histories = Histories(architecture) if architecture.schema.histories else None
        self.outputs = Outputs(architecture.schema)
        self.statistics = statistics if recipe.click_statistics else None
        self.to(placement.device)
        self.embeddings = Embeddings(architecture, placement)
        self.register_load_state_dict_pre_hook(_rename_released_keys)

    @property
    def networks(self) -> list["Network"]:
        return [self]

    def uncalibrated_logits(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        return self.logits(inputs, lookups[0])

    def logits(self, inputs: Tensors, lookup: Lookup) -> Tensor:
        """The one path from inputs to logits. Training and export each bring a `lookup` of their own."""
        computed, embedded = self.vector_parts(inputs, lookup)
        parts = computed if embedded is None else [*computed, embedded]
        vectors = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if self.histories is None:
            return self.outputs(self.body(vectors))
        vectors, matches = self.histories(vectors, inputs["sparse"])
        return self.outputs(self.body(vectors) + matches)

    def vector_parts(self, inputs: Tensors, lookup: Lookup) -> tuple[list[Tensor], Tensor | None]:
        """The body's vectors in parts of [B, K, D]: those that layers compute, and then those from the tables."""
        inputs = inputs if lookup.trusts_ids else self.with_known_ids(inputs)
        embeddings = lookup(self.table_indices(inputs))
        computed = [self.bottom(self.bottom_input(inputs)).unsqueeze(1)] if self.bottom else []
        computed += [self.projections(inputs["dense"])] if self.projections else []
        if lookup.pools:
            return computed, embeddings[0]
        embeddings = self.widening(lookup.groups, embeddings) if self.widening else embeddings
        return computed, self.embeddings.combine(embeddings, inputs["sparse"]) if embeddings else None

    def bottom_input(self, inputs: Tensors) -> Tensor:
        numbers = [self.numeric(inputs["dense"])] if self.architecture.schema.scalars else []
        numbers += [] if self.statistics is None else [self.statistics_of(inputs)]
        return torch.cat(numbers, 1)

    def with_known_ids(self, inputs: Tensors) -> Tensors:
        return inputs | {"sparse": self.embeddings.unknown_as_rare(inputs["sparse"])}

    def statistics_of(self, inputs: Tensors) -> Tensor:
        """An ensemble computes them once, and passes them to its members among the inputs."""
        assert self.statistics is not None
        if "statistics" in inputs:
            return inputs["statistics"]
        return self.statistics(inputs | {"sparse": inputs["sparse"].long()})  # Its keys need 64 bits.

    def table_indices(self, inputs: Tensors) -> Tensor:
        buckets = self.numeric.buckets(inputs["dense"]) if self.architecture.bucketed else None
        return self.embeddings.table_indices(inputs["sparse"], buckets)

    @torch.no_grad()
    def initialize(self, data: Data) -> None:
        self.embeddings.initialize()
        self.numeric.fit(data.splits["train"])
        if self.projections:
            self.projections.fit(data.splits["train"])
        mean_heads = self.outputs.fit(data)
        if self.architecture.recipe.init == "small":
            # Starting at the click rate saves the first steps from learning it.
            self.body.output_bias.copy_(mean_heads)

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """All parameters but the tables."""
        return {name: value for name, value in self.named_parameters() if not name.startswith("embeddings.")}

    def dense_state(self) -> dict[str, Tensor]:
        """The state of all but the tables and the click statistics, which have files of their own."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith(_STORED_APART)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.body, name) if name in _BODY_PARTS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.body, name, value) if name in _BODY_PARTS else super().__setattr__(name, value)


def current_name(saved: str, prefix: str = "") -> str:
    """The first release kept the DLRM's interaction and top MLP directly in the model, and not in its body."""
    return re.sub(rf"^({re.escape(prefix)})(?=(interaction|top)\.)", r"\1body.", saved)


def _rename_released_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for name in list(state):
        state[current_name(name, prefix)] = state.pop(name)
