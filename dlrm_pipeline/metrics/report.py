"""report.html: one page, with no scripts and nothing to fetch."""

import base64
import io
from dataclasses import dataclass
from html import escape
from typing import Any

from dlrm_pipeline.base.display import DisplayTable, percent
from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.metrics.leaks import leak_warning
from dlrm_pipeline.metrics.metrics import METRICS, Predictions, format_metric
from dlrm_pipeline.options.base import flag
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import DataReference
from dlrm_pipeline.storage.run import RunFolder
from dlrm_pipeline.storage.run_records import Validation

_MAX_COLUMNS_SHOWN = 40
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem } p { color: #4b5563 } img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2rem .8rem; border-bottom: 1px solid #e5e7eb; overflow-wrap: anywhere }
.warnings { background: #fffbeb; border-left: 4px solid #d97706; padding: .6rem 2rem; overflow-wrap: anywhere }
.bar { background: #2563eb; height: .7rem }
"""


@dataclass(frozen=True)
class Results:
    """What the report and a notebook show of a run."""

    metrics: dict[str, Any]
    history: list[Validation]
    split: str | None
    """The held-out split that `predictions` are of, if there is one."""
    predictions: Predictions | None

    @classmethod
    def of(cls, run: RunFolder) -> "Results":
        if held_out := run.record.held_out:
            return cls(run.metrics, run.history, held_out.split, Predictions(*run.scores()))
        return cls(run.metrics, run.history, None, None)

    def metrics_table(self) -> DisplayTable:
        splits = {split: self.metrics[split] for split in ("val", "test") if self.metrics.get(split, {}).get("rows")}
        spread = margins(self.predictions, splits[self.split]["rows"]) if self.split and self.predictions else {}

        def cell(split: str, name: str) -> str:
            margin = f" ± {spread[name]:.4f}" if split == self.split and name in spread else ""
            return format_metric(splits[split][name]) + margin

        rows = [[label, *(cell(split, name) for split in splits)] for name, label in METRICS.items()]
        rows.append(["rows", *(f"{metrics['rows']:,}" for metrics in splits.values())])
        return DisplayTable({"metric": str} | dict.fromkeys(splits, str), rows if splits else [])

    def figure(self) -> Any:
        from dlrm_pipeline.metrics.plots import draw  # matplotlib takes half a second to import.

        return draw(self.history, self.predictions, self.split or "held-out")


def render(name: str, recipe: Recipe, data: DataReference, results: Results, importance: dict[str, float]) -> str:
    reasons = [
        f"Undefined on {split}: {metrics['undefined']}."
        for split, metrics in results.metrics.items()
        if "undefined" in metrics
    ]
    options = [[flag(key), value] for key, value in to_json(recipe).items()]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Run {escape(name)}</title><style>{_STYLE}</style></head><body>
<h1>Run {escape(name)}</h1>
<p>Trained on {data.rows["train"]:,} rows of {escape(data.path)}.</p>
{_review(data, leak_warning(results.metrics, data, importance))}<h2>Metrics</h2>{results.metrics_table().html()}
<p>± is a 95% interval. Normalised entropy below 1 beats a constant guess. {escape(" ".join(reasons))}</p>
<h2>Learning curves, ROC and calibration</h2>{_charts(results)}
<h2>Which columns matter</h2>{_importance(importance)}
{_search(results.metrics["train"].get("search"))}<h2>Speed</h2>{_speed(results.metrics["train"]).html()}
<h2>Options</h2>{DisplayTable({"option": str, "value": str}, options, text_columns=2).html()}
</body></html>
"""


def _review(data: DataReference, leak: str | None) -> str:
    messages = [*([leak] if leak else []), *(finding.message for finding in data.findings)]
    items = "".join(f"<li>{escape(message)}</li>" for message in messages)
    return f'<h2>Review of the data</h2><ul class="warnings">{items}</ul>\n' if items else ""


def _charts(results: Results) -> str:
    image = io.BytesIO()
    results.figure().savefig(image, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<img alt="Log loss and AUC by epoch, the ROC curve and the calibration curve" src="{source}">'


def _importance(importance: dict[str, float]) -> str:
    if not importance:
        return "<p>This needs validation rows.</p>"
    largest, shown = max(*importance.values(), 1e-9), list(importance.items())[:_MAX_COLUMNS_SHOWN]
    rows = "".join(
        f'<tr><td>{escape(name)}</td><td style="text-align:right">{rise:+.4f}</td>'
        f'<td style="width:24rem"><div class="bar" style="width:{max(rise, 0) / largest:.1%}"></div></td></tr>'
        for name, rise in shown
    )
    return (
        f"<p>The rise in log loss on a sample of validation rows when one column is shuffled ({len(shown)} of "
        f"{len(importance)} columns). Columns that say the same thing share their credit.</p><table>{rows}</table>"
    )


def _search(search: dict[str, Any] | None) -> str:
    if not search:
        return ""
    first = search["trials"][0]["options"]
    rows = [
        [
            f"trial {number}",
            " ".join(f"{flag(name)} {value}" for name, value in trial["options"].items() if value != first[name]),
            trial["status"],
            trial["auc"],
            trial["logloss"],
        ]
        for number, trial in enumerate(search["trials"], 1)
    ]
    formats: dict[str, Any] = {"": str, "changes": str, "status": str, "AUC": format_metric, "log loss": format_metric}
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
