"""Snapshots of a run: weights, optimizer state and position. They do not depend on ranks or devices."""

import dataclasses
import shutil
from pathlib import Path

import torch

from dlrm_pipeline.base import files
from dlrm_pipeline.model import weights
from dlrm_pipeline.storage.run import HISTORY_FILE, RunFolder, snapshot_name
from dlrm_pipeline.training.state import State
from dlrm_pipeline.training.step import Step

_OPTIMIZER_FILE, _STATE_FILE = "optimizer.safetensors", "state.json"


def save(folder: RunFolder, step: Step, state: State) -> None:
    """Write a snapshot, then name it in run.json. A kill before that leaves the earlier ones in force."""
    path, world = folder.path / snapshot_name(state.step), step.world
    if path.name == folder.record["checkpoint"]:
        return
    try:
        world.by_leader(lambda: _write_shared(path, step, state))
        world.together(
            lambda: weights.save_tables(path, step.model, lambda group: step.tables[group].state, world.leads)
        )
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
        raise
    names = {"checkpoint": path.name, "best": None if state.best_step is None else snapshot_name(state.best_step)}
    world.by_leader(lambda: _commit(folder, names, state))
    folder.record |= names


def _write_shared(path: Path, step: Step, state: State) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    weights.save_dense(path, step.model)
    tensors = {name: value.clone() for name, value in step.dense_optimizer_state().items()}
    # Only a custom interaction, with dropout for one, draws from torch's generator.
    weights.save_tensors(path / _OPTIMIZER_FILE, tensors | {"generator": torch.get_rng_state()})
    files.write_json(path / _STATE_FILE, dataclasses.asdict(state))


def _commit(folder: RunFolder, names: dict[str, str | None], state: State) -> None:
    files.write_json(folder.path / HISTORY_FILE, state.history)
    folder.update(**names)
    folder.remove_unnamed_snapshots()


def restore(path: Path, step: Step) -> State:
    """Load the weights, and the state of any optimizer that is of the same kind as the saved one."""
    weights.load_weights(path, step.model, lambda group: step.tables[group].state)
    if not (path / _STATE_FILE).exists():  # An imported run has weights alone.
        return State()
    with weights.opened(path / _OPTIMIZER_FILE) as file:
        for name, value in step.dense_optimizer_state().items():
            if name in file.keys():  # noqa: SIM118
                value.copy_(file.get_tensor(name))
        torch.set_rng_state(file.get_tensor("generator"))
    state = State(**files.read_json(path / _STATE_FILE))
    for optimizer in step.tables.values():
        optimizer.steps.fill_(state.table_steps)
    return state
