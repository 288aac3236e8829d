"""The whole model: numeric input and bottom MLP, embeddings, and a body from their vectors to logits."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture, choose_recipe
from dlrm_pipeline.model.bodies.base import Body, body_class
from dlrm_pipeline.model.bodies.dlrm import DLRMBody
from dlrm_pipeline.model.custom import CustomInteraction, build_custom_interaction, pop_custom_interaction
from dlrm_pipeline.model.devices import note_threads_in_use
from dlrm_pipeline.model.embeddings import Embeddings, Lookup, Placement
from dlrm_pipeline.model.mlp import MLP, HasFastPath
from dlrm_pipeline.model.numeric import NumericInput
from dlrm_pipeline.options.base import with_options
from dlrm_pipeline.options.training import ModelOptions
from dlrm_pipeline.storage.dataset import Data, DataReference


class Network(nn.Module):
    """The layers of an architecture. Its tables hold nothing until they are initialized or loaded."""

    data_reference: DataReference | None = None

    def __init__(
        self, architecture: Architecture, placement: Placement, custom: CustomInteraction | None = None
    ) -> None:
        super().__init__()
        note_threads_in_use()
        self.architecture, recipe = architecture, architecture.recipe
        numbers, count = len(architecture.schema.dense), architecture.vectors
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.numeric = NumericInput(architecture)
            self.bottom = MLP([numbers, *recipe.bottom_mlp, recipe.embedding_dim], relu_last=True) if numbers else None
            interaction = build_custom_interaction(custom, count, recipe)
            self.body: Body = (
                body_class(recipe.model)(count, recipe) if interaction is None else DLRMBody(count, recipe, interaction)
            )
            for module in self.modules() if recipe.init == "reference" else ():
                if isinstance(module, MLP):
                    module.initialize_as_reference()
        self.to(placement.device)
        self.embeddings = Embeddings(architecture, placement)
        self.register_load_state_dict_pre_hook(_rename_released_keys)

    def forward(self, dense: Tensor, sparse: Tensor | None = None) -> Tensor:
        """Logits [B] from `dense` [B, N] and `sparse` [B, S] as a `Batch` holds them, or from a `Batch`."""
        if sparse is None:
            dense, sparse = dense[0], dense[1]
        return self.logits({"dense": dense, "sparse": sparse})

    def logits(self, inputs: Tensors, lookup: Lookup | None = None) -> Tensor:
        """The one path from inputs to logits. Training and export each bring a `lookup` of their own."""
        lookup = lookup or Lookup(self.embeddings.groups)
        if not lookup.trusts_ids:
            inputs = inputs | {"sparse": self.embeddings.unknown_as_rare(inputs["sparse"])}
        embeddings = lookup(self.table_indices(inputs))
        dense, sparse = lookup.local_slice(inputs["dense"]), lookup.local_slice(inputs["sparse"])
        vectors = [self.bottom(self.numeric(dense)).unsqueeze(1)] if self.bottom else []
        vectors += [self.embeddings.combine(embeddings, sparse)] if embeddings else []
        return self.body(torch.cat(vectors, 1))

    def table_indices(self, inputs: Tensors) -> Tensor:
        buckets = self.numeric.buckets(inputs["dense"]) if self.architecture.bucketed else None
        return self.embeddings.table_indices(inputs["sparse"], buckets)

    @torch.no_grad()
    def initialize(self, data: Data) -> None:
        self.embeddings.initialize()
        self.numeric.fit(data.splits["train"])
        if self.architecture.recipe.init == "small":
            # Starting at the click rate saves the first steps from learning it.
            clicks, rows = data.record.clicks["train"], data.rows["train"] + data.record.downsampled_rows
            self.body.output_bias.fill_(math.log((clicks + 0.5) / (rows - clicks + 0.5)))

    def use_fast_paths(self, fast: bool) -> None:
        """They give the same results up to rounding, and cannot be traced or differentiated twice."""
        for module in self.modules():
            if isinstance(module, HasFastPath):
                module.fast = fast

    def dense_state(self) -> dict[str, Tensor]:
        """The state of all but the tables."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("embeddings.")}

    @property
    def interaction(self) -> Any:
        """A DLRM's interaction."""
        return self.body.interaction

    @property
    def top(self) -> Any:
        """A DLRM's top MLP."""
        return self.body.top


class DLRM(Network):
    """An ordinary `nn.Module` that gives logits, sized for a dataset."""

    @with_options(ModelOptions)
    def __init__(self, data: Data, **keywords: Any) -> None:
        """`interaction` may also be a module from [B, F, D] to [B, K], or a class that makes one from F and D."""
        if not isinstance(data, Data):
            raise PipelineError(f"DLRM takes the dataset that open_data gives, not a {type(data).__name__}.")
        custom = pop_custom_interaction(keywords)
        recipe = choose_recipe(data, ModelOptions.parse(keywords).choices, custom)
        super().__init__(Architecture.of(recipe, data.encoder), Placement(), custom)
        self.data_reference = data.reference
        self.initialize(data)


def current_name(saved: str, prefix: str = "") -> str:
    """The first release kept the DLRM's interaction and top MLP directly in the model, and not in its body."""
    return re.sub(rf"^({re.escape(prefix)})(?=(interaction|top)\.)", r"\1body.", saved)


def _rename_released_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for name in list(state):
        state[current_name(name, prefix)] = state.pop(name)
