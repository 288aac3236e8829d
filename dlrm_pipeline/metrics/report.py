"""report.html: one page, with no scripts and nothing to fetch."""

import base64
import io
from html import escape
from typing import Any

from dlrm_pipeline.base.display import Table, percent
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.metrics.metrics import METRICS, Scored, number
from dlrm_pipeline.options.base import flag
from dlrm_pipeline.storage.run import RunFolder

_MOST_COLUMNS = 40
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem } p { color: #4b5563 } img { width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2rem .8rem; border-bottom: 1px solid #e5e7eb; overflow-wrap: anywhere }
.bar { background: #2563eb; height: .7rem }
"""


def held_out_scores(folder: RunFolder) -> tuple[Scored | None, str]:
    held_out = folder.record["held_out"]
    return (Scored(*folder.scores()), held_out["split"]) if held_out else (None, "held-out")


def metrics_table(folder: RunFolder) -> Table:
    scored, final = held_out_scores(folder)
    splits = {split: folder.metrics[split] for split in ("val", "test") if folder.metrics.get(split, {}).get("rows")}
    spread = margins(scored, splits[final]["rows"]) if scored else {}

    def cell(split: str, name: str) -> str:
        return number(splits[split][name]) + (f" ± {spread[name]:.4f}" if split == final and name in spread else "")

    rows = [[label, *(cell(split, name) for split in splits)] for name, label in METRICS.items()]
    rows.append(["rows", *(f"{metrics['rows']:,}" for metrics in splits.values())])
    return Table({"metric": str} | dict.fromkeys(splits, str), rows if splits else [])


def render(folder: RunFolder, importance: dict[str, float]) -> str:
    record, name = folder.record, escape(folder.path.resolve().name)
    reasons = [
        f"Undefined on {split}: {metrics['undefined']}."
        for split, metrics in folder.metrics.items()
        if "undefined" in metrics
    ]
    options = [[flag(key), value] for key, value in record["recipe"].items()]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Run {name}</title><style>{_STYLE}</style></head><body>
<h1>Run {name}</h1>
<p>Trained on {record["data"]["rows"]["train"]:,} rows of {escape(record["data"]["path"])}.</p>
<h2>Metrics</h2>{metrics_table(folder).html()}
<p>± is a 95% interval. Normalised entropy below 1 beats a constant guess. {escape(" ".join(reasons))}</p>
<h2>Learning curves, ROC and calibration</h2>{_charts(folder)}
<h2>Which columns matter</h2>{_importance(importance)}
<h2>Speed</h2>{_speed(folder.metrics["train"]).html()}
<h2>Options</h2>{Table({"option": str, "value": str}, options, text_columns=2).html()}
</body></html>
"""


def _charts(folder: RunFolder) -> str:
    from dlrm_pipeline.metrics.plots import draw

    image = io.BytesIO()
    draw(folder.history, *held_out_scores(folder)).savefig(image, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<img alt="Log loss and AUC by epoch, the ROC curve and the calibration curve" src="{source}">'


def _importance(importance: dict[str, float]) -> str:
    if not importance:
        return "<p>This needs validation rows.</p>"
    largest, shown = max(*importance.values(), 1e-9), list(importance.items())[:_MOST_COLUMNS]
    rows = "".join(
        f'<tr><td>{escape(name)}</td><td style="text-align:right">{rise:+.4f}</td>'
        f'<td style="width:24rem"><div class="bar" style="width:{max(rise, 0) / largest:.1%}"></div></td></tr>'
        for name, rise in shown
    )
    return (
        f"<p>The rise in log loss on a sample of validation rows when one column is shuffled ({len(shown)} of "
        f"{len(importance)} columns). Columns that say the same thing share their credit.</p><table>{rows}</table>"
    )


def _speed(train: dict[str, Any]) -> Table:
    rows = [
        ["rows per second", f"{train['rows_per_second']:,.0f}"],
        ["seconds in training steps", f"{train['seconds']:,.1f}"],
        ["share of them waiting for data", percent(train["waiting_share"])],
        ["steps", f"{train['steps']:,}"],
        ["step of the best weights", f"{train['best_step']:,}"],
    ]
    return Table({"device": str, train["device"]: str}, rows)
