"""Held-out rows that are unlike the training rows."""

import math
from collections.abc import Iterator

import numpy as np

from dlrm_pipeline.encoding.drift import ValueCounts
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import listing
from dlrm_pipeline.options.data import PreprocessOptions
from dlrm_pipeline.storage.dataset import Finding, Manifest
from dlrm_pipeline.storage.stored_split import Split

_SAMPLE_ROWS = 2_000
_FAR_OFF_ODDS, _STANDARD_ERRORS = 1.5, 4


def find_shifts(
    name: str, split: Split, manifest: Manifest, encoder: Encoder, options: PreprocessOptions, is_given: bool
) -> Iterator[Finding]:
    """`is_given` says that the split came from --val or --test."""
    if is_given:
        remedy = f"Check that --{name} names rows of the same kind, written in the same way."
    elif options.split_by == "random":
        return
    elif manifest.cut.time:
        remedy = "Check whether the logging changed at that time. If not, a model will need training often."
    else:
        remedy = "If the log has no order in time, and its rows are merely sorted, pass --split-by random."
    counts = ValueCounts(encoder)
    counts.add(split.sample(_SAMPLE_ROWS, in_runs=True))
    if unseen := counts.mostly_unseen():
        shares = listing(f"{column} ({share:.0%})" for column, share in unseen.items())
        yield Finding(
            "unseen", tuple(unseen), f"Most ids of the {name} rows are unseen in training in {shares}. {remedy}"
        )
    if rates := _rates_if_far_apart(manifest, name):
        message = f"The click rate of the {name} rows is {rates[1]:.2%}, far from the training rows' {rates[0]:.2%}."
        yield Finding("click rate", (manifest.schema.label.name,), f"{message} {remedy}")


def _rates_if_far_apart(manifest: Manifest, name: str) -> list[float] | None:
    totals = [manifest.totals_before_downsampling(split) for split in ("train", name)]
    counts = [
        count
        for split in ("train", name)
        for count in (manifest.clicks[split], manifest.rows[split] - manifest.clicks[split])
    ]
    if not (np.all(totals) and all(counts)):  # A split of one class has a warning of its own.
        return None
    train_odds, odds = (clicked / unclicked for unclicked, clicked in totals)
    error = math.sqrt(sum(1 / count for count in counts))
    if abs(math.log(odds / train_odds)) < max(math.log(_FAR_OFF_ODDS), _STANDARD_ERRORS * error):
        return None
    return [clicked / (unclicked + clicked) for unclicked, clicked in totals]
