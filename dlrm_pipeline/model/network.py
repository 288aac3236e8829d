"""The whole model: numeric input and bottom MLP, embeddings, and a body from their vectors to logits."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline import registry
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.bodies.body import Body, body_class
from dlrm_pipeline.model.devices import note_threads_in_use
from dlrm_pipeline.model.embeddings import Embeddings
from dlrm_pipeline.model.mlp import MLP, HasFastPath
from dlrm_pipeline.model.numeric import NumericInput
from dlrm_pipeline.model.outputs import Calibration, Outputs
from dlrm_pipeline.model.part import NetworkPart
from dlrm_pipeline.model.tables import Lookup, Placement
from dlrm_pipeline.options.user_code import MODULE_OPTIONS, UserCode
from dlrm_pipeline.storage import migrations
from dlrm_pipeline.storage.dataset import Data, DataReference


class ClickModel(nn.Module):
    """What users score with: one `Network`, or an ensemble of them."""

    data_reference: DataReference | None = None
    calibration: Calibration | None

    def __init__(self) -> None:
        super().__init__()
        self.calibration = None

    def __setattr__(self, name: str, value: Any) -> None:
        """torch would add a layer under any name, and the model would go on using the one that was meant."""
        if isinstance(value, nn.Module) and not hasattr(self, name):
            pattern = re.compile(rf"(members\.\d+\.)?(body\.)?{re.escape(name)}")
            if meant := [path for path, _ in self.named_modules(remove_duplicate=False) if pattern.fullmatch(path)]:
                places = listing(re.sub(r"\.(\d+)", r"[\1]", f"model.{path}") for path in meant)
                raise PipelineError(f"Setting model.{name} would change nothing. Set {places}.")
        super().__setattr__(name, value)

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

        They are [B] for one outcome and [B, K] for several. A target's logit is its value itself.
        """
        if sparse is None:
            dense, sparse = dense[0], dense[1]
        return self.logits_with({"dense": dense, "sparse": sparse}, self.plain_lookups())

    def predictions(self, logits: Tensor) -> Tensor:
        """Turn this model's logits into predictions [B, K]: each label's probability, and each target."""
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
        """Switch the layers' fast paths. They agree up to rounding, and cannot be traced or differentiated twice."""
        for module in self.modules():
            if isinstance(module, HasFastPath):
                module.fast = fast


class Network(ClickModel):
    """The layers of an architecture. Its tables hold nothing until they are initialized or loaded."""

    def __init__(
        self,
        architecture: Architecture,
        placement: Placement,
        code: UserCode | None = None,
        shared: Sequence[NetworkPart] = (),
    ) -> None:
        """`shared` holds the parts that all of a run's models share, such as the click statistics."""
        super().__init__()
        note_threads_in_use()
        self.architecture, recipe = architecture, architecture.recipe
        numbers = architecture.bottom_inputs
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.stream_seed)
            self.numeric = NumericInput(architecture)
            self.bottom = MLP([numbers, *recipe.bottom_mlp, recipe.embedding_dim], relu_last=True) if numbers else None
            self.body = build_body(architecture, code or {})
            for module in self.modules() if recipe.init == "reference" else ():
                if isinstance(module, MLP):
                    module.initialize_as_reference()
            given = {type(part): part for part in shared}
            for kind in architecture.parts:
                self.add_module(kind.name, given[kind] if kind.is_stored_apart else kind(architecture))
        self.outputs = Outputs(architecture.schema)
        self.to(placement.device)
        self.embeddings = Embeddings(architecture, placement)
        self.register_load_state_dict_pre_hook(migrations.rename_tensors)

    @property
    def networks(self) -> list["Network"]:
        return [self]

    def uncalibrated_logits(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        return self.logits(inputs, lookups[0])

    @property
    def parts(self) -> list[Any]:
        return [getattr(self, kind.name) for kind in self.architecture.parts]

    def logits(self, inputs: Tensors, lookup: Lookup) -> Tensor:
        """The forward pass, which defines the result. Training and export each bring a `lookup` of their own."""
        inputs = self.adapted(inputs)
        computed, embedded = self.vector_parts(inputs, lookup)
        blocks = computed if embedded is None else [*computed, embedded]
        vectors, terms = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1), []
        for part in self.parts:
            vectors, term = part.before_body(vectors, inputs)
            terms += [] if term is None else [term]
        return self.outputs(sum(terms, start=self.body(vectors)))

    def adapted(self, inputs: Tensors) -> Tensors:
        """The inputs as the layers read them."""
        for part in self.parts:
            inputs = part.adapt_inputs(inputs)
        return inputs

    def vector_parts(self, inputs: Tensors, lookup: Lookup) -> tuple[list[Tensor], Tensor | None]:
        """The body's vectors in blocks of [B, count, D]: those that layers compute, and then those from the tables."""
        inputs = inputs if lookup.trusts_ids else self.with_known_ids(inputs)
        rows = lookup(self.table_indices(inputs))
        computed = [self.bottom(self.bottom_input(inputs)).unsqueeze(1)] if self.bottom else []
        computed += [vectors for part in self.parts for vectors in part.computed_vectors(inputs)]
        if lookup.pools:
            return computed, rows[0]
        return computed, self.embeddings.combine(rows, inputs["sparse"], self.parts) if rows else None

    def bottom_input(self, inputs: Tensors) -> Tensor:
        numbers = [self.numeric(inputs["dense"])] if self.architecture.schema.bottom_numbers else []
        return torch.cat([*numbers, *(more for part in self.parts for more in part.numbers(inputs))], 1)

    def with_known_ids(self, inputs: Tensors) -> Tensors:
        return inputs | {"sparse": self.embeddings.unknown_as_rare(inputs["sparse"])}

    def table_indices(self, inputs: Tensors) -> Tensor:
        buckets = self.numeric.buckets(inputs["dense"]) if self.architecture.bucketed else None
        indices = self.embeddings.table_indices(inputs["sparse"], buckets)
        for part in self.parts:
            indices = part.adapt_indices(indices)
        return indices

    @torch.no_grad()
    def initialize(self, data: Data) -> None:
        self.embeddings.initialize()
        self.numeric.fit(data.splits["train"])
        for part in self.parts:
            part.fit(data.splits["train"])
        mean_heads = self.outputs.fit(data)
        if self.architecture.recipe.init == "small":
            # Starting at the click rate saves the first steps from learning it.
            self.body.output_bias.copy_(mean_heads)

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """All parameters but the tables."""
        return {name: value for name, value in self.named_parameters() if not name.startswith("embeddings.")}

    def dense_state(self) -> dict[str, Tensor]:
        """The state of all but the tables and the parts that have files of their own."""
        apart = ("embeddings.", *(f"{part.name}." for part in self.parts if part.is_stored_apart))
        return {name: value for name, value in self.state_dict().items() if not name.startswith(apart)}

    def part(self, name: str) -> Any:
        """The part with this name, or None if the network has none."""
        return self._modules.get(name)


def build_body(architecture: Architecture, code: UserCode) -> Body:
    recipe = architecture.recipe
    if recipe.user_module or code.keys() & MODULE_OPTIONS:
        body: Body = registry.find(registry.USER_BODY)(architecture, code)
        return body
    return body_class(recipe.model)(architecture.vectors, recipe, len(architecture.schema.outcomes))


class Ensemble(ClickModel):
    """`members` holds the models, best first."""

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    @property
    def networks(self) -> list[Network]:
        return [member for member in self.members if isinstance(member, Network)]

    def uncalibrated_logits(self, inputs: Tensors, lookups: Sequence[Lookup]) -> Tensor:
        networks, lookup = self.networks, lookups[0]
        shared = {part.name: (network, part) for network in networks for part in network.parts if part.is_stored_apart}
        for network, part in shared.values():
            inputs = inputs if lookup.trusts_ids else network.with_known_ids(inputs)
            inputs = inputs | part.shared_inputs(inputs)
        logits = torch.stack(
            [network.logits(inputs, its_lookup) for network, its_lookup in zip(networks, lookups, strict=True)]
        )
        return networks[0].outputs.mean(logits)


def combine(networks: Sequence[Network]) -> ClickModel:
    return networks[0] if len(networks) == 1 else Ensemble(networks)
