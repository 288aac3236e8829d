"""What the fast paths know how to compute. A model that has anything else is left to torch."""

from collections.abc import Collection

import torch
from torch import nn

from dlrm_pipeline.model.bodies.dlrm import Cross, DLRMBody, Dot
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options.declaration import options_of

# The kernels give torch's result at any value of these options, or the option acts outside the forward pass. An option
# that is not listed must be at its default. To port a new one, restate it in the kernels, and then add it here.
PORTED_OPTIONS = frozenset((
    "preset", "model", "seed", "replica", "epochs", "max_steps", "batch_size", "precision", "plain",
    "embedding_dim", "bottom_mlp", "top_mlp", "interaction", "cross_layers", "cross_rank", "dropout", "batch_norm",
    "experts", "numeric", "numeric_buckets", "numeric_values", "click_statistics", "min_count", "leave_out",
    "ignore", "init", "regression_l2", "unseen_ids", "pretrained", "freeze",
    "new_ids", "new_id_hours", "half_life_hours", "row_order", "counter_dropout",
    "max_ids", "qr_above", "qr_collisions", "mixed_widths", "narrow", "task_weights",
    "optimizer", "learning_rate", "weight_decay", "table_optimizer", "table_learning_rate", "table_l2",
    "schedule", "warmup_steps", "validations_per_epoch", "patience",
))  # fmt: skip


def has_only(network: Network, parts: Collection[str], options: Collection[str] = PORTED_OPTIONS) -> bool:
    """Whether the network has no other parts than these, and every other option than these is at its default.

    Every fast path may take ignored columns. They are blank by the time that it gets them.
    """
    recipe = network.architecture.recipe
    changed = {name for name, option in options_of(recipe).items() if getattr(recipe, name) != option.default}
    return changed <= set(options) and all(part.name in (*parts, "blanking") for part in network.parts)


def is_built_in_dlrm(network: Network) -> bool:
    """Whether it is a float32 DLRM with a built-in interaction, in which no user has put a layer of their own."""
    body, bottom = network.body, (network.bottom,) if network.bottom else ()
    if type(body) is not DLRMBody or network.architecture.recipe.user_module:
        return False
    has_own_layers = type(body.interaction) not in (Dot, Cross, nn.Flatten) or any(
        type(mlp) is not MLP or any(type(layer) is not nn.Linear for layer in mlp.layers) for mlp in (body.top, *bottom)
    )
    return not has_own_layers and network.numeric.mean.dtype == torch.float32
