"""The last stage of preprocessing. It reads the counts and a few thousand rows, so it is quick at any size."""

import dataclasses
from itertools import chain
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import map_array
from dlrm_pipeline.encoding.drift import number_ranges
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.options.data import USUAL_MIN_COUNT
from dlrm_pipeline.preprocessing.planning import Job
from dlrm_pipeline.preprocessing.review.columns import find_few_values_kept, find_redundant
from dlrm_pipeline.preprocessing.review.extension import find_changes
from dlrm_pipeline.preprocessing.review.leaks import find_leaks, find_restated_amounts
from dlrm_pipeline.preprocessing.review.outcomes import describe_outcomes, find_constant_outcomes, outcome_values
from dlrm_pipeline.preprocessing.review.reports import find_restated_clicks, find_total_row
from dlrm_pipeline.preprocessing.review.sample import SampledInput, both_classes, inputs_of, rows_per_class
from dlrm_pipeline.preprocessing.review.splits import find_shifts
from dlrm_pipeline.schema import FIRST_ID, RARE_ID
from dlrm_pipeline.storage.cut import PLACES
from dlrm_pipeline.storage.dataset import Finding, Manifest, weight_totals
from dlrm_pipeline.storage.encoder_files import complete_encoder, unfinished_encoder
from dlrm_pipeline.storage.folds import Folds
from dlrm_pipeline.storage.stored_split import Split

_MIN_ROWS, _RANGE_ROWS = 30, 5_000


def review(job: Job, manifest: Manifest, folder: Path) -> Manifest:
    """Add the findings to the manifest, and to the encoder in `folder` the shares that scoring compares rows with."""
    splits = {
        split: Split(
            {
                name: map_array(folder / split / f"{name}.npy", spec.dtype, (rows, *spec.row_shape))
                for name, spec in manifest.arrays.items()
            }
        )
        for split, rows in manifest.rows.items()
    }
    if job.schema.weight:
        totals = {name: weight_totals(split.arrays) for name, split in splits.items()}
        manifest = dataclasses.replace(manifest, weight_totals=totals)
    manifest = dataclasses.replace(manifest, outcomes=describe_outcomes(job.schema, splits))
    encoder = _complete_encoder(job, manifest, folder, splits["train"])
    found = _findings(job, manifest, encoder, splits) if splits["train"].rows >= _MIN_ROWS else []
    return dataclasses.replace(
        manifest, findings=tuple(sorted([*manifest.findings, *job.doubts, *found], key=lambda one: one.kind != "leak"))
    )


def _findings(job: Job, manifest: Manifest, encoder: Encoder, splits: dict[str, Split]) -> list[Finding]:
    schema, train, record = job.schema, splits["train"], encoder.record
    samples, leaks = zip(*(_leaks(job, manifest, train, index) for index in range(len(schema.outcomes))), strict=True)
    filled_rows = {name: share * train.rows for name, share in record.filled_shares.items()}
    first_leaks: dict[tuple[str, ...], Finding] = {}
    for finding in chain(*leaks):
        first_leaks.setdefault(finding.columns, finding)
    findings = [*first_leaks.values(), *find_constant_outcomes(schema, manifest)]
    if schema.counts_clicks:
        restated = [
            one for one in find_restated_clicks(job.readers[0]) if all(one.columns != old.columns for old in findings)
        ]
        findings += [*restated, *find_total_row(manifest, splits)]
    findings += find_few_values_kept(schema, _shares_of_rare_values(encoder), filled_rows)
    findings += find_redundant(schema, train, samples[0], {name for finding in findings for name in finding.columns})
    for name, given in (("val", job.val), ("test", job.test)):
        findings += find_shifts(name, splits[name], manifest, encoder, job.options, bool(given))
    if job.earlier:
        findings += find_changes(train, encoder, job.earlier, str(job.options.extend))
    return findings


def _leaks(job: Job, manifest: Manifest, train: Split, index: int) -> tuple[list[SampledInput], list[Finding]]:
    """The rows that one outcome is reviewed on, and the columns that give it away."""
    outcome = job.schema.outcomes[index]
    if outcome.is_amount:
        inputs = inputs_of(job.schema, rows := train.sample(2 * rows_per_class(train), in_runs=True))
        return inputs, list(find_restated_amounts(inputs, outcome_values(rows, index), outcome.name))
    if index:
        statistics = manifest.outcomes[outcome.name]["train"]
        known, rate = statistics.rows, statistics.mean or 0.0
        clicks = round(known * rate)
    else:
        known, clicks = train.rows, manifest.clicks["train"]
        unclicked, clicked = manifest.totals_before_downsampling("train")
        rate = clicked / (unclicked + clicked)
    is_shuffled = job.options.randomize == "total"
    rows = both_classes(train, outcome_values(train.arrays, index), min(clicks, known - clicks), is_shuffled)
    inputs = inputs_of(job.schema, rows)
    return inputs, list(
        find_leaks(inputs, rows, outcome_values(rows, index) > 0, rate, outcome.name if index else None)
    )


def _complete_encoder(job: Job, manifest: Manifest, folder: Path, train: Split) -> Encoder:
    schema, encoder = job.schema, unfinished_encoder(folder)
    first_parts = {name: name for name in (*schema.scalars, *(feature.name for feature in schema.features))}
    first_parts |= {vector.name: schema.dense[vector.start] for vector in schema.vectors}
    unseen_shares = _shares_of_rare_values(encoder)
    if unseen_shares and PLACES in train.arrays:
        new_shares = Folds.of(manifest.cut, train).new_id_shares(schema, train)
        unseen_shares |= {name: max(new, unseen_shares[name]) for name, (new, _) in new_shares.items()}
    record = dataclasses.replace(
        encoder.record,
        composed_accents=job.composes_accents,
        filled_shares={name: 1 - manifest.columns[part].missing for name, part in first_parts.items()},
        unseen_shares=unseen_shares,
        number_ranges=number_ranges(schema, train.sample(_RANGE_ROWS, in_runs=True)["dense"]),
    )
    return complete_encoder(folder, record)


def _shares_of_rare_values(encoder: Encoder) -> dict[str, float]:
    return {one.name: _unseen_share(encoder, one.name) for one in encoder.schema.features if not encoder.hash_size}


def _unseen_share(encoder: Encoder, feature: str) -> float:
    """The share of training values that would have no id if their own row were left out."""
    counts = encoder.counts(feature)
    kept, rare = counts[FIRST_ID:], int(counts[RARE_ID])
    kept = kept[kept > 0]  # An id that --forget-after freed has no count.
    min_count = encoder.min_count or (int(kept.min(initial=USUAL_MIN_COUNT)) if rare else 1)
    return (rare + min_count * int(np.count_nonzero(kept == min_count))) / max(rare + int(kept.sum()), 1)
