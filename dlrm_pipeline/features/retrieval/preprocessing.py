"""--implicit: give each row its user's history, keep the items' own columns, and save the held-out events."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from dlrm_pipeline.base.arrays import save_array
from dlrm_pipeline.columns.column import Column, Guess, Input, make_column
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.events.sorting import as_events, as_words
from dlrm_pipeline.features.histories.building import event_seconds
from dlrm_pipeline.features.retrieval.column import Implicit, history_of
from dlrm_pipeline.features.retrieval.positives import Positives
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.cut.times import is_named_as_attribute
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature, Work
from dlrm_pipeline.preprocessing.roles.choice import Roles
from dlrm_pipeline.preprocessing.roles.flags import named_times
from dlrm_pipeline.preprocessing.splits import Splitter
from dlrm_pipeline.reading.binding import spelled_as
from dlrm_pipeline.reading.header import LABEL_NAMES
from dlrm_pipeline.storage.dataset import SPLITS
from dlrm_pipeline.storage.encoder_files import encoder_file

_HISTORY_LENGTH = 50
# The model does not learn from the held-out rows, which are the latest, so they are fewer than usual.
_SPLIT = "90/5/5"
_FOR_LABELS = "label", "positive", "target", "given", "impressions", "clicks", "slate", "keep_negatives", "position"
_ITEM_ROLES = "categorical", "list", "text", "dense", "vector"
_MIN_ROWS_TO_TELL, _SORTED_SHARE = 100, 0.6
_HELD_OUT = np.dtype([("user", np.uint64), ("seconds", np.float64), ("item", np.uint64), ("split", np.uint64)])
_HELD_OUT_FILE = "implicit-0.npy"


class ImplicitPreprocessing(PreprocessingFeature):
    @classmethod
    def implied_options(cls, options: PreprocessOptions, has_held_out_files: bool) -> PreprocessOptions:
        if options.implicit and not options.per:
            raise PipelineError("--implicit needs the column of the users too. Name it with --per.")
        if clashing := options.changed_flags(*_FOR_LABELS, "weight", "event_delay", "counters"):
            raise PipelineError(f"With --implicit every row is a positive. Leave out {listing(clashing)}.")
        if options.hash_size or (options.min_count or 1) > 1:
            raise PipelineError(
                "With --implicit every item needs an id of its own. Leave out --hash-size and --min-count. To shrink "
                "the tables, pass --min-count or --max-ids to train."
            )
        usual_history = (f"(history)={options.implicit}:{_HISTORY_LENGTH}",) if options.implicit else ()
        return dataclasses.replace(
            options,
            history=options.history or usual_history,
            min_count=1,
            split=options.split or (None if has_held_out_files or options.extend else _SPLIT),
        )

    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        super().__init__(options, earlier, known)
        ignored = tuple(name for name in options.ignore if name.lower() in LABEL_NAMES)
        self.label = next((one for one in known if isinstance(one, Implicit)), Implicit("(positive)", ignored=ignored))
        self.wrapper, self.item = Positives(self.label.ignored).wrapper(labelled=True), ""

    def take_flags(self, roles: Roles) -> None:
        if self.options.implicit:  # Otherwise the schema of --extend or --schema has all the roles.
            self.item = roles.resolve(self.options.implicit, "--implicit")[0]
            roles.assign(Guess(self.label, "--implicit: every row is one"))

    def complete_roles(self, roles: Roles) -> None:
        """The item tower reads the columns of the items' tables, and the user tower the history alone."""
        history = roles.having("history")[0]
        if history.item != (self.item or history.item) or history.per == history.item:
            raise PipelineError("--implicit and any --history must name one column of items, and --per another.")
        of_items = [
            name for name in roles.first.joined_by(history.item) if roles.chosen[name].column.role in _ITEM_ROLES
        ]
        time = _time_of(roles, [*named_times(self.options), history.time][0])
        clock = roles.chosen[time].column.clock if time else ""
        used = {history.name, history.item, history.per, time, clock, *of_items}
        unused = [name for name, one in roles.chosen.items() if isinstance(one.column, Input) and name not in used]
        if flagged := [flag.name for flag in roles.flags if flag.name in unused and flag.role != "time"]:
            raise PipelineError(
                f"With --implicit, the model reads only the columns of a table that is joined on {history.item}, and "
                f"not {listing(flagged)}. Move that to such a table, or leave out its flag."
            )
        for name in unused:
            roles.assign(Guess(make_column(name, "ignore"), "the towers read only the items' table, and no date"))
        if not time:
            _check_order(roles, history.item)
        guess = roles.chosen[history.name].with_settings(attributes=(), time=time, keeps_all=True)
        if not time and (own := [name for name in unused if not roles.first.table_of(name)]):
            doubt = f"No column is the time, so rows count as later than those above them. If one of {listing(own)} is"
            guess = guess._replace(doubt=f"{doubt}, name it with --time.")
        roles.assign(guess._replace(reason="--implicit"))
        roles.assign(roles.chosen[history.item]._replace(reason="--implicit"))
        if time:
            roles.assign(roles.chosen[time]._replace(reason="it orders each user's rows"))

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        path = encoder_file(work.out, _HELD_OUT_FILE)
        work.executor.run("held-out", [partial(_save_held_out, chunks, work.splitter, self.earlier, path)])
        return chunks


def _time_of(roles: Roles, named: str) -> str:
    """The column that says when each row happened. That is no date of a side table, such as an item's release."""
    dates = [one.name for one in roles.having("time") if one.form != "clock" and not roles.first.table_of(one.name)]
    if (named := spelled_as(named, dates)) in dates:
        return named
    if len(dates := [name for name in dates if not is_named_as_attribute(name)]) > 1:
        raise PipelineError(f"Any of {listing(dates)} could be the time of the rows. Name it with --time.")
    return dates[0] if dates else ""


def _check_order(roles: Roles, item: str) -> None:
    cells = roles.first.sample_by_name()[item]
    if len(cells) >= _MIN_ROWS_TO_TELL and np.mean([left == right for left, right in pairwise(cells)]) > _SORTED_SHARE:
        raise PipelineError(
            f"{roles.first.name} has no time, and is sorted by {item}, so it does not say what each user had before. "
            "Give it a time column, or put each user's rows in their order. If that is unknown, shuffle the rows."
        )


def _save_held_out(chunks: list[Chunk], splitter: Splitter, earlier: Encoder | None, path: Path) -> None:
    """Task. The stored rows have ids in place of keys, and so cannot tell one new user or item from another."""
    history, parts = history_of(chunks[0].schema), []
    for chunk in chunks:
        rows = np.flatnonzero(chunk.held_out(splitter))
        users, items = (chunk.slot_keys(name, rows)[0] for name in (history.per, history.candidate.name))
        seconds = event_seconds(chunk, history, earlier)[rows]
        events = np.rec.fromarrays([users, seconds, items, chunk.splits(splitter)[rows]], _HELD_OUT)
        parts.append(as_words(events[(items != 0) & ~np.isnan(seconds)]))
    save_array(path, np.concatenate(parts))


def held_out_events(encoder: Encoder, split: str) -> np.ndarray:
    """The key of the `user`, the `seconds` and the key of the `item` of each row of a split that has the last two."""
    events = as_events(encoder.array(_HELD_OUT_FILE), _HELD_OUT)
    return np.asarray(events[events["split"] == SPLITS.index(split)])
