"""Making the profile of a model: its columns from training rows, and its scores from held-out rows."""

from dataclasses import replace

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, count_rows, take_rows
from dlrm_pipeline.checks.column_tests import sampled_columns
from dlrm_pipeline.checks.distances import ColumnProfile, OutcomeProfile, Profile
from dlrm_pipeline.checks.outcome_tests import ObservedOutcome, SampledOutcome
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.metrics.collector import Scored, ScoreFunction
from dlrm_pipeline.metrics.scores import Scores, as_arrays, measure_scores
from dlrm_pipeline.storage.dataset import Data

_SAMPLE_ROWS, _SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 30_000, 4_000_000, 1_000
_MIN_HELD_OUT_ROWS = 30


def sample_size(schema: Schema) -> int:
    """How many rows to look at. Wide rows get fewer."""
    return max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(schema.dense) + schema.slot_count)), _MIN_SAMPLE_ROWS)


def raw_rows(schema: Schema, rows: Arrays) -> Arrays:
    """Keep one row for each row of the input, since one that counts impressions is stored as two."""
    return take_rows(rows, rows["labels"] == 0) if schema.counts_clicks and "labels" in rows else rows


def build_profile(data: Data, score: ScoreFunction, scores: Scores | None = None) -> Profile:
    """`scores` are those of the test rows, or else of the validation rows, if the caller has them already.

    Under torchrun every rank must call this, since `score` may be called.
    """
    schema, size = data.schema, sample_size(data.schema)
    train = raw_rows(schema, _as_before_downsampling(data, data.splits["train"].sample(size, in_runs=True)))
    split = next((data.splits[name] for name in ("test", "val") if data.rows[name] >= _MIN_HELD_OUT_ROWS), None)
    if split is None:
        # The model fits its own training rows too well for them to say what its metrics should be.
        sampled = sampled_outcomes(schema, score(train).reshape(count_rows(train), -1))
        return Profile(count_rows(train), profile_columns(data.encoder, train), profile_outcomes(sampled))
    held_out = split.sample(size, in_runs=True)
    if scores is None or scores.rows < _MIN_HELD_OUT_ROWS:
        scores = Scores.of(schema.outcomes, score(held_out), held_out)
    columns = profile_columns(data.encoder, train, raw_rows(schema, held_out))
    return Profile(count_rows(train), columns, profile_scores(schema, scores))


def _as_before_downsampling(data: Data, rows: Arrays) -> Arrays:
    """Thin the clicked rows as --keep-negatives thinned the others."""
    if (rate := data.options.keep_negatives) == 1:
        return rows
    kept = (rows["labels"] == 0) | (np.random.default_rng(0).random(count_rows(rows)) < rate)
    return take_rows(rows, kept) if kept.any() else rows


def profile_columns(encoder: Encoder, rows: Arrays, held_out: Arrays | None = None) -> dict[str, ColumnProfile]:
    """Held-out rows show how many values are unseen in new rows, and how much each column drifts in the usual way."""
    profiles = {}
    for column, later in zip(*(sampled_columns(encoder, one) for one in (rows, held_out or rows)), strict=True):
        shares = encoder.record.unseen_shares.get(column.name), later.unseen
        profile = column.profile(None if column.known_values is None else max(share or 0.0 for share in shares))
        drift = {one.kind: one.distance.beyond_chance for one in later.differences(profile, count_rows(rows))}
        profiles[column.name] = replace(profile, drift={kind: size for kind, size in drift.items() if size})
    return profiles


def profile_scores(schema: Schema, scores: Scores) -> dict[str, OutcomeProfile]:
    raw = raw_rows(schema, as_arrays(scores))
    return profile_outcomes(sampled_outcomes(schema, raw["predictions"], Scored(measure_scores(scores), scores)))


def profile_outcomes(sampled: list[SampledOutcome]) -> dict[str, OutcomeProfile]:
    return {one.outcome.name: one.profile() for one in sampled}


def sampled_outcomes(schema: Schema, predictions: np.ndarray, labelled: Scored | None = None) -> list[SampledOutcome]:
    """`predictions` [rows, K] are of raw rows. `labelled` holds the metrics of labelled rows, and a sample of them."""
    observed = {}
    if labelled:
        metrics, scores = labelled.metrics, labelled.sample
        for task in (task for task in scores.tasks if not task.is_conditional):
            if (sample := scores.predictions(task)).weights.any():
                observed[task.index] = ObservedOutcome(task.within(metrics), sample, schema.counts_clicks)
    return [
        SampledOutcome(outcome, predictions[:, index], observed.get(index))
        for index, outcome in enumerate(schema.outcomes)
    ]
