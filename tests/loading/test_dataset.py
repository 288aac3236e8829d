import dataclasses
import pickle
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import dlrm_pipeline as dp
from dlrm_pipeline.base import files
from dlrm_pipeline.base.arrays import npy_header
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.storage import staging, writing
from dlrm_pipeline.storage.dataset import DATASET
from tests.support import assert_same_arrays, start

ROWS = [5, 0, 77, 5]


def test_every_kind_of_index_unpacks_to_three(own_data):
    stored = [np.load(own_data.path / "train" / f"{name}.npy") for name in ("dense", "sparse", "labels")]
    for index in (3, -1, slice(2, 9, 3), ROWS, np.array(ROWS), torch.tensor(ROWS), [], stored[2] == 1):
        for found, array in zip(own_data.train[index], stored, strict=True):
            np.testing.assert_array_equal(found, array[np.asarray(index) if torch.is_tensor(index) else index])
    with pytest.raises(IndexError):
        own_data.train[len(own_data.train)]


@pytest.mark.parametrize("collate", [dp.collate, dp.collate_offsets, dp.collate_lengths])
def test_gathered_batches_and_plain_lists_collate_alike(data, collate):
    for rows in (ROWS, ROWS[:3], ROWS[:1]):
        plain = collate([tuple(data.train[row]) for row in rows])
        loaded = next(iter(DataLoader(data.train, batch_sampler=[rows], collate_fn=collate)))
        for other in (loaded, collate(data.train[rows])):
            torch.testing.assert_close(tuple(other), tuple(plain), equal_nan=True, rtol=0, atol=0)


def test_batch_types_and_weights(own_data):
    batch = dp.collate([own_data.train[row] for row in ROWS]).to("cpu")
    assert [part.dtype for part in batch] == [torch.float32, torch.int64, torch.float32, torch.float32]
    assert (
        batch.weight.tolist()
        == own_data.train.weights[ROWS].tolist()
        == dp.collate(own_data.train[ROWS]).weight.tolist()
    )


def test_the_references_tuples():
    rows = [(np.array([np.nan, -2, 3], np.float32), np.array([7, 2**24 + 1], np.int32), 1), ([0, 1, 9], [4, 5], 0)]
    dense, indices, labels = (
        torch.tensor([[1.0, 1, 4], [1, 2, 10]]).log(),
        torch.tensor([[7, 4], [2**24 + 1, 5]]),
        torch.tensor([[1.0], [0]]),
    )
    torch.testing.assert_close(dp.collate_offsets(rows), (dense, torch.tensor([[0, 1], [0, 1]]), indices, labels))
    torch.testing.assert_close(dp.collate_lengths(rows), (dense, torch.ones(2, 2, dtype=torch.int32), indices, labels))


def test_a_stock_loader_gathers_once_per_batch_and_works_without_our_collate(data, monkeypatch):
    dense, sparse, labels = next(iter(DataLoader(Subset(data.train, ROWS), batch_size=3)))
    assert (dense.shape, sparse.tolist(), labels.tolist()) == (
        (3, 13),
        data.train.sparse[ROWS[:3]].tolist(),
        data.train.labels[ROWS[:3]].tolist(),
    )
    calls, original = [], type(data.train).__getitem__
    monkeypatch.setattr(type(data.train), "__getitem__", lambda *arguments: calls.append(None) or original(*arguments))
    assert len(list(DataLoader(data.val, batch_size=100, collate_fn=dp.collate))) == len(calls) == 5


def test_opening_and_pickling_touch_no_rows(data, tmp_path):
    """The arrays are holes in sparse files: 785 GB, were they read or copied."""
    copy, rows = shutil.copytree(data.path, tmp_path / "huge"), 5 * 10**9
    for name, spec in data.schema.arrays.items():
        with (copy / "train" / f"{name}.npy").open("wb") as file:
            header = file.write(npy_header(spec.dtype, (rows, *spec.row_shape)))
            file.truncate(header + np.dtype(spec.dtype).itemsize * spec.width * rows)
            file.seek(-1, 2)
            file.write(b"\1" if name == "labels" else b"\0")
    record = dataclasses.replace(data.record, rows=data.rows | {"train": rows}, checksum_block_rows=None)
    writing.write_marker(DATASET, copy, record, {})
    pickled = pickle.dumps(dp.open_data(copy).train)
    dataset = pickle.loads(pickled)
    assert len(pickled) < 2000 and dataset[[rows - 1, rows - 1 - 2**32]][2].tolist() == [1, 0]
    assert len(dp.make_loader(dataset, 1000)) == 5 * 10**6


def stage_and_note(path, cache, notes):
    class Noting(Console):
        def say(self, message=""):
            with notes.open("a") as file:
                file.write(message + "\n")

    assert_same_arrays(staging.stage(dp.open_data(path), cache, Noting()), dp.open_data(path))


def test_jobs_that_start_together_stage_once(data, tmp_path):
    processes = [start(stage_and_note, data.path, tmp_path / "cache", tmp_path / "notes") for _ in range(4)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "notes").read_text().count("Copying") == 1
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [data.fingerprint]


def test_staging_checks_free_space(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(dp.PipelineError, match=r"1\.0 kB free.*--cache-dir"):
        staging.stage(data, tmp_path, Console())
    assert not list(tmp_path.iterdir())


def test_training_suggests_staging_on_a_network_file_system(data, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "mounted_file_systems", lambda: {"/": "ext4", str(data.path.parent): "lustre"})
    with pytest.warns(dp.PipelineWarning, match=r"\(lustre\)\. --cache-dir"):
        fit(data, max_steps=1)
