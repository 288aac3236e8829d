"""Stored rows back to values that a person can read."""

from typing import Any

import numpy as np
import pandas

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.columns.column import Feature
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID, RARE_ID
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.encoding.value_text import value_texts

_RARE = "(rare or unseen)"


def decoded_frame(encoder: Encoder, arrays: Arrays) -> pandas.DataFrame:
    """The outcomes, the weight and the inputs, in the order of the schema's columns."""
    schema = encoder.schema
    outcomes = [arrays["labels"], *(arrays["outcomes"].T if "outcomes" in arrays else ())]
    numbers = dict(zip((outcome.name for outcome in schema.outcomes), outcomes, strict=True))
    numbers |= {schema.weight.name: arrays["weights"]} if schema.weight else {}
    for name, places in schema.arrays["dense"].columns.items():
        values = arrays["dense"][:, places]
        numbers[name] = values[:, 0] if values.shape[1] == 1 else list(values)
    columns: dict[str, Any] = {}
    for column in schema.columns:
        columns |= {column.name: numbers[column.name]} if column.name in numbers else {}
        for feature in (feature for feature in schema.features if feature.column == column.name):
            is_list = column.role not in ("categorical", "time")
            columns[feature.name] = _cells(encoder, feature, arrays["sparse"][:, feature.slots], is_list)
    return pandas.DataFrame(columns)


def _cells(encoder: Encoder, feature: Feature, ids: np.ndarray, is_list: bool) -> list[Any]:
    known = np.unique(ids[ids >= FIRST_ID])
    texts = [None] * len(known) if encoder.hash_size else next(value_texts(encoder, feature.vocabulary, [known]))
    text_of = {number: text or f"(id {number})" for number, text in zip(known.tolist(), texts, strict=True)}
    text_of[RARE_ID] = _RARE
    lists = [[text_of[number] for number in row if number != MISSING_ID] for row in ids.tolist()]
    return lists if is_list else [items[0] if items else None for items in lists]
