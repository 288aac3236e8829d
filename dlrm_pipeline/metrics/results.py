"""A finished run's metrics, history and held-out scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dlrm_pipeline.base.console import DisplayTable
from dlrm_pipeline.metrics.collector import PARTS
from dlrm_pipeline.metrics.definitions import metric_names
from dlrm_pipeline.metrics.intervals import format_estimate, task_margins
from dlrm_pipeline.metrics.scores import Scores, Task
from dlrm_pipeline.storage.run_folder import RunFolder
from dlrm_pipeline.storage.run_records import Validation


@dataclass(frozen=True)
class Results:
    """What the report and a notebook show of a run."""

    metrics: dict[str, Any]
    history: list[Validation]
    split: str | None
    """The held-out split that `scores` are of. Without one, they have no rows."""
    scores: Scores

    @classmethod
    def of(cls, run: RunFolder) -> "Results":
        outcomes = run.encoder.schema.outcomes
        if held_out := run.record.held_out:
            return cls(run.metrics, run.history, held_out.split, Scores(outcomes, run.scores()))
        return cls(run.metrics, run.history, None, Scores.join(outcomes, []))

    @property
    def tasks(self) -> list[Task]:
        return self.scores.tasks

    def held_out_metrics(self, task: Task) -> dict[str, Any]:
        return task.within(self.metrics[self.split]) if self.split else {}

    @cached_property
    def margins(self) -> dict[Task, dict[str, float]]:
        """Half the width of the interval of each of `held_out_metrics`."""
        return task_margins(self.scores, self.metrics[self.split]) if self.split else {}

    def metrics_table(self, task: Task) -> DisplayTable:
        headings = {"val": "val", "test": "test"} | {name: f"{self.split}, {words}" for name, words in PARTS.items()}
        splits = {
            heading: task.within(self.metrics[name])
            for name, heading in headings.items()
            if self.metrics.get(name, {}).get("rows")
        }

        def cell(split: str, name: str) -> str:
            return format_estimate(splits[split][name], self.margins[task].get(name) if split == self.split else None)

        names = metric_names(next(iter(splits.values()), {}))
        rows = [[heading, *(cell(split, name) for split in splits)] for name, heading in names.items()]
        rows.append(["rows", *(f"{metrics['rows']:,}" for metrics in splits.values())])
        corner = f"metric of {task.name}" if len(self.tasks) > 1 else "metric"
        return DisplayTable({corner: str} | dict.fromkeys(splits, str), rows if splits else [])

    def metrics_html(self) -> str:
        return "".join(self.metrics_table(task).html() for task in self.tasks)
