"""The end of a run: score the best weights on the held-out rows, once, and write the results."""

from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import files
from dlrm_pipeline.metrics.held_out import identify, score_split
from dlrm_pipeline.metrics.importance import column_importance
from dlrm_pipeline.metrics.report import Results, render
from dlrm_pipeline.model.devices import describe_device
from dlrm_pipeline.model.weights import load_weights
from dlrm_pipeline.storage.run import HISTORY_FILE, METRICS_FILE, REPORT_FILE, RUN, SCORES_FILE, TENSORBOARD_FOLDER
from dlrm_pipeline.storage.writing import record_files
from dlrm_pipeline.training.loop import Loop


def finish(loop: Loop, out: Path, report: bool) -> dict[str, Any]:
    """Returns the content of metrics.json. `out` is the folder that the user named."""
    run, data, validation = loop.run, loop.data, loop.last_validation
    if loop.state.best_step not in (None, loop.state.step):
        loop.world.run_on_all_ranks(lambda: run.read_best(lambda snapshot: load_weights(snapshot, loop.step.model)))
        validation = None
    scored = {"val": validation or score_split(loop.score_arrays, data, "val")}
    scored["test"] = score_split(loop.score_arrays, data, "test")
    metrics = {split: own for split, (own, _) in scored.items()} | {"train": _training_metrics(loop)}
    split = next((split for split in ("test", "val") if data.rows[split]), None)
    results = Results(metrics, loop.state.history, split, scored[split][1] if split else None)
    importance = column_importance(loop.score_arrays, data, "val") if report and data.rows["val"] else {}

    def write() -> None:
        files.write_json(run.path / METRICS_FILE, metrics)
        names = [METRICS_FILE, HISTORY_FILE]
        if results.predictions:
            with files.replacing(run.path / SCORES_FILE) as partial, partial.open("wb") as file:
                np.save(file, np.stack(results.predictions))
            names.append(SCORES_FILE)
        if report and run.record.data:
            page = render(out.resolve().name, run.record.recipe, run.record.data, results, importance)
            with files.replacing(run.path / REPORT_FILE) as partial:
                partial.write_text(page, encoding="utf-8", errors="replace")
            names.append(REPORT_FILE)
        ours = filter(RUN.file_names.fullmatch, files.files_below(run.path))
        names += [name for name in ours if name.startswith(TENSORBOARD_FOLDER)]
        run.remove_stale_snapshots()
        run.commit(record_files(run.path, names), held_out=identify(data, split) if split else None, finished=True)

    loop.world.run_on_leader(write)
    return metrics


def _training_metrics(loop: Loop) -> dict[str, Any]:
    state, world = loop.state, loop.world
    rows = loop.schedule.rows_after(state.step)
    return {
        "rows": rows,
        "steps": state.step,
        "best_step": state.best_step or state.step,
        "seconds": state.seconds,
        "rows_per_second": rows / state.seconds,
        "waiting_share": state.waiting_seconds / state.seconds,
        "device": describe_device(world.device) + (f", {world.size} ranks" if world.size > 1 else ""),
    }
