"""`refresh`: add new events to a model's counters and histories. The weights stay as they are."""

import dataclasses
import shutil
import time
import uuid
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.durations import DAY, format_time
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.options.scoring import RefreshOptions
from dlrm_pipeline.reading.reader import report_notes
from dlrm_pipeline.scoring.load import load
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.encoder_files import encoder_file, open_encoder
from dlrm_pipeline.storage.export_folder import EXPORT, SAMPLE_ROWS_FILE, TEST_VECTORS_FILE
from dlrm_pipeline.storage.folder import Folder
from dlrm_pipeline.storage.run_records import CONFIG_FILE, RUN

# Their expected scores depend on the events that the export held when they were written.
_OUTDATED = (SAMPLE_ROWS_FILE, TEST_VECTORS_FILE)


@with_options(RefreshOptions)
def refresh(run: Any, events: Any, out: files.PathLike, **keywords: Any) -> Any:
    """Bring a model's counters and histories up to date, without training, and return the open model.

    Args:
        run: A run, an export, or the folder of either.
        events: Labelled raw rows, in any order. Those that the model holds already count once.
        out: The folder to write. It may be that of `run`, which is then replaced in one step.

    Example:
        >>> data = dp.preprocess("clicks.csv", "data/live", label="clicked", event_delay="10m", quiet=True)
        >>> run = dp.train(data, "runs/live", trials=1, quiet=True)
        >>> run = dp.refresh(run, "today.csv", "runs/live", quiet=True)
    """
    write_refreshed(run, events, out, **keywords)
    return load(out, **getattr(run, "user_modules", {}))


def write_refreshed(run: Any, events: Any, out: files.PathLike, **keywords: Any) -> None:
    """As `refresh`, without opening the result. The command thus does not import torch."""
    options, out = RefreshOptions.parse(keywords), files.as_path(out, "--out")
    path = files.as_path(getattr(run, "path", run), "The model")
    form: Any = EXPORT if EXPORT.holds(path) else RUN
    if path.resolve() in out.resolve().parents:
        raise PipelineError(f"{out} is inside {path}. Choose another --out.")
    with files.locked(out, wait=True):  # A second refresh of one folder then starts from the result of the first.
        folder = Folder(form, path)
        if not folder.content.get("finished", True):
            raise PipelineError(f"{path} is not finished. Finish it: train --out {path} --resume")
        if folder.path != out.resolve():
            writing.check_target(form, out, options.overwrite)
        encoder = open_encoder(folder)
        if encoder.latest_event is None:
            raise PipelineError(
                f"{path} has no counters or histories to refresh. Those need a log with a time, and --event-delay or "
                "--per. Preprocess so, and train again."
            )
        changed, rows = add_events(encoder, events, options)
        _write(folder, changed, out)
    if options.join:
        warn(f"The tables of --join served to read the events, and {out} keeps its own. Pass them when it scores, too.")
    latest = max(enricher.latest_second for enricher in changed.values())
    until = f", with events up to {format_time(latest)}" if latest > 0 else ""
    Console(options.quiet).say(f"Read {rows:,} rows. Wrote {out}{until}.")


def add_events(encoder: Encoder, events: Any, options: ReadOptions) -> tuple[dict[str, Enricher], int]:
    """The encoder's enrichers that follow events, each with these rows too, and the count of the rows."""
    following, notes = {name: one for name, one in encoder.enrichers.items() if one.follows_events}, Counter[str]()
    pieces = [] if isinstance(events, list) and not events else RowEncoder(encoder, labelled=True).open(events, options)
    blocks = []
    for block in (block for reader, piece, _ in pieces for block in reader.read(piece) if len(block)):
        block.take(np.arange(len(block)))  # This copies its arrays, which the reader uses again for the next block.
        blocks.append(block)
    # A time in the future is that of a broken clock, unless the whole log is there.
    limit = time.time() + DAY if (encoder.latest_event or 0) <= time.time() + DAY else np.inf
    for block in blocks:
        assert block.seconds is not None
        notes.update(block.notes)
        notes["rows have no time, and are not counted"] += int(np.isnan(block.seconds).sum())
        notes["rows have a time in the future, and are not counted"] += int((block.seconds > limit).sum())
        block.seconds = np.where(block.seconds > limit, np.nan, block.seconds)
    changed = {name: one.with_events(blocks, notes) if blocks else one for name, one in following.items()}
    report_notes(notes)
    return changed, sum(map(len, blocks))


def _write(folder: Folder[Any], changed: dict[str, Enricher], out: Path) -> None:
    """Files that stay the same keep their checksums, so they are not read."""
    with writing.building(folder.form, out) as built:
        kept = {name for one in changed.values() for name in one.save_changes(partial(encoder_file, built))}
        contents = writing.record_files(built)
        replaced = tuple(f"encoder/{name}-" for name in changed)
        for name, entry in folder.files.items():
            if name == CONFIG_FILE:  # People edit it, so it is not checked, and two runs must not share it.
                shutil.copyfile(folder.path / name, built / name)
                contents[name] = entry
            elif (not name.startswith(replaced) or Path(name).name in kept) and name not in _OUTDATED:
                folder.check(name, largest=0)
                files.link_or_copy(folder.path / name, built / name)
                contents[name] = entry
        folder.current()
        record = (
            dataclasses.replace(folder.record, id=uuid.uuid4().hex, replaces=None)
            if folder.form is RUN
            else folder.record
        )
        writing.write_marker(folder.form, built, record, contents)
