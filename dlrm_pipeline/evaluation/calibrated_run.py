"""Writing a calibrated run: the weights of its source, with a correction and with results of its own."""

import dataclasses
import shutil
import uuid
from pathlib import Path

import numpy as np

from dlrm_pipeline.base import files
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.held_out import score_outcomes
from dlrm_pipeline.metrics.importance import column_importance
from dlrm_pipeline.metrics.inspection import inspect_held_out
from dlrm_pipeline.metrics.outcomes import OutcomeAccumulator, Scores
from dlrm_pipeline.metrics.report import Report, render
from dlrm_pipeline.metrics.results import Results
from dlrm_pipeline.serving.run import Run
from dlrm_pipeline.storage import run_records, writing
from dlrm_pipeline.storage.profile import PROFILE_FILE, Profile, save_profile
from dlrm_pipeline.storage.run_records import METRICS_FILE, REPORT_FILE, RUN, SCORES_FILE, CalibrationRecord

_OUTDATED = (SCORES_FILE, REPORT_FILE, PROFILE_FILE, run_records.IMPORTANCE_FILE, run_records.TENSORBOARD_FOLDER)
_SPLITS = ("val", "test")


def write_calibrated_run(source: Run, calibration: CalibrationRecord, profile: Profile, out: Path) -> None:
    """The caller holds the lock of `out`."""
    folder = source.folder.folder
    record = dataclasses.replace(folder.record, id=uuid.uuid4().hex, calibration=calibration, replaces=None)
    with files.writing_to(out), writing.building(RUN, out) as built:
        for name in folder.files or filter(RUN.file_names.fullmatch, files.files_below(folder.path)):
            if not name.startswith(_OUTDATED):
                folder.check(name)
                (built / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder.path / name, built / name)
        folder.current()
        save_profile(profile, built)
        contents = writing.record_files(built)
        writing.write_marker(RUN, built, record, contents)
        if record.data:
            run = Run(built, source.device.type != "cpu", source.interaction)
            written = _write_results(run, out.resolve().name, with_report=(folder.path / REPORT_FILE).exists())
            record = record if SCORES_FILE in written else dataclasses.replace(record, held_out=None)
            writing.write_marker(RUN, built, record, contents | writing.record_files(built, written))


def _write_results(run: Run, name: str, with_report: bool) -> list[str]:
    """The source's held-out metrics no longer hold. They are measured anew, or without the dataset left empty."""
    record, outcomes = run.folder.record, run.encoder.schema.outcomes
    assert record.data is not None
    try:
        data = run.training_data()
    except PipelineError:
        empty = dict.fromkeys(_SPLITS, OutcomeAccumulator(outcomes).result())
        files.write_json(run.path / METRICS_FILE, run.metrics | empty)
        return [METRICS_FILE]
    scored = {split: score_outcomes(run.score_outcomes, data, split) for split in _SPLITS}
    metrics = run.metrics | {split: found for split, (found, _) in scored.items()}
    split = record.held_out.split if record.held_out else None
    results = Results(metrics, run.folder.history, split, scored[split][1] if split else Scores.join(outcomes, []))
    files.write_json(run.path / METRICS_FILE, metrics)
    if split:
        np.save(run.path / SCORES_FILE, results.scores.table)
    written = [METRICS_FILE, SCORES_FILE] if split else [METRICS_FILE]
    if with_report:
        importance = column_importance(run.score_outcomes, data, "val") if data.rows["val"] else {}
        page = render(
            name, record.recipe, record.data, results, importance, inspect_held_out(data, results, importance)
        )
        written += Report(page, importance).save(run.path)
    return written
