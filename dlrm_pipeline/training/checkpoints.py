"""Snapshots of a run: weights, optimizer state and position. They do not depend on ranks or devices."""

from collections.abc import Callable
from pathlib import Path

import torch

from dlrm_pipeline.base import files, records
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.model import weights
from dlrm_pipeline.storage.run_folder import RunFolder, Snapshot, snapshot_name
from dlrm_pipeline.storage.run_records import HISTORY_FILE
from dlrm_pipeline.storage.writing import Files, record_files
from dlrm_pipeline.training.schedule import TrainingState
from dlrm_pipeline.training.step import Step

_OPTIMIZER_FILE, _STATE_FILE = "optimizer.safetensors", "state.json"


def save(run: RunFolder, step: Step, state: TrainingState, validation_pending: bool = False) -> None:
    """Write a snapshot, then name it in run.json. A kill before that leaves the earlier ones in force."""
    name, world = snapshot_name(state.step, validation_pending), step.world
    if name == run.record.checkpoint:
        return
    try:
        world.run_on_leader(lambda: (run.path / name).mkdir(exist_ok=True))
        split = step.save_spread_tables(run.path / name)
        written = world.all_gather_object(world.run_on_all_ranks(lambda: _write(run.path / name, step, state, split)))
    except OSError:
        if world.is_leader:
            run.remove_stale_snapshots()
        raise

    def commit() -> None:
        files.write_json(run.path / HISTORY_FILE, records.to_json(state.history))
        best = None if state.best_step is None else snapshot_name(state.best_step)
        run.commit({file: entry for part in written for file, entry in part.items()}, checkpoint=name, best=best)

    world.run_on_leader(commit)
    if not world.is_leader:
        run.reload()


def _write(path: Path, step: Step, state: TrainingState, split_tables: list[str]) -> Files:
    """Write this rank's part of a snapshot."""
    names = weights.save_tables(path, step.model, lambda group: step.tables[group].state, step.world.is_leader)
    names += split_tables
    if step.world.is_leader:
        tensors = {name: value.clone() for name, value in step.dense_optimizer_state().items()}
        tensors["generator"] = torch.get_rng_state()
        if step.world.device.type == "cuda":
            tensors["cuda_generator"] = torch.cuda.get_rng_state(step.world.device)
        weights.save_tensors(path / _OPTIMIZER_FILE, tensors)
        files.write_json(path / _STATE_FILE, records.to_json(state))
        names += [*weights.save_dense(path, step.model), _OPTIMIZER_FILE, _STATE_FILE]
    return record_files(path.parent, [f"{path.name}/{name}" for name in names])


def read_state(snapshot: Snapshot) -> TrainingState:
    return snapshot.folder.read_json(f"{snapshot.name}/{_STATE_FILE}", TrainingState)


def restore(snapshot: Snapshot, step: Step) -> TrainingState:
    """Load the weights, and the state of each optimizer that is of the same kind as the saved one."""
    weights.load_weights(snapshot, step.model, lambda group: step.tables[group].state)
    return restore_optimizers(snapshot, step)


def restore_optimizers(
    snapshot: Snapshot, step: Step, place: Callable[[Tensors, Tensors], None] | None = None
) -> TrainingState:
    """All but the tables' rows. `place` copies saved tensors into those of a model with more columns."""
    if snapshot.folder.record.data is None:  # An imported run has weights alone.
        return TrainingState()
    saved = weights.read_tensors(snapshot, _OPTIMIZER_FILE)
    try:
        if snapshot.recipe.optimizer == step.recipe.optimizer:
            (place or _copy_all)(saved, step.dense_optimizer_state())
        torch.set_rng_state(saved["generator"])
    except (KeyError, RuntimeError) as error:
        raise snapshot.folder.damaged(f"{snapshot.name}/{_OPTIMIZER_FILE}", error) from error
    if step.world.device.type == "cuda" and "cuda_generator" in saved:
        torch.cuda.set_rng_state(saved["cuda_generator"], step.world.device)
    state = read_state(snapshot)
    if snapshot.recipe.table_optimizer != step.recipe.table_optimizer:
        state.table_steps = 0
    for optimizer in step.tables.values():
        optimizer.steps.fill_(state.table_steps)
    return state


def _copy_all(saved: Tensors, targets: Tensors) -> None:
    for name, target in targets.items():
        target.copy_(saved[name])
