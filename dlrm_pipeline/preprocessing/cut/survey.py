"""What a sample of the raw rows shows of a log's time and groups."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlrm_pipeline.base.records import to_json
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut import times
from dlrm_pipeline.preprocessing.cut.groups import Grouping, cuts_through, find_grouping
from dlrm_pipeline.preprocessing.cut.sample import GROUP, SECOND, RowSample, sample_rows


@dataclass(frozen=True)
class Hints:
    """What is known before any row is read."""

    group: str | None
    """The column that the chunks hold as their groups."""
    is_group_stated: bool
    """Whether that is final, even if there is none."""
    time: str | None
    """The column that the chunks hold as their seconds."""
    is_time_stated: bool
    training_rows: int
    """How many rows would be for training, if they were cut in their order."""


@dataclass(frozen=True)
class Survey:
    grouping: Grouping | None
    given_files_cut_groups: bool
    groups_are_brief: bool
    """False if a group's rows are spread over the time of the log, so that no cut by time can keep it whole."""
    middle_second: int | None
    """None in a log with no time."""
    reason_against_time: str | None
    order_follows_time: bool
    """Whether the last rows of the inputs, and those of any given files, are later than the training rows."""
    running_counts: tuple[str, ...]


def survey_rows(inputs: list[Chunk], given: list[Chunk], hints: Hints) -> Any:
    """Task: a `Survey` of the inputs, and of the files of --val and --test."""
    sample, held_out, schema = sample_rows(inputs), sample_rows(given) if given else None, inputs[0].schema
    grouping, reason = _grouping(sample, hints), None
    if hints.time and not hints.is_time_stated:
        reason = times.reason_against_time(hints.time, sample, schema, grouping)
    is_timed = not reason and not np.isnan(sample.seconds).all()
    if hints.time and not is_timed:
        grouping = _grouping(_without(sample, SECOND), hints)
    # Values that come back all through the log are those of a user, or a count, whatever their column is called.
    if is_timed and grouping and not hints.is_group_stated and not times.are_brief(sample, grouping):
        grouping = find_grouping(_without(sample, GROUP, *grouping.columns), None)
        grouping = grouping if grouping and times.are_brief(sample, grouping) else None
    is_training = sample.rows < hints.training_rows
    later = np.append(sample.seconds[~is_training], held_out.seconds if held_out else [])
    survey = Survey(
        grouping,
        bool(grouping and held_out and cuts_through(grouping, sample, held_out)),
        grouping is None or not is_timed or times.are_brief(sample, grouping),
        int(np.nanmedian(sample.seconds)) if is_timed else None,
        reason,
        times.mostly_follow(sample.seconds[is_training], later),
        times.running_counts(sample, schema, is_timed),
    )
    return to_json(survey)


def _without(sample: RowSample, *names: str) -> RowSample:
    return dataclasses.replace(sample, keys={name: keys for name, keys in sample.keys.items() if name not in names})


def _grouping(sample: RowSample, hints: Hints) -> Grouping | None:
    if not hints.is_group_stated:
        return find_grouping(sample, hints.group)
    return Grouping((GROUP,), f"share their {hints.group}") if hints.group else None
