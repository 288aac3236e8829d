"""Replacing a folder: what open objects see, what a crash leaves, and whose files are removed."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.base import files
from dlrm_pipeline.model import weights
from dlrm_pipeline.preprocessing import shuffle
from dlrm_pipeline.preprocessing import shuffle as array_writer
from dlrm_pipeline.storage import split as stored_split
from tests.support import SMALL, Interrupting, checkpoint, files_of, numbered, own_log, start, wait_until

FIRST, SECOND = own_log(400), own_log(500, seed=1).assign(ad_id=lambda frame: frame.ad_id + 7)
REPLACED = "was replaced by another"


def test_an_open_dataset_keeps_its_rows_and_never_takes_the_new_encoder(tmp_path, own_run):
    data = dp.preprocess(FIRST, tmp_path / "data", quiet=True)
    labels = data.val[:][2]
    dp.preprocess(SECOND, tmp_path / "data", overwrite=True, quiet=True)
    assert data.val[:][2].tolist() == labels.tolist() and len(data.train[:][2]) == 320
    for use in (
        lambda: dp.train(data, tmp_path / "run", **SMALL),
        lambda: dp.train(data, tmp_path / "run", cache_dir=tmp_path / "cache", **SMALL),
        lambda: data.encoder.keys("ad_id"),
        lambda: dp.preprocess(FIRST, tmp_path / "later", extend=data),
        lambda: dp.predict(dp.DLRM(data), FIRST),
    ):
        with pytest.raises(dp.PipelineError, match=REPLACED):
            use()
    assert not (tmp_path / "run").exists()


def test_an_open_model_keeps_what_it_has_loaded_or_says_that_it_was_replaced(prepare, fit, tmp_path):
    run, other = fit(prepare(FIRST)), prepare(SECOND)
    exported = dp.export(run, tmp_path / "model", quiet=True)
    used, unused = ([dp.load(model.path) for model in (run, exported)] for _ in range(2))
    before = [model.predict(FIRST) for model in used]
    dp.export(dp.train(other, run.path, overwrite=True, **SMALL), exported.path, overwrite=True, quiet=True)
    np.testing.assert_array_equal([model.predict(FIRST) for model in used], before)
    for use in (
        *(lambda model=model: model.predict(FIRST) for model in unused),
        lambda: dp.compare(used[0], run.path),
        lambda: fit(other, init_from=used[0]),
    ):
        with pytest.raises(dp.PipelineError, match=REPLACED):
            use()


def test_a_run_that_fails_leaves_the_one_that_it_was_to_replace(own_data, fit, tmp_path):
    run = fit(own_data)
    before = files_of(tmp_path)
    with pytest.raises(dp.PipelineError, match="not finite"):
        dp.train(own_data, run.path, overwrite=True, optimizer="sgd", learning_rate=1e20, **SMALL)
    assert files_of(tmp_path) == before


def test_an_interrupted_replacement_leaves_the_old_run_and_resumes(own_data, fit, tmp_path):
    run = fit(own_data)
    before = files_of(run.path)
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, run.path, overwrite=True, interaction=Interrupting(23), **SMALL)
    assert files_of(run.path) == before
    resumed = dp.train(None, run.path, resume=True, interaction=Interrupting(), quiet=True)
    assert [path.name for path in tmp_path.iterdir()] == [run.path.name]
    assert resumed.metrics["test"] == fit(own_data, interaction=Interrupting()).metrics["test"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("data", "train/raw.csv"),
        ("data", "train/weights.npy"),
        ("data", "encoder/keys-99.npy"),
        ("run", "step-1-my-analysis/notes.txt"),
        ("run", "tensorboard/notes.txt"),
        ("run", "report.html"),
    ],
)
def test_a_users_file_at_any_depth_stops_an_overwrite(prepare, fit, kind, name):
    data = prepare(FIRST)
    out = data.path if kind == "data" else fit(data).path
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = files_of(out)
    with pytest.raises(dp.PipelineError, match=f"also holds {name}"):
        dp.preprocess(SECOND, out, overwrite=True) if kind == "data" else dp.train(data, out, overwrite=True)
    assert files_of(out) == before


def test_an_input_inside_the_output_is_refused(prepare):
    data = prepare(FIRST, keep="site,clicked")
    with pytest.raises(dp.PipelineError, match=r"kept\.parquet is inside"):
        dp.preprocess(data.path / "val/kept.parquet", data.path, overwrite=True)


def test_checkpoints_leave_a_users_files_beside_and_inside_the_snapshots(own_data, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, out, interaction=Interrupting(3), **SMALL)
    mine = [out / "step-1-my-analysis/state.json", out / checkpoint(out) / "notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    dp.train(None, out, resume=True, interaction=Interrupting(), quiet=True, no_report=True)
    assert all(path.exists() for path in mine) and list(mine[1].parent.iterdir()) == mine[1:]


@pytest.mark.parametrize("has_attributes", [True, False])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_predict_replaces_its_own_scores_and_no_other_file(own_run, tmp_path, monkeypatch, suffix, has_attributes):
    if not has_attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    out, frame = tmp_path / f"scores{suffix}", own_log(20).assign(site='two\n"lines"')
    for keep in (None, "site,price", "user_id", None):
        overwrite = suffix == ".csv" and not has_attributes  # Such a file has nowhere to keep a mark.
        assert dp.predict(own_run, frame, out, keep=keep, overwrite=overwrite, quiet=True) == out
    for mine in (
        {"customer": ["a", "b"], "probability": np.float32([0.12345678, 0.3])},
        {"probability": [0.5, 0.25]},
        {"probability": np.random.default_rng(0).random(5)},
    ):
        getattr(pd.DataFrame(mine), f"to_{suffix[1:]}")(out, index=False)
        with pytest.raises(dp.PipelineError, match="--overwrite"):
            dp.predict(own_run, frame, out)


class Crash(BaseException):
    pass


def test_a_crash_at_any_point_of_a_swap_leaves_the_old_or_the_new_dataset(tmp_path, monkeypatch):
    """From the chosen call on, nothing reaches the disk, as after a kill."""
    old = dp.preprocess(numbered(50), tmp_path / "old", quiet=True).path
    seen = []
    for fatal in itertools.count():
        out, calls = shutil.copytree(old, tmp_path / str(fatal)), itertools.count()

        def crashing(function, calls=calls, fatal=fatal):
            def call(*arguments, **keywords):
                if next(calls) >= fatal:
                    raise Crash
                return function(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, crashing(getattr(os, name)))
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)
            patch.setattr(files, "locked", lambda _: files.writing_to(old))
            try:
                dp.preprocess(numbered(80), out, hash_size=9, overwrite=True, quiet=True)
                break
            except Crash:
                lengths = {len(np.load(path)) for path in out.glob("val/[dsl]*.npy")}
        data = dp.open_data(out)
        data.verify()
        assert len(lengths) <= 1 and set(files_of(out)) == {"manifest.json", *data.folder.files}
        seen.append(data.rows["val"])
    assert seen == sorted(seen) and seen.count(5) > 1 and seen.count(8) > 20


def replace_again_and_again(out):
    for rows in itertools.cycle((50, 80)):
        dp.preprocess(numbered(rows), out, overwrite=True, quiet=True)


def test_opening_a_dataset_while_it_is_replaced_gives_one_or_the_other(tmp_path):
    out, changes, last = dp.preprocess(numbered(50), tmp_path / "data", quiet=True).path, 0, 5
    process = start(replace_again_and_again, out)
    try:
        while changes < 20:
            assert process.is_alive()
            amounts = dp.open_data(out).val[:][0].ravel().tolist()
            assert amounts in (list(range(40, 45)), list(range(64, 72)))
            changes, last = changes + (len(amounts) != last), len(amounts)
    finally:
        process.kill()
        process.join()


def test_opening_a_dataset_while_an_equal_one_replaces_it_is_no_damage(tmp_path, monkeypatch):
    out = dp.preprocess(numbered(50), tmp_path / "data", quiet=True).path

    def miss_the_file_during_a_swap(path, *_):
        monkeypatch.undo()
        dp.preprocess(numbered(50), out, overwrite=True, quiet=True)
        raise FileNotFoundError(path)

    monkeypatch.setattr("dlrm_pipeline.storage.folder.map_array", miss_the_file_during_a_swap)
    assert dp.open_data(out).rows["train"] == 40


def test_a_snapshot_that_is_removed_while_it_is_loaded_gives_way_to_the_next(own_data, tmp_path, monkeypatch):
    out, copy_rows = tmp_path / "run", weights._copy_rows
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, out, interaction=Interrupting(3), **SMALL)

    def finish_the_run_first(*arguments):
        monkeypatch.undo()
        dp.train(None, out, resume=True, interaction=Interrupting(), quiet=True, no_report=True)
        return copy_rows(*arguments)

    monkeypatch.setattr(weights, "_copy_rows", finish_the_run_first)
    scores = dp.load(out, interaction=Interrupting()).predict(FIRST)
    np.testing.assert_array_equal(scores, dp.load(out, interaction=Interrupting()).predict(FIRST))


def test_a_run_can_be_loaded_all_the_while_it_trains(prepare, tmp_path):
    out, data = tmp_path / "run", prepare(FIRST, split="100/0/0")
    process = start(dp.train, data.path, out, checkpoint_every=1, **SMALL | {"epochs": 10**5})
    try:
        wait_until(lambda: checkpoint(out), process.is_alive)
        assert len({dp.load(out).predict(FIRST[:1])[0] for _ in range(25)}) > 1 and process.is_alive()
    finally:
        process.kill()
        process.join()


def test_every_file_and_folder_is_flushed_before_anything_is_removed(tmp_path, monkeypatch):
    """Files are known by their inodes, since they are flushed before they are moved."""
    flushed, unflushed_at_removal, fsync, unlink = set(), [], os.fsync, os.unlink

    def note_fsync(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def note_unlink(path, **keywords):
        if Path(path).name == "dense.safetensors":
            run = Path(path).parents[1]
            needed = [run, *run.glob("encoder/**/*"), run / "run.json", *(run / checkpoint(run)).glob("**/*")]
            unflushed_at_removal.append([own for own in needed if own.stat().st_ino not in flushed])
        unlink(path, **keywords)

    monkeypatch.setattr(os, "fsync", note_fsync)
    monkeypatch.setattr(os, "unlink", note_unlink)
    data = dp.preprocess(FIRST, tmp_path / "data", keep="site", quiet=True)
    assert all(path.stat().st_ino in flushed for path in (tmp_path, *tmp_path.rglob("*")))
    dp.train(data, tmp_path / "run", checkpoint_every=1, **SMALL)
    assert all(path.stat().st_ino in flushed for path in tmp_path.rglob("*"))
    assert unflushed_at_removal and not any(unflushed_at_removal)


def test_a_run_folder_in_a_read_only_parent_is_written_and_replaced(own_data, tmp_path, monkeypatch):
    """Tests may run as root, whom permissions do not stop, so the parent's listing shows that it was not written."""
    out, access = tmp_path / "parent/run", os.access
    out.mkdir(parents=True)
    written = out.parent.stat().st_mtime_ns
    monkeypatch.setattr(os, "access", lambda path, mode, **more: path != out.parent and access(path, mode, **more))
    for steps in (2, 3):
        assert dp.train(own_data, out, overwrite=True, max_steps=steps, **SMALL).metrics["train"]["steps"] == steps
    assert out.parent.stat().st_mtime_ns == written and not list(out.glob(".*"))


def test_no_two_tasks_write_in_one_page_of_an_array(log, prepare, monkeypatch):
    writes, write_at, finish = [], array_writer.write_at, array_writer.ArrayWriter.finish
    monkeypatch.setattr(stored_split, "MAX_BLOCK_ROWS", 256)
    monkeypatch.setattr(shuffle, "BUCKET_BYTES", 250_000)
    monkeypatch.setattr(shuffle, "MIN_READ_BYTES", 1)

    def note(path, offset, arrays):
        writes.append((path.suffix, offset, arrays[0].nbytes))
        write_at(path, offset, arrays)

    monkeypatch.setattr(array_writer, "write_at", note)
    monkeypatch.setattr(array_writer.ArrayWriter, "finish", lambda *given: writes.append(None) or finish(*given))
    prepare(log).verify()
    concurrent = [write[1:] for write in writes[: writes.index(None)] if write[0] == ".npy"]
    assert len(concurrent) >= 3 and not np.any(np.array(concurrent) % 65536)


def test_a_left_over_replacement_never_takes_the_place_of_another_run(own_data, fit):
    run, good = fit(own_data), fit(own_data, seed=3)
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, run.path, overwrite=True, interaction=Interrupting(5), **SMALL)
    shutil.rmtree(run.path)
    before = files_of(good.path.rename(run.path))
    assert files_of(dp.train(None, run.path, resume=True, quiet=True).path) == before


def test_the_temporary_file_of_a_killed_checkpoint_is_removed(own_data, fit, tmp_path):
    run = fit(own_data)
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, run.path, overwrite=True, interaction=Interrupting(5), **SMALL)
    (next(tmp_path.glob(".*.partial/step-*")) / ".tmpAb12Cd").write_text("half a table")
    dp.train(None, run.path, resume=True, interaction=Interrupting(), quiet=True, no_report=True)
    assert not list(tmp_path.rglob(".*"))


def test_a_run_that_diverges_in_its_last_step_replaces_nothing(prepare, fit):
    run = fit(data := prepare(FIRST, split="100/0/0"))
    before = files_of(run.path)
    with pytest.raises(dp.PipelineError, match="not finite"):
        dp.train(data, run.path, overwrite=True, max_steps=1, table_learning_rate=1e30, **SMALL)
    assert files_of(run.path) == before
