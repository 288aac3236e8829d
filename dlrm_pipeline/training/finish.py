"""The end of a run: score the best weights on the held-out rows, once, and write the results."""

from typing import Any

import numpy as np
import torch

from dlrm_pipeline.base import files
from dlrm_pipeline.metrics.held_out import identify, score_split
from dlrm_pipeline.metrics.importance import column_importance
from dlrm_pipeline.metrics.metrics import Scored, describe
from dlrm_pipeline.metrics.report import render
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.storage.run import METRICS_FILE, REPORT_FILE, SCORES_FILE
from dlrm_pipeline.training.loop import Loop


def finish(loop: Loop, report: bool) -> None:
    folder, data, world = loop.folder, loop.data, loop.step.world
    validation = loop.last_validation
    if loop.state.best_step not in (None, loop.state.step):
        world.together(lambda: load_weights(folder.best, loop.step.model))
        validation = None
    scored = {"val": validation or score_split(loop.probabilities, data, "val")}
    scored["test"] = score_split(loop.probabilities, data, "test")
    metrics = {split: found for split, (found, _) in scored.items()} | {"train": _training_facts(loop)}
    final = next((split for split in ("test", "val") if data.rows[split]), None)
    importance = column_importance(loop.probabilities, data, "val") if report and data.rows["val"] else {}

    def write() -> None:
        files.write_json(folder.path / METRICS_FILE, metrics)
        folder.metrics = metrics
        if final:
            _save_scores(loop, scored[final][1])
            folder.record["held_out"] = identify(data, final)
        if report:
            with files.replacing(folder.path / REPORT_FILE) as partial:
                partial.write_text(render(folder, importance), encoding="utf-8")
        folder.update(finished=True)

    world.by_leader(write)
    train = metrics["train"]
    loop.console.say(
        f"Trained in {train['seconds']:.1f} s at {train['rows_per_second']:,.0f} rows/s. "
        f"Kept the weights of step {train['best_step']:,}."
    )
    if data.rows["test"]:
        loop.console.say(f"Test, {data.rows['test']:,} rows: {describe(metrics['test'])}")
    loop.console.say(f"Wrote {folder.path}" + (f". Open {folder.path / REPORT_FILE} to judge it." if report else "."))


def _save_scores(loop: Loop, scored: Scored) -> None:
    with files.replacing(loop.folder.path / SCORES_FILE) as partial, partial.open("wb") as file:
        np.save(file, np.stack(scored))


def _training_facts(loop: Loop) -> dict[str, Any]:
    state, world = loop.state, loop.step.world
    rows = loop.schedule.rows_after(state.step)
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else f"CPU, threads: {torch.get_num_threads()}"
    return {
        "rows": rows,
        "steps": state.step,
        "best_step": state.best_step or state.step,
        "seconds": state.seconds,
        "rows_per_second": rows / state.seconds,
        "waiting_share": state.waiting_seconds / state.seconds,
        "device": device + (f", {world.size} ranks" if world.size > 1 else ""),
    }
