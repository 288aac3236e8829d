"""The end of a two-tower run: measure it beside the baselines, on the same rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlrm_pipeline.base.console import DisplayTable
from dlrm_pipeline.features.retrieval.baselines import Neighbours, popular_items
from dlrm_pipeline.features.retrieval.measuring import (
    NDCG,
    RECALL,
    HeldOutEvents,
    K,
    Method,
    measure,
    ranks_of,
    sampled_events,
)
from dlrm_pipeline.features.retrieval.recommender import Recommender
from dlrm_pipeline.metrics.definitions import format_metric
from dlrm_pipeline.metrics.intervals import NORMAL_QUANTILE
from dlrm_pipeline.training.loop import Loop
from dlrm_pipeline.training.results import Conclusion, commit_results, training_metrics
from dlrm_pipeline.training.trainer import Trainer

_MAX_ROWS, _MAX_SCORES = 50_000, 1 << 33
_MIN_ROWS_TO_WARN = 500
_SPLITS = {"val": "Validation", "test": "Test"}
_BASELINES = {"neighbours": "item-to-item neighbours", "popularity": "the most popular items"}


def train_and_finish(trainer: Trainer, train_first: Callable[[], Loop]) -> Conclusion:
    loop, data = train_first(), trainer.data
    assert loop.run and isinstance(loop.held_out, HeldOutEvents)
    loop.restore_best()
    catalogue = loop.held_out.catalogue
    recommender, neighbours = Recommender(loop.step.model, catalogue), Neighbours(catalogue, data)
    baselines: dict[str, Method] = {
        "neighbours": partial(neighbours.best, k=K),
        "popularity": partial(popular_items, catalogue, k=K),
    }
    metrics: dict[str, Any] = {}
    for split in _SPLITS:
        events = sampled_events(data, split, min(_MAX_ROWS, _MAX_SCORES // len(catalogue)))
        ranks = ranks_of(lambda pasts: recommender.best(pasts, K)[1], catalogue, events)
        metrics[split] = measure(ranks)
        for name, method in baselines.items():
            metrics[split][name] = _beside(ranks_of(method, catalogue, events), ranks)
    metrics["train"] = training_metrics(trainer, loop.step.recipe, loop.state)
    commit_results(loop.run, metrics, loop.state.history)
    table = [f"\n{metrics_table(metrics)}\n"] if metrics["val"]["rows"] or metrics["test"]["rows"] else []
    lines = [*table, *_notes(metrics), f"Wrote {trainer.plan.out}. Pass it to recommend, with a file of users."]
    return Conclusion(metrics["train"], lines, _warnings(metrics["test" if metrics["test"]["rows"] else "val"]))


def _beside(ranks: np.ndarray, of_model: np.ndarray) -> dict[str, Any]:
    """A baseline's metrics, and half the width of the 95% interval of its difference in recall from the model."""
    differences = ((of_model <= K).astype(float) - (ranks <= K))[~np.isnan(ranks)]
    margin = float(NORMAL_QUANTILE * differences.std() / len(differences) ** 0.5) if len(differences) else None
    metrics = measure(ranks)
    return {RECALL: metrics[RECALL], NDCG: metrics[NDCG], "margin": margin}


def metrics_table(metrics: dict[str, Any]) -> DisplayTable:
    rows = []
    for split, title in _SPLITS.items():
        if (own := metrics.get(split)) and own["rows"]:
            rows.append([f"{title}, {own['rows']:,} rows", "two towers", own[RECALL], own[NDCG], None])
            for name, words in _BASELINES.items():
                lead = f"{own[RECALL] - own[name][RECALL]:+.4f} ± {own[name]['margin']:.4f}"
                rows.append(["", words, own[name][RECALL], own[name][NDCG], lead])
    formats: dict[str, Any] = {"rows": str, "method": str, f"recall@{K}": format_metric, f"NDCG@{K}": format_metric}
    return DisplayTable(formats | {"lead in recall": str}, rows, text_columns=2, absent="")


def _notes(metrics: dict[str, Any]) -> list[str]:
    repeats, others = (sum(metrics[split][name] for split in _SPLITS) for name in ("repeats", "rows"))
    share = f"{repeats / (repeats + others or 1):.1%} of the held-out rows repeat an item that their user had"
    return [f"{share}, and are not measured. To recommend such items too, pass --include-seen."] if repeats else []


def _warnings(metrics: dict[str, Any]) -> list[str]:
    if metrics["rows"] >= _MIN_ROWS_TO_WARN and not metrics[RECALL]:
        return ["The model found no held-out row's item. Check that those items are in the training rows too."]
    return [
        f"The model has a lower recall than {words}. Check that the items of the held-out rows are like those of the "
        "training rows, add their tags with --join, or try more --epochs."
        for name, words in _BASELINES.items()
        if metrics["rows"] and metrics[name][RECALL] - metrics[RECALL] > metrics[name]["margin"]
    ]
