"""What `evaluate` returns, and how it is shown."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from dlrm_pipeline.base.console import DisplayTable, Summary, percent
from dlrm_pipeline.evaluation.slices import Breakdown, Grouped, Measured
from dlrm_pipeline.metrics.collector import describe_parts
from dlrm_pipeline.metrics.definitions import format_metric, metric_names
from dlrm_pipeline.metrics.intervals import format_estimate
from dlrm_pipeline.metrics.scores import Task


class _Estimate(float):
    """A metric that is a plain number in a DataFrame, and is printed with its interval."""

    margin: float | None

    @classmethod
    def of(cls, found: Measured | Grouped, task: Task, name: str) -> Self | None:
        if (value := task.within(found.metrics)[name]) is None:
            return None
        estimate = cls(value)
        estimate.margin = task.within(found.margins).get(name) or None  # A single row shows no spread.
        return estimate

    def __str__(self) -> str:
        return format_estimate(self, self.margin)


@dataclass(repr=False)
class Evaluation:
    tasks: list[Task]
    source: str
    whole: Measured
    by_new_ids: dict[str, dict[str, Any]]
    """The metrics of the rows with `new_ids`, and of those with only `known_ids`. Empty if either are very few."""
    by: dict[str, Breakdown] = field(default_factory=dict)
    """For `by` and then for each column of `by_each`, under the columns' names."""
    grouped: Grouped | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.whole.metrics

    @property
    def slices(self) -> dict[str, dict[str, Any]]:
        """The metrics of each slice of the first entry of `by`."""
        first = next(iter(self.by.values()), None)
        return {value: found.metrics for value, found in first.slices.items()} if first else {}

    @property
    def group(self) -> dict[str, Any] | None:
        """The means over the groups, and their counts."""
        return self.grouped.metrics if self.grouped else None

    def __getitem__(self, metric: str) -> Any:
        return self.metrics[metric]

    def frame(self) -> Any:
        """A DataFrame with a row for each metric of each outcome and slice, with the ends of its 95% interval."""
        import pandas

        slices = [("", "", self.whole)]
        slices += [(by, value, found) for by, one in self.by.items() for value, found in one.slices.items()]
        records = []
        for task in self.tasks:
            for by, value, found in slices:
                metrics, margins = task.within(found.metrics), task.within(found.margins)
                for name in metric_names(metrics):
                    records.append([task.name, by, value, metrics["rows"], name, metrics[name], margins.get(name)])
        frame = pandas.DataFrame(records, columns=["outcome", "by", "value", "rows", "metric", "estimate", "margin"])
        estimate, margin = frame["estimate"].astype(float), frame.pop("margin").astype(float)
        return frame.assign(estimate=estimate, low=estimate - margin, high=estimate + margin)

    def tables(self) -> Summary:
        """The first table is `metrics`, and the first outcome's groups are `groups`."""
        tables: dict[str, DisplayTable] = {}
        for task in self.tasks:
            outcome = f"{task.name}: " if len(self.tasks) > 1 else ""
            for by, breakdown in (self.by or {"": Breakdown({}, False)}).items():
                heading = outcome + self.source + (f", by {by}" if by else "")
                tables[heading if tables else "metrics"] = self._slice_table(heading, task, breakdown)
            if self.grouped:
                heading = f"{outcome}within {self.grouped.metrics['column']}"
                tables[heading if "groups" in tables else "groups"] = _group_table(heading, task, self.grouped)
        return Summary(tables, list(dict.fromkeys(self._notes())))

    def _slice_table(self, heading: str, task: Task, breakdown: Breakdown) -> DisplayTable:
        names, rows = metric_names(task.within(self.metrics)), []
        labelled = [
            ("(empty)" if not value else value if breakdown.has_ranges else f"= {value}", found)
            for value, found in breakdown.slices.items()
        ]
        for label, found in [("all", self.whole), *labelled]:
            metrics = task.within(found.metrics)
            mean = metrics["mean" if task.is_regression else "click_rate"]
            rows.append([label, metrics["rows"], mean, *(_Estimate.of(found, task, name) for name in names)])
        formats: dict[str, Any] = {heading: str, "rows": "{:,}".format}
        formats |= {"mean": format_metric} if task.is_regression else {"rate" if task.index else "click rate": percent}
        return DisplayTable(formats | dict.fromkeys(names.values(), str), rows, absent="undefined")

    def _notes(self) -> Iterator[str]:
        yield "± is a 95% interval."
        yield from (f"{line}." for line in describe_parts(self.by_new_ids))
        for found in (self.whole, *(found for one in self.by.values() for found in one.slices.values())):
            for task in self.tasks:
                if reason := task.within(found.metrics).get("undefined"):
                    yield f"Undefined: {reason}."
        if group := self.group:
            for task in self.tasks:
                counts = task.within(group)
                outcome = f" for {task.name}" if len(self.tasks) > 1 else ""
                if left_out := counts.get("one_class_groups"):
                    yield f"{left_out:,} groups have one class only{outcome}, and so no AUC."
                if left_out := counts.get("groups_without_positive"):
                    yield f"{left_out:,} groups have no positive row{outcome}, and so no NDCG, recall or MRR."
            if empty := group["rows_without_value"]:
                yield f"{empty:,} rows have no value in {group['column']}, and are in no group."
        yield from self.notes

    def __repr__(self) -> str:
        return repr(self.tables())

    def _repr_html_(self) -> str:
        return self.tables()._repr_html_()


def _group_table(heading: str, task: Task, grouped: Grouped) -> DisplayTable:
    counts = task.within(grouped.metrics)
    rows = [
        [
            name if name.startswith("recall") else name.upper(),
            counts["groups" if name == "auc" else "ranked_groups"],
            _Estimate.of(grouped, task, name),
            by_chance,
        ]
        for name, by_chance in task.within(grouped.by_chance).items()
    ]
    formats: dict[str, Any] = {heading: str, "groups": "{:,}".format, "mean": str, "in random order": format_metric}
    return DisplayTable(formats, rows, absent="undefined")
