"""report.html: one page, with no scripts and nothing to fetch."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import DisplayTable, percent
from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.checks.leaks import find_suspicious_metrics
from dlrm_pipeline.checks.verdict import find_problems, gain_over_constant, heading_of
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.definitions import METRICS, REGRESSION_METRICS, format_metric
from dlrm_pipeline.metrics.intervals import format_estimate
from dlrm_pipeline.metrics.scores import Task
from dlrm_pipeline.options.declaration import flag
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.reporting.importance import Importance
from dlrm_pipeline.reporting.segments import Inspection, Segment
from dlrm_pipeline.storage.dataset import DataReference
from dlrm_pipeline.storage.run_records import IMPORTANCE_FILE, REPORT_FILE

_MAX_COLUMNS_SHOWN = 40
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem } h3 { font-size: 1rem } p { color: #4b5563 } img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
td, th { padding: .2rem .8rem; border-bottom: 1px solid #e5e7eb; overflow-wrap: break-word; max-width: 34rem }
td:first-child { min-width: 4rem }
.metrics { display: flex; flex-wrap: wrap; column-gap: 2rem; align-items: start }
td[style$=right], th[style$=right] { white-space: nowrap }
.warnings, .healthy { border-left: 4px solid; padding: .6rem 2rem; overflow-wrap: anywhere }
.warnings { background: #fffbeb; border-color: #d97706 } .healthy { background: #f0fdf4; border-color: #16a34a }
li + li { margin-top: .5rem } .bar { background: #2563eb; height: .7rem }
"""


class Report(NamedTuple):
    page: str
    importance: Importance

    def save(self, run: Path) -> list[str]:
        """Returns the names of the files."""
        with files.replacing(run / REPORT_FILE) as path:
            path.write_text(self.page, encoding="utf-8", errors="replace")
        if not self.importance:
            return [REPORT_FILE]
        files.write_json(run / IMPORTANCE_FILE, self.importance)
        return [REPORT_FILE, IMPORTANCE_FILE]


def render(
    name: str, recipe: Recipe, data: DataReference, results: Results, importance: Importance, inspection: Inspection
) -> str:
    options = [[flag(key), value] for key, value in to_json(recipe).items()]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Run {escape(name)}</title><style>{_STYLE}</style></head><body>
<h1>Run {escape(name)}</h1>
<p>Trained on {data.rows["train"]:,} rows of {escape(data.path)}.</p>
<h2>Verdict</h2>{_verdict(recipe, results, inspection, data, importance)}
{_review(data)}<h2>Metrics</h2>{_metrics(results)}
<h2>Learning curves and calibration</h2>{_charts(results)}
<h2>Worst segments</h2>{_segments(results, inspection)}
<h2>Which columns matter</h2>{_importance(results, importance)}
{_search(results.metrics["train"].get("search"))}<h2>Speed</h2>{_speed(results.metrics["train"]).html()}
<h2>Options</h2>{DisplayTable({"option": str, "value": str}, options, text_columns=2).html()}
</body></html>
"""


def _list(style: str, items: list[str]) -> str:
    return f'<ul class="{style}">{"".join(f"<li>{item}</li>" for item in items)}</ul>'


def _heading(results: Results, task: Task) -> str:
    return f"<h3>{escape(task.name)}</h3>" if len(results.tasks) > 1 else ""


def _verdict(
    recipe: Recipe, results: Results, inspection: Inspection, data: DataReference, importance: Importance
) -> str:
    leak = find_suspicious_metrics(results.metrics, data, importance)
    problems = [*([leak] if leak else []), *find_problems(results, inspection.counts, recipe.schedule == "frozen")]
    if problems:
        items = [f"<b>{escape(heading_of(one))}.</b> {escape(one.message)}" for one in problems]
        return _list("warnings", items)
    gains = [
        f"the {'squared error' if task.is_regression else 'log loss'}"
        f"{f' of {task.name}' if len(results.tasks) > 1 else ''} by {gain[0]:.1%}"
        for task in results.tasks
        if (gain := gain_over_constant(results, task))
    ]
    summary = f"Against the best single guess, the model lowers {', '.join(gains)} on the {results.split} rows."
    summary += " The review of the data has warnings, below." if data.findings else ""
    return _list("healthy", [f"<b>No problem found.</b> {escape(summary)}"])


def _review(data: DataReference) -> str:
    items = [escape(finding.message) for finding in data.findings]
    return f"<h2>Review of the data</h2>{_list('warnings', items)}\n" if items else ""


def _metrics(results: Results) -> str:
    if not results.split:
        return "<p>This needs validation or test rows.</p>"
    notes = ["± is a 95% interval."]
    if not all(task.is_regression for task in results.tasks):
        notes.append("Normalised entropy below 1 beats a constant guess.")
    if any(task.is_regression for task in results.tasks):
        notes.append("R² above 0 beats a constant guess.")
    for split in ("val", "test"):
        for task in results.tasks:
            if reason := task.within(results.metrics[split]).get("undefined"):
                notes.append(f"Undefined on {split}{f' for {task.name}' if task.index else ''}: {reason}.")
    return f'<div class="metrics">{results.metrics_html()}</div><p>{escape(" ".join(notes))}</p>'


def _charts(results: Results) -> str:
    """The outcomes' names are headings of the page, since the charts' font has no letters for many languages."""
    from dlrm_pipeline.reporting.plots import Charts, charts_of

    def image(charts: Charts, description: str) -> str:
        svg = io.BytesIO()
        charts.savefig(svg, format="svg", metadata={"Date": None})
        return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'

    if len(results.tasks) == 1:
        return image(charts_of(results), "Learning curves, and the errors and calibration of the held-out rows")
    curves = Charts(1)
    curves.add_learning_curves(results.history, results.scores.outcomes)
    parts = [image(curves, "Learning curves")]
    for task in results.tasks:
        charts = Charts(1)
        charts.add_outcomes({"": results.scores.predictions(task)}, results.split or "held-out")
        parts += [_heading(results, task), image(charts, "The errors and calibration of the held-out rows")]
    return "".join(parts)


def _segments(results: Results, inspection: Inspection) -> str:
    if not any(found.weakest or found.biased for found in inspection.segments.values()):
        return "<p>This needs more held-out rows.</p>"
    parts = [
        f"<p>Among the values and ranges of each column, on {inspection.counts.rows:,} {results.split} rows. To look "
        "closer, use <code>evaluate RUN FILE --by COLUMN</code>.</p>"
    ]
    for task, found in inspection.segments.items():
        weakest = "highest RMSE" if task.is_regression else "lowest AUC"
        parts += [_heading(results, task), _segment_table(weakest, task, found.weakest)]
        parts.append(
            _segment_table("most biased", task, found.biased)
            or "<p>No segment is predicted too high or too low, beyond chance and any bias of all rows.</p>"
        )
    return "".join(parts)


def _segment_table(title: str, task: Task, segments: list[Segment]) -> str:
    shown = ("rmse", "bias") if task.is_regression else ("auc", "calibration")
    mean: dict[str, Any] = {"mean": format_metric} if task.is_regression else {"rate": percent}
    formats = {title: str, "value": str, "rows": "{:,}".format, **mean}
    rows = [
        [
            *(one.column, one.value, one.metrics["rows"], one.metrics["mean" if task.is_regression else "click_rate"]),
            *(format_estimate(one.metrics[name], one.margins.get(name)) for name in shown),
        ]
        for one in segments
    ]
    formats |= {(METRICS | REGRESSION_METRICS)[name]: str for name in shown}
    return DisplayTable(formats, rows, text_columns=2).html() if rows else ""


def _importance(results: Results, importance: Importance) -> str:
    if not importance:
        return "<p>This needs validation rows.</p>"
    columns = len(next(iter(importance.values())))
    shown = min(columns, _MAX_COLUMNS_SHOWN if len(importance) == 1 else _MAX_COLUMNS_SHOWN // 2)
    losses = dict.fromkeys("RMSE" if task.is_regression else "log loss" for task in results.tasks)
    parts = [
        f"<p>The rise in {' or '.join(losses)} on a sample of validation rows when one column is shuffled "
        f"({shown} of {columns} columns). Columns that say the same thing share their "
        "credit.</p>"
    ]
    for outcome, rises in importance.items():
        largest = max(*rises.values(), 1e-9)
        rows = "".join(
            f'<tr><td>{escape(name)}</td><td style="text-align:right">{rise:+.4f}</td>'
            f'<td style="width:24rem"><div class="bar" style="width:{max(rise, 0) / largest:.1%}"></div></td></tr>'
            for name, rise in list(rises.items())[:shown]
        )
        parts.append((f"<h3>{escape(outcome)}</h3>" if len(importance) > 1 else "") + f"<table>{rows}</table>")
    return "".join(parts)


def _search(search: dict[str, Any] | None) -> str:
    if not search:
        return ""
    trials, first = search["trials"], search["trials"][0]["options"]
    shown = {key: heading for key, heading in (METRICS | REGRESSION_METRICS).items() if key in trials[0]}
    if any(trial.get("outcomes") for trial in trials):
        shown["loss"] = "loss of all outcomes"
    rows = [
        [
            f"trial {number}",
            " ".join(f"{flag(name)} {value}" for name, value in trial["options"].items() if value != first[name]),
            trial["status"],
            *(trial.get(key) for key in shown),
        ]
        for number, trial in enumerate(trials, 1)
    ]
    formats: dict[str, Any] = {"": str, "changes": str, "status": str} | dict.fromkeys(shown.values(), format_metric)
    judges = f"{search['folds']} folds of the training rows" if search["folds"] else "the validation rows"
    return (
        f"<h2>Trials</h2><p>Judged on {judges}. The model is the mean of {len(search['members'])} of them, and the "
        f"learning curves, speed and options are those of the first. To train that one alone: "
        f"<code>{escape(search['flags'])}</code></p>{DisplayTable(formats, rows, text_columns=3).html()}"
    )


def _speed(train: dict[str, Any]) -> DisplayTable:
    rows = [
        ["rows per second", f"{train['rows_per_second']:,.0f}"],
        ["seconds in training steps", f"{train['seconds']:,.1f}"],
        ["share of them waiting for data", percent(train["waiting_share"])],
        ["steps", f"{train['steps']:,}"],
        ["step of the best weights", f"{train['best_step']:,}"],
    ]
    return DisplayTable({"device": str, train["device"]: str}, rows)
