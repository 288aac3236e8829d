"""The DLRM: numeric input and bottom MLP, embeddings, interaction, top MLP."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.model import interactions
from dlrm_pipeline.model.architecture import Architecture, most_vectors
from dlrm_pipeline.model.embeddings import Embeddings, Placement
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.model.numeric import NumericInput
from dlrm_pipeline.options import presets
from dlrm_pipeline.options.base import Options, takes
from dlrm_pipeline.options.training import ModelOptions
from dlrm_pipeline.storage.dataset import Data

CustomInteraction = nn.Module | Callable[[int, int], nn.Module]
"""A module from [B, F, D] to [B, K], or a function or class that makes one from F and D."""
CUSTOM = "custom"


def take_custom_interaction(keywords: dict[str, Any]) -> CustomInteraction | None:
    """Remove a module from the keywords, where the options would expect a name."""
    return keywords.pop("interaction") if callable(keywords.get("interaction")) else None


def choices_with(options: Options, custom: CustomInteraction | None) -> dict[str, Any]:
    if custom is None:
        return presets.chosen(options)
    name = getattr(custom, "__name__", type(custom).__name__)
    return presets.chosen(options) | {"interaction": f"{CUSTOM} {name}"}


class Network(nn.Module):
    """The layers of an architecture. Its tables hold nothing until they are initialized or loaded."""

    def __init__(
        self, architecture: Architecture, placement: Placement, custom: CustomInteraction | None = None
    ) -> None:
        super().__init__()
        self.architecture, recipe = architecture, architecture.recipe
        numbers, width = len(architecture.schema.dense), recipe.embedding_dim
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.numeric = NumericInput(architecture)
            self.bottom = MLP([numbers, *recipe.bottom_mlp, width], relu_last=True) if numbers else None
            self.interaction = _interaction(architecture, custom)
            self.top = MLP([_output_width(self.interaction, architecture), *recipe.top_mlp, 1], relu_last=False)
            for mlp in (self.bottom, self.top):
                if mlp and recipe.init == "reference":
                    mlp.initialize_as_reference()
        self.to(placement.device)
        self.embeddings = Embeddings(architecture, placement)

    @torch.no_grad()
    def initialize(self, data: Data) -> None:
        self.embeddings.initialize()
        self.numeric.fit(data.arrays["train"]["dense"])
        if self.architecture.recipe.init == "small":
            # Starting at the click rate spares the first steps from finding it.
            clicks, rows = (data.manifest["clicks"]["train"], data.rows["train"] + data.manifest["thinned_rows"])
            self.top.layers[-1].bias.fill_(math.log((clicks + 0.5) / (rows - clicks + 0.5)))

    def use_fast_paths(self, fast: bool) -> None:
        """They give the same results up to rounding, and cannot be traced or differentiated twice."""
        for module in self.modules():
            if isinstance(module, MLP | interactions.Dot):
                module.fast = fast

    def row_numbers(self, dense: Tensor, sparse: Tensor) -> Tensor:
        return self.embeddings.row_numbers(sparse, self.numeric.buckets(dense) if self.architecture.bucketed else None)

    def head(self, dense: Tensor, sparse: Tensor, found: list[Tensor]) -> Tensor:
        """The logits, given the rows that each group of tables found."""
        vectors = [self.bottom(self.numeric(dense)).unsqueeze(1)] if self.bottom else []
        vectors += [self.embeddings.combine(found, sparse)] if found else []
        return self.top(self.interaction(torch.cat(vectors, 1))).squeeze(1)

    def forward(self, dense: Tensor, sparse: Tensor | None = None) -> Tensor:
        """Logits [B] from `dense` [B, N] and `sparse` [B, S] as a `Batch` holds them, or from a `Batch`."""
        if sparse is None:
            dense, sparse = dense[0], dense[1]
        numbers = self.row_numbers(dense, sparse)
        return self.head(dense, sparse, [group(numbers) for group in self.embeddings.groups])

    def dense_state(self) -> dict[str, Tensor]:
        """The state of all but the tables."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("embeddings.")}


class DLRM(Network):
    """An ordinary `nn.Module` that gives logits, sized for a dataset."""

    @takes(ModelOptions)
    def __init__(self, data: Data, **keywords: Any) -> None:
        """`interaction` may also be a module from [B, F, D] to [B, K], or a class that makes one from F and D."""
        if not isinstance(data, Data):
            raise PipelineError(f"DLRM takes the dataset that open_data gives, not a {type(data).__name__}.")
        custom = take_custom_interaction(keywords)
        choices = choices_with(ModelOptions.parse(keywords), custom)
        recipe = presets.resolve(choices, data.rows["train"], most_vectors(data.schema))
        super().__init__(Architecture.of(recipe, data.encoder), Placement(), custom)
        self.initialize(data)


def _interaction(architecture: Architecture, custom: CustomInteraction | None) -> nn.Module:
    name = architecture.recipe.interaction
    if not name.startswith(CUSTOM):
        if custom is not None:
            raise PipelineError(f"This model has the built-in interaction {name}. Leave out interaction=.")
        return interactions.built_in(architecture)
    if custom is None:
        raise PipelineError(
            f"This model has the interaction {name}, and folders hold no code. In Python, pass the same module "
            "as interaction=, for example to load; export then makes a model that needs no code."
        )
    # A copy leaves the user's module untrained, so that it gives the same run when it is used again.
    return (
        copy.deepcopy(custom)
        if isinstance(custom, nn.Module)
        else custom(architecture.vectors, architecture.recipe.embedding_dim)
    )


def _output_width(interaction: nn.Module, architecture: Architecture) -> int:
    shape = (2, architecture.vectors, architecture.recipe.embedding_dim)
    wanted = f"An interaction must map vectors [B, {shape[1]}, {shape[2]}] to features [B, K]"
    try:
        with torch.no_grad():
            output = interaction.eval()(torch.zeros(shape))
    except (RuntimeError, TypeError) as error:
        raise PipelineError(f"{wanted}, and this one failed: {error}") from error
    interaction.train()
    if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
        raise PipelineError(f"{wanted}, and for B = 2 this one gave {getattr(output, 'shape', type(output))}.")
    return output.shape[1]
