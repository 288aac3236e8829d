"""--rerank: a click model puts each user's candidates in order."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline import registry
from dlrm_pipeline.errors import PipelineError, PipelineWarning, listing
from dlrm_pipeline.features.retrieval.catalogue import Catalogue, Pasts
from dlrm_pipeline.features.retrieval.users import Users
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.options.scoring import RecommendOptions
from dlrm_pipeline.reading.binding import find_column


class Reranker:
    """The model reads the user, the item, its own side tables, and any other of its columns that the users have."""

    def __init__(self, run: Any, catalogue: Catalogue, options: RecommendOptions) -> None:
        scorer, self.catalogue = registry.find(registry.LOAD_SCORER)(run, options.gpu), catalogue
        joins = scorer.encoder.enrichers.get("join")
        own = [spec for spec in options.join if joins and any(table.key == spec.key for table in joins.for_scoring)]
        self.scorer, schema = scorer.with_joins(own) if own else scorer, scorer.encoder.schema
        if find_column(catalogue.column, self.scorer.required_columns) is None:
            raise PipelineError(
                f"The model of --rerank does not read {catalogue.column}, so it cannot tell the candidates apart. "
                "Train it on a log that has the items under that name."
            )
        self.columns = [one.name for one in schema.inputs if one.name in scorer.required_columns or one.is_optional]
        self.columns += [name for name in scorer.required_columns if name not in self.columns]
        self.columns.pop(find_column(catalogue.column, self.columns) or 0)
        self._histories = [one.name for one in schema.having("history") if one.item == catalogue.column]
        self._times = [one.name for one in schema.having("time", "clock")]

    def reorder(self, users: Users, pasts: Pasts, scores: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, ...]:
        """The model's scores of the candidates, and their numbers, with the best first."""
        rows, places = np.nonzero(scores > -np.inf)
        columns = {name: self._values(name, users, pasts) for name in self.columns}
        table = {name: values.take(rows) for name, values in columns.items() if values is not None}
        table[self.catalogue.column] = self.catalogue.texts.take(items[rows, places])
        with warnings.catch_warnings():  # A few users' candidates are rightly unlike the training rows.
            warnings.filterwarnings("ignore", category=PipelineWarning)
            blocks = self.scorer.score_blocks(pa.table(table), ReadOptions()) if len(rows) else ()
            scores[rows, places] = np.concatenate([np.empty(0), *(predictions[:, 0] for _, predictions in blocks)])
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)

    def _values(self, name: str, users: Users, pasts: Pasts) -> Any:
        """Where the users lack the column, a time is left empty, and a history is that of the two-tower run."""
        if (index := find_column(name, list(users.columns))) is not None:
            return list(users.columns.values())[index]
        if name in self._times:
            return pa.nulls(len(users.keys), pa.string())
        if name in self._histories:
            offsets = np.append(0, np.count_nonzero(pasts.histories, axis=1).cumsum())
            return pa.LargeListArray.from_arrays(
                offsets, self.catalogue.texts.take(pasts.histories[pasts.histories > 0])
            )
        if name in self.scorer.required_columns:
            lacking = [one for one in self.columns if one not in (*users.columns, *self._times, *self._histories)]
            raise PipelineError(
                f"The model of --rerank reads {listing(lacking)}, which the users lack. Add that beside each user, "
                "with an empty cell where it is unknown, or train that model with --ignore."
            )
        return None
