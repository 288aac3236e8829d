"""Both towers' vectors, for `embeddings`. The dot product of a user's and an item's is the score of `recommend`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.cells import arrow
from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.features.pretrained.vector_files import VALUE, VECTOR
from dlrm_pipeline.features.retrieval.recommender import Recommender
from dlrm_pipeline.features.retrieval.users import read_users
from dlrm_pipeline.options.preprocessing import ReadOptions

_ITEMS_AT_ONCE, _USERS_AT_ONCE = 1 << 16, 1 << 13


def tower_vectors(recommender: Recommender, column: str, users: Any, console: Console) -> tuple[Any, Iterator[Any]]:
    """An Arrow schema, and record batches."""
    catalogue = recommender.catalogue
    if column not in (catalogue.column, catalogue.history.per) or (users is not None and column == catalogue.column):
        raise PipelineError(
            f"This run has two towers. Pass --column {catalogue.column} for its items, or --column "
            f"{catalogue.history.per}, with any --users, for its users."
        )
    schema = pa.schema({VALUE: pa.string(), VECTOR: pa.list_(pa.float32(), width := recommender.items.shape[1])})
    if column == catalogue.column:
        numbers = np.flatnonzero(catalogue.is_item)
        blocks = np.split(numbers, range(_ITEMS_AT_ONCE, len(numbers), _ITEMS_AT_ONCE))
        pairs = ((catalogue.texts.take(block), recommender.items[block]) for block in blocks)
    else:
        users = _trained_users(catalogue.encoder, column, console) if users is None else users
        pairs = _user_vectors(recommender, users)
    arrays = ((texts, pa.FixedSizeListArray.from_arrays(rows.cpu().numpy().ravel(), width)) for texts, rows in pairs)
    return schema, (pa.record_batch([texts.cast(pa.string()), vectors], schema) for texts, vectors in arrays)


def _trained_users(encoder: Encoder, column: str, console: Console) -> Any:
    console.say("These are the users of the training rows, with all their events. --users FILE names any others.")
    (texts,) = value_texts(encoder, column, [FIRST_ID + np.flatnonzero(encoder.keys(column))])
    return pa.table({column: pa.array(texts, arrow.TEXT)})


def _user_vectors(recommender: Recommender, given: Any) -> Any:
    catalogue = recommender.catalogue
    for users in read_users(given, catalogue.encoder, ReadOptions(), at_once=_USERS_AT_ONCE):
        histories = catalogue.pasts(users.keys, users.seconds).histories
        yield arrow.as_text(users.columns[catalogue.history.per]), recommender.user_vectors(histories)
