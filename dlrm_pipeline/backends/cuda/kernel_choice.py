"""Which Triton kernels suit a step, and switching them on. They hold no state, so any set can follow any other."""

from collections.abc import Collection
from functools import partial

from dlrm_pipeline.backends.cpu.updates import NumbaRowOptimizer
from dlrm_pipeline.backends.cuda import fused_lookup
from dlrm_pipeline.backends.cuda.fused_relu import linear_relu
from dlrm_pipeline.backends.cuda.row_kernels import TritonRowOptimizer
from dlrm_pipeline.backends.ported import has_only
from dlrm_pipeline.model.mlp import MLP
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import TableGroup
from dlrm_pipeline.training.sparse_lookup import plain_gather
from dlrm_pipeline.training.step import Step

ROW_UPDATE, GATHER, DOT, RELU = "row update", "gather", "fused dot", "fused ReLU"


def candidates(step: Step) -> list[str]:
    """The kernels that suit a step, in the order in which to try them. The list is the same on every rank."""
    has_device_tables = any(not group.place.on_host for group in step.lookup.groups)
    suits = {
        ROW_UPDATE: has_device_tables and step.recipe.table_optimizer != "adam",
        GATHER: has_device_tables,
        DOT: bool(step.lookup.groups) and fused_lookup.can_fuse_dot(step.model),
        RELU: any(mlp.can_fuse_relu for mlp in _mlps(step)),
    }
    return [name for name, is_suited in suits.items() if is_suited]


def with_kernel(step: Step, kept: Collection[str], name: str) -> list[str]:
    """A fused dot that reads the tables itself takes the gather's place."""
    replaced = GATHER if name == DOT and _reads_tables_directly(step) else None
    return [*(other for other in kept if other != replaced), name]


def use_kernels(step: Step, names: Collection[str]) -> None:
    """Switch these on, and the others off."""
    step.use_fast_paths(True, NumbaRowOptimizer)
    for group in _local_device_groups(step) if ROW_UPDATE in names else ():
        step.set_row_optimizer(group, TritonRowOptimizer)
    for mlp in _mlps(step):
        mlp.linear_relu = partial(linear_relu, step.dtype) if RELU in names and mlp.can_fuse_relu else None
    if _reads_tables_directly(step) and (GATHER in names or DOT in names):
        step.lookup.gather_on_device, step.logits = fused_lookup.defer, fused_lookup.gathered_logits
    else:
        step.lookup.gather_on_device = fused_lookup.gather if GATHER in names else plain_gather
        step.logits = Network.logits
    if DOT in names:
        step.logits = fused_lookup.fused_dot_logits


def _reads_tables_directly(step: Step) -> bool:
    """Whether each embedded vector is simply one row of one tensor on this device."""
    embeddings = step.model.embeddings
    is_one_tensor = step.world.size == 1 and len(embeddings.groups) == len(_local_device_groups(step)) == 1
    return is_one_tensor and not embeddings.has_lists and has_only(step.model, ("projections", "statistics"))


def _local_device_groups(step: Step) -> list[TableGroup]:
    return [group for group in step.lookup.groups if group.is_local and not group.place.on_host]


def _mlps(step: Step) -> list[MLP]:
    return [module for module in step.model.modules() if isinstance(module, MLP)]
