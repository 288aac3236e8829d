"""An open run folder: reading its best weights, and committing checkpoints."""

import dataclasses
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dlrm_pipeline.base.arrays import hashed
from dlrm_pipeline.base.files import files_below
from dlrm_pipeline.base.folder_swap import remove_files
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.encoder_files import open_encoder, save_encoder
from dlrm_pipeline.storage.folder import DamagedFile, Folder, retry_if_replaced
from dlrm_pipeline.storage.run_records import (
    HISTORY_FILE,
    METRICS_FILE,
    RUN,
    SCORES_FILE,
    SEARCH_FOLDER,
    SNAPSHOT,
    SNAPSHOT_FILES,
    HeldOut,
    Member,
    MetricsFile,
    RunRecord,
    Validation,
)
from dlrm_pipeline.storage.writing import Files, record_files, write_marker

Result = TypeVar("Result")
MAX_SAMPLED_SCORES = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    """A `step-N` or `member-N` folder of a run, and the model that it holds."""

    folder: Folder[RunRecord]
    name: str
    recipe: Recipe
    factored: tuple[str, ...]

    @classmethod
    def last_checkpoint(cls, folder: Folder[RunRecord]) -> "Snapshot":
        assert folder.record.checkpoint is not None
        return cls(folder, folder.record.checkpoint, folder.record.recipe, folder.record.factored)

    @cached_property
    def encoder(self) -> Encoder:
        return open_encoder(self.folder)


def as_member(snapshot: Snapshot, number: int) -> Member:
    return Member(snapshot.recipe, snapshot.factored, f"member-{number + 1}")


def snapshot_name(step: int, validation_pending: bool = False) -> str:
    """A run that was stopped just before a validation saves that step again when it resumes, under the plain name."""
    return f"step-{step:09}" + ("-unvalidated" if validation_pending else "")


class RunFolder:
    """run.json names the snapshots that count. Replacing it is the one step that commits a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, Folder(RUN, path)
        self.encoder = open_encoder(self.folder)
        self.metrics: dict[str, Any] = {}
        if self.record.finished and self.record.data:
            self.folder.read_json(METRICS_FILE, MetricsFile)
            self.metrics = self.folder.read_json(METRICS_FILE, dict[str, Any])

    @property
    def record(self) -> RunRecord:
        return self.folder.record

    @property
    def has_weights(self) -> bool:
        return bool(_best_members(self.record))

    def read_best(self, read: Callable[[list[Snapshot]], Result]) -> Result:
        """Call `read` with the snapshots to score with: an ensemble's members, or else the best, or else the last.

        A run that is still training may remove a snapshot meanwhile. `read` is then called with the next one.
        """
        folder = self.folder.current()
        while members := _best_members(folder.record):
            try:
                return read([Snapshot(folder, one.snapshot, one.recipe, one.factored) for one in members])
            except DamagedFile:
                folder = folder.current()
                if _best_members(folder.record) == members:
                    raise
        raise PipelineError(f"{self.path} has no weights yet. Finish it: train --out {self.path} --resume")

    @property
    def history(self) -> list[Validation]:
        folder = self.folder.current()
        is_written = folder.record.checkpoint or folder.record.members
        return folder.read_json(HISTORY_FILE, list[Validation]) if is_written else []

    def held_out(self) -> HeldOut:
        if not self.record.finished:
            raise PipelineError(f"{self.path} is not finished. Finish it: train --out {self.path} --resume")
        if not self.record.held_out:
            raise PipelineError(f"{self.path} was scored on no held-out rows. Evaluate it on labelled files.")
        return self.record.held_out

    def held_out_metrics(self) -> dict[str, Any]:
        return dict(self.metrics[self.held_out().split])

    def scores(self) -> np.ndarray:
        """An even sample of the held-out rows, as `Scores.table`: float32 [2K + 1, rows] for K outcomes."""
        rows = self.held_out_metrics()["rows"]
        shape = 2 * len(self.encoder.schema.outcomes) + 1, len(sampled_rows(rows))
        return np.array(self.folder.map_array(SCORES_FILE, np.float32, shape))

    def training_data(self) -> Data:
        if not self.record.data:
            raise PipelineError(f"{self.path} was imported, and has no dataset. Give labelled files.")
        return self.record.data.open()

    def commit(self, added: Files, **changes: Any) -> None:
        """Replace run.json, then remove the snapshots that it no longer names. The caller holds the lock."""
        record = dataclasses.replace(self.record, **changes)
        files = self.folder.files | added
        for name in _stale_snapshot_files(record, files):
            del files[name]
        write_marker(RUN, self.path, record, files)
        self.folder = Folder(RUN, self.path)
        self.remove_stale_snapshots()

    def reload(self) -> None:
        """Take up what another rank has committed."""
        self.folder = self.folder.current()

    def remove_stale_snapshots(self) -> None:
        # safetensors and write_json each write to a hidden file first, which a kill leaves behind.
        hidden = [path.relative_to(self.path).as_posix() for path in self.path.glob("*/.*")]
        left = [name for name in hidden if re.fullmatch(rf"{SNAPSHOT}/\.(tmp\w{{6}}|state\.json\.partial)", name)]
        remove_files(self.path, left + _stale_snapshot_files(self.record, files_below(self.path)))
        # A kill just after a snapshot's folder was made, or just before it was to be removed, leaves it empty.
        for folder in self.path.iterdir():
            if re.fullmatch(SNAPSHOT, folder.name):
                with suppress(OSError):
                    folder.rmdir()

    def copy_member(self, snapshot: Snapshot, number: int) -> list[str]:
        """Copy a snapshot, of this run or another, to a member's folder. Returns the names of the new files."""
        target, names = as_member(snapshot, number).snapshot, []
        (self.path / target).mkdir(exist_ok=True)
        for name in (name for name in snapshot.folder.files if name.startswith(f"{snapshot.name}/")):
            names.append(target + name.removeprefix(snapshot.name))
            snapshot.folder.check(name)
            shutil.copyfile(snapshot.folder.path / name, self.path / names[-1])
        return names


def create_run(path: Path, record: RunRecord, encoder: Encoder, with_archive: bool = True) -> None:
    """Make a folder a run with no weights yet. Any files that are in it become part of the run."""
    path.mkdir(parents=True, exist_ok=True)
    save_encoder(encoder, path, with_archive)
    write_marker(RUN, path, record, record_files(path))


def remove_search_folders(path: Path) -> None:
    for folder in path.glob(SEARCH_FOLDER + "[0-9a-f]" * 32):
        shutil.rmtree(folder)


def open_run_folder(path: Path) -> RunFolder:
    return retry_if_replaced(lambda: RunFolder(path))


def sampled_rows(rows: int) -> np.ndarray:
    """The rows that scores.npy holds: all up to about a million, and beyond that one from each stretch of so many.

    That one is drawn at random. If it were the first, a log whose clicks come at even steps could give one class.
    """
    stride = max(-(-rows // MAX_SAMPLED_SCORES), 1)
    starts = np.arange(0, rows, stride)
    return np.asarray(starts + (hashed(starts, "scores") >> 32) % np.minimum(stride, rows - starts))


def _best_members(record: RunRecord) -> tuple[Member, ...]:
    name = record.best or record.checkpoint
    return (Member(record.recipe, record.factored, name),) if name else record.members


def _stale_snapshot_files(record: RunRecord, names: Iterable[str]) -> list[str]:
    named = record.best, record.checkpoint, *(member.snapshot for member in record.members)
    return [name for name in names if SNAPSHOT_FILES.fullmatch(name) and name.partition("/")[0] not in named]
