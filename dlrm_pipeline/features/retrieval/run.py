"""An open two-tower run."""

import copy
from collections.abc import Iterator
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, NoReturn, Self

from dlrm_pipeline import registry
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.features.retrieval.catalogue import Catalogue
from dlrm_pipeline.features.retrieval.finish import metrics_table
from dlrm_pipeline.features.retrieval.measuring import RankingObjective
from dlrm_pipeline.features.retrieval.recommender import Recommender
from dlrm_pipeline.features.retrieval.vectors import tower_vectors
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.options.user_code import UserCode
from dlrm_pipeline.training.trained_run import TrainedRun


class RetrievalRun(TrainedRun):
    """Pass it to `recommend`. It computes the items' vectors on first use, and keeps them."""

    def __init__(self, path: Path, gpu: bool = False, code: UserCode | None = None, threads: int | None = None) -> None:
        super().__init__(path, gpu, code)
        self.threads = threads
        self.refusal = (
            f"{path} learned from positives alone, so it ranks items and predicts no probability. Use recommend, "
            "embeddings or refresh. Its recall is in its metrics.json."
        )

    @cached_property
    def recommender(self) -> Recommender:
        return Recommender(self.load_best(), Catalogue(self.encoder, self.encoder is not self.folder.encoder))

    def with_joins(self, join: Any) -> Self:
        """A copy with other tables of the items, given as for the option `join`."""
        run = copy.copy(self)
        run.encoder = self.encoder.with_options(ReadOptions.parse({"join": join}))
        vars(run).pop("recommender", None)
        return run

    def predict(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise PipelineError(self.refusal)

    def vectors(self, column: str, users: Any, console: Console) -> tuple[Any, Iterator[Any]]:
        """For `embeddings`."""
        return tower_vectors(self.recommender, column, users, console)

    def __repr__(self) -> str:
        measured = [split for split in ("val", "test") if self.metrics and self.metrics[split]["rows"]]
        described = "; ".join(f"{split} {RankingObjective(()).describe(self.metrics[split])}" for split in measured)
        return f"Run({str(self.path)!r}: {described or 'no held-out metrics'})"

    def _repr_html_(self) -> str:
        return f"<p>Run <code>{escape(str(self.path))}</code></p>{metrics_table(self.metrics).html()}"


def open_retrieval_run(run: Any, gpu: bool) -> RetrievalRun:
    if not isinstance(run, RetrievalRun) or (gpu and run.device.type == "cpu"):
        run = registry.find(registry.LOAD)(run, gpu=gpu)
    if not isinstance(run, RetrievalRun):
        raise PipelineError(
            "recommend takes a run whose data was preprocessed with --implicit ITEM_COL --per USER_COL. A click model "
            "can then order its candidates, with --rerank."
        )
    return run
