"""Deciding what the splits are cut by, once the rows are read, and recording it so that training can do the same."""

import dataclasses
from functools import partial

import numpy as np

from dlrm_pipeline.errors import typed
from dlrm_pipeline.preprocessing.chunks import Chunk, count_positions
from dlrm_pipeline.preprocessing.cut import times
from dlrm_pipeline.preprocessing.cut.groups import Grouping, find_grouping, stickiness
from dlrm_pipeline.preprocessing.cut.owners import write_owners
from dlrm_pipeline.preprocessing.cut.sample import GROUP, SECOND, RowSample, sample_rows
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.planning import Job
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.storage.cut import Cut
from dlrm_pipeline.storage.dataset import Finding

_MAX_POSITIONS = 1 << 20
_HARDLY_ANY = 0.05


class CutPlan:
    """`splitter` assigns the rows, `cut` describes that, and `findings` says where the splits leak."""

    def __init__(self, job: Job, files: list[list[Chunk]], executor: Executor) -> None:
        """`files` has the chunks of each input, then those of --val, and then those of --test."""
        self.job, self.executor = job, executor
        *input_rows, val_rows, _ = (sum(chunk.rows for chunk in chunks) for chunks in files)
        self.inputs, self.given = [chunk for chunks in files[:-2] for chunk in chunks], [*files[-2], *files[-1]]
        self.findings: list[Finding] = []
        self.splitter = Splitter.plan(job.rule, job.options, input_rows, val_rows)
        self.sample = sample_rows(self.inputs)
        self.given_sample = sample_rows(self.given) if self.given else None

        grouping, is_timed = self._find_groups_and_time()
        by = job.options.split_by or ("time" if is_timed and job.rule.holds_out_shares else "order")
        by_time = by == "time" or (is_timed and by == "order" and self._holds_out_later_rows())
        if is_timed and not by_time:
            self._report_earlier_rows(by)
        groups = self._keep_whole(grouping, by, by_time) if grouping else ""
        self.cut = Cut(
            time=job.time if by_time else None,
            origin=int(np.nanmedian(self.sample.seconds)) if by_time else 0,
            groups=groups,
            running_counts=times.running_counts(self.sample, job.schema, is_timed),
        )
        moves_groups = bool(groups) and job.rule.holds_out_shares
        self.splitter = dataclasses.replace(self.splitter, by=by, cut=self.cut, moves_groups=moves_groups)
        if by == "time" or moves_groups:
            self._move_cuts()

    def _find_groups_and_time(self) -> tuple[Grouping | None, bool]:
        job, sample = self.job, self.sample
        grouping = self._find_groups(sample)
        if np.isnan(sample.seconds).all():
            return grouping, False
        if job.is_time_stated or times.is_event_time(sample, job.schema, grouping):
            return grouping, True
        keys = {name: own for name, own in sample.keys.items() if name != SECOND}
        return self._find_groups(dataclasses.replace(sample, keys=keys)), False

    def _find_groups(self, sample: RowSample) -> Grouping | None:
        if not self.job.options.group:
            return find_grouping(sample, self.job.group)
        return Grouping((GROUP,), f"share their {self.job.group}") if self.job.group else None

    def _holds_out_later_rows(self) -> bool:
        """Whether the rows in their order, or the files that were given, are already cut by time."""
        is_training = self.sample.rows < self.splitter.cuts[0]
        held_out = np.append(self.sample.seconds[~is_training], self.given_sample.seconds if self.given_sample else [])
        if np.isnan(held_out).all() or np.isnan(self.sample.seconds[is_training]).all():
            return True
        return bool(np.nanquantile(held_out, 0.1) >= np.nanquantile(self.sample.seconds[is_training], 0.9))

    def _report_earlier_rows(self, by: str) -> None:
        cause = f"Under --split-by {by}" if self.job.options.split_by else "In these splits"
        remedy = "give the latest rows as --val and --test" if self.given else "pass --split-by time"
        message = (
            f"{cause}, many training rows are later by {self.job.time} than the held-out ones. The model then learns "
            f"from their future, and its metrics are better than it will be in use. For true ones, {remedy}."
        )
        self.findings.append(Finding("split", (str(self.job.time),), message))

    def _keep_whole(self, grouping: Grouping, by: str, by_time: bool) -> str:
        """Write each row's owner, unless the splits are to cut through the groups. Returns their description."""
        if by == "random" and grouping.is_sort_order:
            name = grouping.columns[0]
            message = (
                f"The rows are sorted by {name}, and --split-by random puts those of one {name} in several splits. If "
                f"that is a request or a visit, the metrics are too good: pass {typed('--group', name)}."
            )
            self.findings.append(Finding("split", (name,), message))
            return ""
        if grouping.is_consecutive and not by_time and self._given_files_cut_through(grouping):
            return ""
        task = partial(write_owners, [*self.inputs, *self.given], grouping, self.splitter.day_ends[-1])
        (counts,) = self.executor.run("groups", [task])
        if (shared := counts["shared rows"] / max(sum(chunk.rows for chunk in self.given), 1)) > _HARDLY_ANY:
            message = (
                f"{shared:.0%} of the rows of --val and --test are in a group with training rows: they "
                f"{grouping.description}. The metrics are then too good. Give all rows as inputs, to keep groups whole."
            )
            self.findings.append(Finding("split", (), message))
            if not self.job.options.group:
                return ""
        return f"{counts['groups']:,} groups, whose rows {grouping.description}"

    def _given_files_cut_through(self, grouping: Grouping) -> bool:
        """Rows that were drawn one by one no longer follow each other, or have values that no other group would."""
        if self.given_sample is None:
            return False
        name = grouping.columns[0]
        held_out = self.given_sample.keys[name]
        if stickiness(held_out) < stickiness(self.sample.keys[name]) / 2:
            return True
        is_known = np.isin(held_out[held_out != 0], self.sample.keys[name])
        return grouping.is_sort_order and bool(is_known.mean() > _HARDLY_ANY)

    def _move_cuts(self) -> None:
        """Cut between two seconds or two groups, as near to the shares as they allow."""
        total = self.splitter.day_ends[-1]
        stride = 1 if self.splitter.by == "time" else total // _MAX_POSITIONS + 1
        tasks = [partial(count_positions, chunk, self.splitter, stride) for chunk in self.inputs]
        positions, counts = np.hstack([np.array(found, np.int64) for found in self.executor.run("cut", tasks)])
        distinct, inverse = np.unique(positions, return_inverse=True)
        self.splitter = self.splitter.between(distinct, stride * np.bincount(inverse, counts))
