"""--rerank: a click model puts each user's candidates in order."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline import registry
from dlrm_pipeline.base.durations import parse_duration
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing, warn
from dlrm_pipeline.features.retrieval.catalogue import Catalogue, Pasts
from dlrm_pipeline.features.retrieval.users import Users
from dlrm_pipeline.options.join_specs import JoinSpec
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.binding import find_column


class Reranker:
    """It gives the model each column that the model's own side tables and histories do not."""

    def __init__(self, run: Any, catalogue: Catalogue, gpu: bool, joins: Sequence[JoinSpec]) -> None:
        scorer, self.catalogue, self._warned = registry.find(registry.LOAD_SCORER)(run, gpu), catalogue, set[str]()
        own = [spec for spec in joins if has_table(scorer.encoder, spec.key)]
        if idle := [spec.key for spec in joins if spec not in own and not has_table(catalogue.encoder, spec.key)]:
            raise PipelineError(f"Neither model reads a table that is joined on {idle[0]}. Leave out that --join.")
        self.scorer, schema = scorer.with_joins(own) if own else scorer, scorer.encoder.schema
        self.columns = list(self.scorer.required_columns)
        if (item := find_column(catalogue.column, self.columns)) is None:
            raise PipelineError(
                f"The model of --rerank does not read {catalogue.column}, so it cannot tell the candidates apart. "
                "Train it on a log that has the items under that name."
            )
        self._item, log = self.columns.pop(item), scorer.encoder.record.log
        self._histories = [one.name for one in schema.having("history") if one.item == self._item]
        time = schema.event_time or (log and log.time)
        self._time = schema.column(time) if time else None
        # Where no time is asked for, the model is to see all the events that it holds.
        delay = max((parse_duration(one.delay or "0", "") for one in schema.having("history", "counter")), default=0)
        self._now = (scorer.encoder.latest_event or (log and log.period and log.period.last) or 0) + delay + 1

    def reorder(self, users: Users, pasts: Pasts, scores: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, ...]:
        """The model's scores of the candidates, and their numbers, with the best first."""
        rows, places = np.nonzero(scores > -np.inf)
        table = {self._item: self.catalogue.texts.take(candidates := items[rows, places])}
        for name in self.columns:
            if (of_items := self.catalogue.attribute(name, candidates)) is not None:
                table[name] = of_items
            elif (of_users := self._of_users(name, users, pasts)) is not None:
                table[name] = of_users.take(rows)
        if lacking := [name for name in self.columns if name not in table]:
            raise PipelineError(
                f"The model of --rerank reads {listing(lacking)}, which the users lack. If that describes a user or a "
                "visit, add it beside each user. If it describes an item, train that model with it in a --join table."
            )
        if len(rows):
            scores[rows, places] = self._predict(pa.table(table))
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)

    def _of_users(self, name: str, users: Users, pasts: Pasts) -> Any:
        if (index := find_column(name, list(users.columns))) is not None:
            return list(users.columns.values())[index]
        if self._time and name in (self._time.name, self._time.clock):
            seconds = np.where(np.isfinite(users.seconds), users.seconds, self._now).astype("datetime64[s]")
            is_epoch = self._time.form == "epoch"
            return pa.array(seconds.astype(np.int64) if is_epoch else np.datetime_as_string(seconds, timezone="UTC"))
        if name in self._histories:
            offsets = np.append(0, np.count_nonzero(pasts.histories, axis=1).cumsum())
            return pa.LargeListArray.from_arrays(
                offsets, self.catalogue.texts.take(pasts.histories[pasts.histories > 0])
            )
        return None

    def _predict(self, table: Any) -> np.ndarray:
        """Each kind of warning is given once, and not for every block of users."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            blocks = [predictions[:, 0] for _, predictions in self.scorer.score_blocks(table, ReadOptions())]
        for message in (str(one.message) for one in caught):
            if (kind := re.sub(r"[\d,.]", "", message)) not in self._warned:
                self._warned.add(kind)
                warn(f"Among the candidates for --rerank: {message}")
        return np.concatenate(blocks)


def has_table(encoder: Encoder, key: str) -> bool:
    """Whether a model reads a side table that is joined on this column."""
    return any(table.key == key for table in encoder.side_tables)
