"""Deciding what the splits are cut by, once the rows are read, and recording it so that training can do the same."""

import dataclasses
from functools import partial

import numpy as np

from dlrm_pipeline.base.records import from_json
from dlrm_pipeline.errors import typed
from dlrm_pipeline.preprocessing.chunks import Chunk, count_positions
from dlrm_pipeline.preprocessing.cut.groups import HARDLY_ANY, Grouping
from dlrm_pipeline.preprocessing.cut.owners import write_owners
from dlrm_pipeline.preprocessing.cut.survey import Hints, Survey, survey_rows
from dlrm_pipeline.preprocessing.executor import Executor
from dlrm_pipeline.preprocessing.planning import Job
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.storage.cut import Cut
from dlrm_pipeline.storage.dataset import Finding

_MAX_POSITIONS = 1 << 20


class CutPlan:
    """`splitter` assigns the rows, `cut` describes that, and `findings` says where the splits leak."""

    def __init__(self, job: Job, files: list[list[Chunk]], executor: Executor) -> None:
        """`files` has the chunks of each input, then those of --val, and then those of --test."""
        self.job, self.executor = job, executor
        self.inputs, self.given = [chunk for chunks in files[:-2] for chunk in chunks], [*files[-2], *files[-1]]
        self.findings: list[Finding] = []
        *input_rows, val_rows, _ = (sum(chunk.rows for chunk in chunks) for chunks in files)
        in_order, self.input_rows = Splitter.plan(job.rule, job.options, input_rows, val_rows), sum(input_rows)

        hints = Hints(job.group, bool(job.options.group), job.is_time_stated, in_order.cuts[0])
        survey = from_json(Survey, *executor.run("survey", [partial(survey_rows, self.inputs, self.given, hints)]))
        is_timed = survey.middle_second is not None
        by = job.options.split_by or ("time" if is_timed and job.rule.holds_out_shares else "order")
        is_cut_by_time = is_timed and (by == "time" or (by == "order" and survey.order_follows_time))
        if is_timed and not is_cut_by_time:
            self._report_mixed_times()
        grouping = None if survey.given_files_cut_groups and not is_cut_by_time else survey.grouping
        groups = self._keep_whole(grouping) if grouping else ""

        self.cut = Cut(job.time if is_cut_by_time else None, survey.middle_second or 0, groups, survey.running_counts)
        moves_groups = bool(groups) and job.rule.holds_out_shares
        splitter = dataclasses.replace(in_order, by=by, cut=self.cut, moves_groups=moves_groups)
        self.splitter = self._with_moved_cuts(splitter) if by == "time" or moves_groups else splitter

    def _report_mixed_times(self) -> None:
        by, time = self.job.options.split_by, str(self.job.time)
        remedy = "give the latest rows as --val and --test" if self.given else "pass --split-by time"
        message = (
            f"{f'Under --split-by {by}' if by else 'In these splits'}, many training rows are later by {time} than the "
            "held-out ones. The model then learns from their future, and its metrics are better than it will be in "
            f"use. For true ones, {remedy}."
        )
        self.findings.append(Finding("split", (time,), message))

    def _keep_whole(self, grouping: Grouping) -> str:
        """Write each row's owner, and describe the groups. The description is empty if the splits cut through them."""
        if self.job.options.split_by == "random" and grouping.is_sort_order:
            name = grouping.columns[0]
            message = (
                f"The rows are sorted by {name}, and --split-by random puts those of one {name} in several splits. If "
                f"that is a request or a visit, the metrics are too good: pass {typed('--group', name)}."
            )
            self.findings.append(Finding("split", (name,), message))
            return ""
        task = partial(write_owners, [*self.inputs, *self.given], grouping, self.input_rows)
        (counts,) = self.executor.run("groups", [task])
        if (shared := counts["shared rows"] / max(sum(chunk.rows for chunk in self.given), 1)) > HARDLY_ANY:
            message = (
                f"{shared:.0%} of the rows of --val and --test are in a group with training rows: they "
                f"{grouping.description}. The metrics are then too good. Give all rows as inputs, to keep groups whole."
            )
            self.findings.append(Finding("split", (), message))
            if not self.job.options.group:
                return ""
        return f"{counts['groups']:,} groups, whose rows {grouping.description}"

    def _with_moved_cuts(self, splitter: Splitter) -> Splitter:
        """Cut between two seconds or two groups, as near to the shares as they allow."""
        stride = 1 if splitter.by == "time" else self.input_rows // _MAX_POSITIONS + 1
        tasks = [partial(count_positions, chunk, splitter, stride) for chunk in self.inputs]
        positions, counts = np.hstack([np.array(found, np.int64) for found in self.executor.run("cut", tasks)])
        distinct, inverse = np.unique(positions, return_inverse=True)
        return splitter.between(distinct, stride * np.bincount(inverse, counts))
