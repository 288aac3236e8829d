"""`compare`: runs side by side, with a paired confidence interval on each difference."""

import json
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.display import DisplayTable, Summary
from dlrm_pipeline.base.files import as_path
from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.metrics.held_out import score_split
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.metrics.metrics import METRICS, Predictions, format_metric
from dlrm_pipeline.options.base import flag, with_options
from dlrm_pipeline.options.serving import CompareOptions
from dlrm_pipeline.storage.run import RunFolder, open_run_folder

_ROUNDING = 1e-6
_HIGHER_IS_BETTER = {"auc": True, "logloss": False, "normalized_entropy": False, "pr_auc": True}


class _Entry(NamedTuple):
    name: str
    metrics: dict[str, Any]
    predictions: Predictions


@with_options(CompareOptions)
def compare(*runs: Any, **keywords: Any) -> Summary:
    """Compare runs, or their folders, with the first of them on the held-out rows that they were scored on.

    The result displays itself, and has the DataFrames `.metrics`, `.differences` and `.options`.
    """
    options = CompareOptions.parse(keywords)
    given: Any = runs[0] if len(runs) == 1 and isinstance(runs[0], list | tuple) else runs
    if len(given) + options.baseline < 2:
        raise PipelineError("Give two or more runs to compare, or one and --baseline.")
    folders = [_run_folder(run) for run in given]
    names = [folder.path.name for folder in folders]
    names = names if len(set(names)) == len(names) else [f"{index}: {run.path}" for index, run in enumerate(folders, 1)]
    entries = [
        _Entry(name, folder.held_out_metrics(), Predictions(*folder.scores()))
        for name, folder in zip(names, folders, strict=True)
    ]
    for folder, entry in zip(folders[1:], entries[1:], strict=True):
        _require_same_rows(folders[0], entries[0], folder, entry)
    split = folders[0].held_out().split
    if options.baseline:
        from dlrm_pipeline.evaluation.baseline import LogisticBaseline

        data = folders[0].training_data()
        entries.append(_Entry("logistic baseline", *score_split(LogisticBaseline(data), data, split)))
    tables = {"metrics": _metrics(entries), "differences": _differences(entries), "options": _options(names, folders)}
    notes = [f"On {entries[0].metrics['rows']:,} {split} rows. Intervals are paired and 95%; they do not cover seeds."]
    if "undefined" in entries[0].metrics:
        notes.append(f"Undefined: {entries[0].metrics['undefined']}.")
    return Summary(tables, notes)


def _run_folder(run: Any) -> RunFolder:
    folder = getattr(run, "folder", None)
    return folder if isinstance(folder, RunFolder) else open_run_folder(as_path(getattr(run, "path", run), "A run"))


def _require_same_rows(first: RunFolder, first_entry: _Entry, other: RunFolder, entry: _Entry) -> None:
    ours, theirs = (folder.held_out().checksums for folder in (first, other))
    same = (
        first_entry.metrics["rows"] == entry.metrics["rows"]
        and all(map(np.array_equal, first_entry.predictions[1:], entry.predictions[1:]))
        and all(ours[column] == theirs[column] for column in ours.keys() & theirs.keys())
    )
    if not same:
        raise PipelineError(
            f"{first.path} and {other.path} were scored on different rows, so they cannot be compared. Train both "
            "with the same inputs and split, or evaluate each on the same files."
        )


def _metrics(entries: list[_Entry]) -> DisplayTable:
    rows = [[entry.name, *(entry.metrics[name] for name in METRICS)] for entry in entries]
    return DisplayTable({"run": str} | dict.fromkeys(METRICS.values(), format_metric), rows, absent="undefined")


def _differences(entries: list[_Entry]) -> DisplayTable:
    first, rows = entries[0], []
    for entry in entries[1:]:
        for name, margin in margins(entry.predictions, entry.metrics["rows"], first.predictions).items():
            change = entry.metrics[name] - first.metrics[name]
            rows.append(
                [entry.name, METRICS[name], change, change - margin, change + margin, _verdict(name, change, margin)]
            )
    signed = dict.fromkeys(("difference", "low", "high"), "{:+.4f}".format)
    return DisplayTable({f"against {first.name}": str, "metric": str, **signed, "verdict": str}, rows, text_columns=2)


def _verdict(metric: str, change: float, margin: float) -> str:
    if abs(change) <= max(margin, _ROUNDING):
        return "within noise"
    if metric not in _HIGHER_IS_BETTER:
        return "higher" if change > 0 else "lower"
    return "better" if (change > 0) == _HIGHER_IS_BETTER[metric] else "worse"


def _options(names: list[str], folders: list[RunFolder]) -> DisplayTable:
    settings = [
        {flag(name): value for name, value in to_json(folder.record.recipe).items()}
        | {
            f"preprocess {flag(name)}": value
            for name, value in (folder.record.data.options if folder.record.data else {}).items()
        }
        for folder in folders
    ]
    rows = [[name, *(of_run.get(name) for of_run in settings)] for name in settings[0]]
    differing = [row for row in rows if len({json.dumps(value) for value in row[1:]}) > 1]
    return DisplayTable({"options that differ": str} | dict.fromkeys(names, str), differing)
