"""The last stage of preprocessing. It reads the counts and a few thousand rows, so it is quick at any size."""

import dataclasses
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, map_array
from dlrm_pipeline.checks.drift import find_changes, find_shifts, number_ranges, seldom_zero
from dlrm_pipeline.checks.leaks import find_leaks, find_restated_clicks, find_restated_targets, find_total_row
from dlrm_pipeline.checks.useless_columns import (
    SampledInput,
    both_classes,
    find_few_values_kept,
    find_redundant,
    inputs_of,
    rows_per_class,
)
from dlrm_pipeline.columns.schema import FIRST_ID, RARE_ID, Schema
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import Finding, typed
from dlrm_pipeline.options.preprocessing import USUAL_MIN_COUNT
from dlrm_pipeline.preprocessing.job import Job
from dlrm_pipeline.storage.dataset import Manifest, OutcomeStatistics, weight_totals
from dlrm_pipeline.storage.encoder_files import complete_encoder, unfinished_encoder
from dlrm_pipeline.storage.folds import PLACES, Folds
from dlrm_pipeline.storage.split import Split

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
    if manifest.schema.weight:
        totals = {name: weight_totals(split.arrays) for name, split in splits.items()}
        manifest = dataclasses.replace(manifest, weight_totals=totals)
    manifest = dataclasses.replace(manifest, outcomes=describe_outcomes(manifest.schema, splits))
    encoder = _complete_encoder(job, manifest, folder, splits["train"])
    found = _findings(job, manifest, encoder, splits) if splits["train"].rows >= _MIN_ROWS else []
    return dataclasses.replace(
        manifest, findings=tuple(sorted([*manifest.findings, *job.doubts, *found], key=lambda one: one.kind != "leak"))
    )


def _findings(job: Job, manifest: Manifest, encoder: Encoder, splits: dict[str, Split]) -> list[Finding]:
    schema, train, record = manifest.schema, splits["train"], encoder.record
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
    skipped = {name for finding in findings for name in finding.columns}
    skipped |= {column.name for column in schema.inputs if column.is_computed and schema.label.is_computed}
    findings += find_redundant(schema, train, samples[0], skipped)
    for name, given in (("val", job.val), ("test", job.test)):
        findings += find_shifts(name, splits[name], manifest, encoder, job.options, bool(given))
    if job.earlier:
        findings += find_changes(train, encoder, job.earlier, str(job.options.extend))
    return findings


def _leaks(job: Job, manifest: Manifest, train: Split, index: int) -> tuple[list[SampledInput], list[Finding]]:
    """The rows that one outcome is reviewed on, and the columns that give it away."""
    outcome = manifest.schema.outcomes[index]
    if outcome.is_regression:
        inputs = inputs_of(manifest.schema, rows := train.sample(2 * rows_per_class(train), in_runs=True))
        return inputs, list(find_restated_targets(inputs, outcome_values(rows, index), outcome.name))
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
    inputs = inputs_of(manifest.schema, rows)
    return inputs, list(
        find_leaks(inputs, rows, outcome_values(rows, index) > 0, rate, outcome.name if index else None)
    )


def _complete_encoder(job: Job, manifest: Manifest, folder: Path, train: Split) -> Encoder:
    schema, encoder = manifest.schema, unfinished_encoder(folder)
    first_parts = {
        name: schema.dense[slots.start]
        for name, slots in schema.arrays["dense"].columns.items()
        if not schema.column(name).is_computed
    }
    first_parts |= {feature.name: feature.name for feature in schema.features}
    unseen_shares, folds = _shares_of_rare_values(encoder), Folds.of(manifest.cut, train)
    if unseen_shares and PLACES in train.arrays:
        new_shares = folds.new_id_shares(schema, train)
        unseen_shares |= {name: max(new, unseen_shares[name]) for name, (new, _) in new_shares.items()}
    # One day shows less of how ids come and go than the days before it did.
    lasting = dict(job.earlier.record.lasting_shares) if job.earlier else {}
    if manifest.cut.time:
        found = folds.lasting_shares(schema, train)
        lasting |= {name: min(share, lasting.get(name, 1.0)) for name, share in found.items()}
    numbers = train.sample(_RANGE_ROWS, in_runs=True)["dense"]
    record = dataclasses.replace(
        encoder.record,
        composed_accents=job.composes_accents,
        filled_shares={name: 1 - manifest.columns[part].missing for name, part in first_parts.items()},
        unseen_shares=unseen_shares,
        lasting_shares=lasting,
        number_ranges=number_ranges(schema, numbers),
        seldom_zero=seldom_zero(schema, numbers),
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


def outcome_values(arrays: Arrays, index: int) -> np.ndarray:
    """A view of one outcome in some rows."""
    return arrays["outcomes"][:, index - 1] if index else arrays["labels"]


def describe_outcomes(schema: Schema, splits: dict[str, Split]) -> dict[str, dict[str, OutcomeStatistics]]:
    """The statistics of each outcome in each split. A single label gets none, as the counts of clicks serve."""
    if len(schema.outcomes) == 1 and not schema.outcomes[0].is_regression:
        return {}
    return {
        outcome.name: {name: _describe(schema, index, split) for name, split in splits.items()}
        for index, outcome in enumerate(schema.outcomes)
    }


def _describe(schema: Schema, index: int, split: Split) -> OutcomeStatistics:
    names, given = [outcome.name for outcome in schema.outcomes], schema.outcomes[index].given
    rows, total, total_weight, ends = 0, 0.0, 0.0, list[float]()
    for block in split.blocks(1 << 20):
        values = outcome_values(block, index).astype(np.float64)
        known = ~np.isnan(values)
        weights = np.where(known, block.get("weights", 1), 0).astype(np.float64)
        rows += int(np.count_nonzero(known))
        total, total_weight = total + float(np.sum(weights[known] * values[known])), total_weight + float(weights.sum())
        possible = values[known & (outcome_values(block, names.index(given)) != 0) if given else known]
        ends += [float(possible.min()), float(possible.max())] if len(possible) else []
    mean = total / total_weight if total_weight else None
    return OutcomeStatistics(rows, mean, min(ends, default=None), max(ends, default=None))


def find_constant_outcomes(schema: Schema, manifest: Manifest) -> Iterator[Finding]:
    """A first label of one class has a warning of its own."""
    for index, outcome in enumerate(schema.outcomes):
        if not index and not outcome.is_regression:
            continue
        train, name = manifest.outcomes[outcome.name]["train"], outcome.name
        if train.least != train.most:
            continue
        problem = "is empty" if train.least is None else f"is {train.least:g} or empty"
        problem += " in every training row" + (f" with {outcome.given}" if outcome.given else "")
        remedy = f"Check the column. {manifest.cut.one_class_remedy}"
        if not outcome.is_regression and train.least == 1:
            remedy = (
                f"If an empty cell means no, name the value that means yes, as in {typed('--positive', name + '=1')}"
            )
        yield Finding("constant", (name,), f"The outcome {name} {problem}, so it cannot be learned. {remedy}.")
