"""From a column to its tables, and to the ids that have a row of their own there."""

import numpy as np

from dlrm_pipeline.errors import PipelineError, suggestion
from dlrm_pipeline.model.architecture import Architecture, Table
from dlrm_pipeline.schema import FIRST_ID, Schema


def vocabulary_of(schema: Schema, column: str, flag: str) -> str:
    """The feature whose table a column uses. `flag` is the one that named the column."""
    vocabularies = {feature.name: feature.vocabulary for feature in schema.features}
    if column not in vocabularies:
        raise PipelineError(
            f"{flag} names {column!r}, which is no column of categories, lists or words. "
            + suggestion(column, vocabularies)
        )
    return vocabularies[column]


def tables_of(architecture: Architecture, vocabulary: str) -> list[Table]:
    """One table, or a quotient and a remainder table."""
    slot = next(feature.start for feature in architecture.schema.features if feature.name == vocabulary)
    table = next(table for table in architecture.tables if slot in table.slots)
    if table.kind != "quotient":
        return [table]
    quotients, remainders = (
        [one for one in architecture.tables if one.kind == kind] for kind in ("quotient", "remainder")
    )
    return [table, remainders[quotients.index(table)]]


def has_own_row(architecture: Architecture, vocabulary: str) -> np.ndarray:
    """For each id, whether it belongs to a value, and neither --max-ids nor --min-count makes that value rare."""
    encoder = architecture.encoder
    mask = np.concatenate([np.zeros(FIRST_ID, bool), encoder.keys(vocabulary) != 0])
    mask[architecture.table_ids[vocabulary] :] = False
    if architecture.recipe.min_count > 1:
        mask &= encoder.counts(vocabulary) >= architecture.recipe.min_count
    return mask
