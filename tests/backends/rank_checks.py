"""Checks of training on several ranks. test_ranks.py runs them over gloo, and `make gpu-check` over NCCL.

Starting ranks is costly, so each check starts them once and has them train many runs.
"""

import itertools
import os
import resource
import socket
import sys
import warnings
import weakref
from contextlib import closing, suppress
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.backend import CpuBackend
from dlrm_pipeline.backends.cuda.device_metrics import HeldOutRowsOnDevice
from dlrm_pipeline.backends.cuda.tuner import Tuner
from dlrm_pipeline.backends.distributed import saving
from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.training import trainer
from tests.support import (
    MODELS,
    OWN_MODEL,
    SMALL,
    Interrupting,
    assert_same_weights,
    log_loss,
    own_log,
    small_options,
    start,
    wait_until,
)

# Adam turns a rounding error in a gradient near zero into a whole step, so comparisons use SGD for the dense layers.
EXACT = {"batch_size": 100, "epochs": None, "max_steps": 9, "optimizer": "sgd", "init": "reference"}
EXACT |= {"precision": "float32", "validations_per_epoch": 1}
# `own_log` gives tables of 6 to 52 rows, so there are some of each place.
PLACES = {"shard_above": 8, "split_rows_above": 23}


def run_on_ranks(ranks, gpu, function, *arguments):
    """As under torchrun, but in processes that need not import torch anew."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    processes = [start(_as_rank, rank, ranks, port, gpu, function, arguments) for rank in range(ranks)]
    try:
        wait_until(
            lambda: all(one.exitcode == 0 for one in processes), lambda: not any(one.exitcode for one in processes)
        )
    finally:
        for process in processes:
            process.kill()


def _as_rank(rank, ranks, port, gpu, function, arguments):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    variables |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    os.environ |= {name: str(value) for name, value in variables.items()}
    torch.distributed.init_process_group("nccl" if gpu else "gloo")
    function(*arguments)
    torch.distributed.destroy_process_group()


def check_local_batches(data, monkeypatch, device, batch_size, first_step, ranks):
    """Put back in their positions, the ranks' rows are the batches of one process, into the next epoch too."""
    monkeypatch.setattr(order, "BLOCK_ROWS", 64)
    monkeypatch.setattr(order, "WINDOW_ROWS", 256)

    def first_batches(device, *place):
        feeds = (RankFeeds if place else Feeds)(data.train, batch_size, 3, first_step, *place)
        with closing(feeds.fastest(device)) as batches:
            return list(itertools.islice(batches, 8))

    by_rank = [first_batches(device, rank, ranks) for rank in range(ranks)]
    for whole, *parts in zip(first_batches(torch.device("cpu")), *by_rank, strict=True):
        rows, positions = len(whole["labels"]), np.concatenate([part.local.positions for part in parts])
        assert sorted(positions) == list(range(rows))
        assert {(len(part["labels"]), part.local.batch_rows) for part in parts} == {(-(-rows // ranks), rows)}
        for name, tensor in whole.items():
            joined = torch.cat([part[name][: len(part.local.positions)] for part in parts]).cpu()
            torch.testing.assert_close(joined, tensor[positions], equal_nan=True, rtol=0, atol=0)


def train_each(data, folder, runs):
    for name, options in runs.items():
        dp.train(data, folder / name, **options)


def _train_each_and_as_on_a_gpu(data, folder, runs):
    """The last run takes a GPU's way, also on a CPU: trial steps that are undone, and metrics on the device."""
    *plain, last = runs.items()
    train_each(data, folder, dict(plain))
    with (
        mock.patch.object(CpuBackend, "accelerate", lambda _, step, batch, __: Tuner(step, batch, None).fastest()),
        mock.patch.object(Tuner, "_choose_kernels", lambda _: []),
        mock.patch.object(CpuBackend, "held_out_rows", lambda own, rows: HeldOutRowsOnDevice(rows, own.world)),
        warnings.catch_warnings(action="error", category=dp.PipelineWarning),
    ):
        warnings.filterwarnings("ignore", "No better than a constant")
        train_each(data, folder, dict([last]))


def weighted_data(prepare):
    """Batches of 100 end with one of a single row, and batches of 233 with one of two. The 2 test rows are few too."""
    return prepare(own_log(701), val=own_log(151, 1), test=own_log(40, 2).groupby("clicked").head(1), weight="w")


class Normalized(torch.nn.Module):
    """An interaction of a user's own, with batch norm over three dimensions and dropout of several entries a row."""

    def __init__(self, count, width):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(count)

    def forward(self, vectors):
        entries = self.norm(vectors).flatten(0, 1)
        return torch.nn.functional.dropout(entries, 0.2, self.training).view(len(vectors), -1)


def _stop_at_once(row):
    return True


def check_same_results(prepare, folder, ranks, gpu):
    """Against one process, with weights and a last batch of fewer rows than ranks."""
    data, common = weighted_data(prepare), EXACT | PLACES | {"gpu": gpu}
    runs = {model: small_options(model) | common | {"max_steps": 2} for model in MODELS if model != "dlrm"}
    changes = {
        "sgd": {"table_optimizer": "sgd", "click_statistics": 4, "qr_above": 40, "host_tables_above": 23},
        "adagrad": {"batch_size": 233},
        "adam": {"table_optimizer": "adam", "split_rows_above": 0, "max_steps": 3},
        "whole": {"split_rows_above": None, "num_workers": 1},
        "two-row-norm": {"batch_norm": True, "batch_size": 233, "max_steps": 4, "learning_rate": 1e-3},
        "custom": {"interaction": Normalized, "max_steps": 3},
        "own code": OWN_MODEL | {"loss": log_loss, "callback": _stop_at_once, "max_steps": None},
        "hidden": {"monotone": "price:+", "ignore": "site", "click_statistics": 3, "max_steps": 3},
        "one-row-norm": {"batch_norm": True, "dropout": 0.3},
    }
    runs |= {name: SMALL | common | change for name, change in changes.items()}
    run_on_ranks(ranks, gpu, _train_each_and_as_on_a_gpu, data.path, folder / "together", runs)
    assert_same_as_alone(data, folder, ranks, runs)


def check_other_features(prepare, folder, ranks, gpu):
    """A history that shares its table, three outcomes, narrow tables, frozen vectors and --init-from."""
    log = own_log(701)
    log = log.assign(bought=log.clicked * (log.w > 1), spent=log.price)
    outcomes = {"label": "clicked,bought", "target": "spent", "given": "bought=clicked", "ignore": "price"}
    data = prepare(log, history="seen=ad_id:4", per="user_id", time="when", weight="w", **outcomes)
    vectors = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 8)) / 4).add_prefix("x")
    vectors.rename_axis("ad_id").to_csv(folder / "ads.csv")
    common = SMALL | EXACT | {"gpu": gpu, "shard_above": 8, "narrow": "user_id:4"}
    runs = {
        "whole": common | {"model": "mmoe"},
        "split": common | {"split_rows_above": 20, "pretrained": f"ad_id={folder / 'ads.csv'}", "freeze": "ad_id"},
        "next": common | {"split_rows_above": 0, "init_from": folder / "together/whole", "max_steps": 3},
    }
    run_on_ranks(ranks, gpu, train_each, data.path, folder / "together", runs)
    assert_same_as_alone(data, folder, ranks, runs)


def assert_same_as_alone(data, folder, ranks, runs):
    for name, options in runs.items():
        alone = dp.train(data, folder / "alone" / name, **options | {"plain": True, "num_workers": 0})
        code = {option: options[option] for option in ("model", "interaction") if callable(options.get(option))}
        together = dp.load(folder / "together" / name, **code)
        assert f"{ranks} ranks" in together.metrics["train"]["device"]
        assert_same_run(together, dp.load(alone.path, **code), name)


def assert_same_run(found, expected, name=""):
    states = (run.model.state_dict() for run in (found, expected))
    torch.testing.assert_close(*states, rtol=0, atol=1e-4, msg=lambda message: f"{name}: {message}")
    for split in ("val", "test"):
        for metric in ("rows", "logloss", "calibration"):
            assert found.metrics[split][metric] == pytest.approx(expected.metrics[split][metric], abs=1e-4), name
    np.testing.assert_allclose(found.folder.scores(), expected.folder.scores(), atol=1e-4, err_msg=name)
    np.testing.assert_allclose(found.history.train_loss, expected.history.train_loss, atol=1e-4, err_msg=name)


def _stop_and_resume(data, folder, options):
    saving._CHUNK_BYTES = 1000  # So that each table takes several chunks, the last of them short.
    dp.train(data, folder / "unbroken", interaction=Interrupting(), **options)
    for name in ("same", "fewer"):
        with suppress(KeyboardInterrupt):
            dp.train(data, folder / name, interaction=Interrupting(4), **options)
        assert not dp.load(folder / name).metrics
    dp.train(data, folder / "same", interaction=Interrupting(), resume=True, **options)

    # One rank has too little memory for the largest table, so it is split unasked, in each member of an ensemble.
    held, groups, build = [], weakref.WeakSet(), trainer.Trainer._build

    def build_and_watch(self, architecture, data, training=True):
        assert not (training and groups), "The tables of an earlier model are still in memory."
        model = build(self, architecture, data, training)
        groups.update(model.embeddings.groups)
        held.extend(len(group.weight) for group in model.embeddings.groups)
        return model

    with (
        mock.patch.object(Ranks, "free_host_memory", lambda _: 6000),
        mock.patch.object(trainer.Trainer, "_build", build_and_watch),
    ):
        ensemble = {"members": 2, "numeric_buckets": 0, "no_report": False, "split_rows_above": None}
        run = dp.train(data, folder / "ensemble", **options | ensemble | {"host_tables_above": 0})
    assert 0 < max(held) < max(run.encoder.table_sizes)

    full_disk = mock.patch.object(saving, "write_at", side_effect=OSError(28, "No space left on device"))
    with full_disk, pytest.raises(dp.PipelineError, match="No space"):
        dp.train(data, folder / "full", **options)


def _train_and_score_under_a_cap(data, folder):
    """The table takes 192 MB, and this process may take 150 MB more than it has."""
    saving._CHUNK_BYTES = 1 << 20  # The allocator keeps up to six chunks, which at full size would reach the cap.
    options = SMALL | EXACT | {"embedding_dim": 64, "max_steps": 2, "plain": True}
    cap = psutil.Process().memory_info().data + 150 * 10**6
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(MemoryError):
        np.empty(192 * 10**6, np.uint8)
    run = dp.train(data, folder / "capped", **options)
    if torch.distributed.get_rank() == 0:
        rows = dp.open_data(data).test[:].arrays
        np.testing.assert_allclose(run.score_arrays(rows), run.folder.scores()[0], atol=1e-6)


def check_memory_cap(prepare, folder, ranks):
    log = own_log(300)[["user_id", "price", "clicked"]]
    data = prepare(log, hash_size=750_000)
    run_on_ranks(ranks, False, _train_and_score_under_a_cap, data.path, folder)


def check_checkpoints(prepare, folder, ranks, gpu):
    """A run with split tables and dropout resumes on as many ranks, and on one fewer."""
    log = own_log(701).assign(user_id=np.arange(701) % 233)
    data = prepare(log, split="80/10/10", weight="w", min_count=1)
    options = SMALL | EXACT | PLACES | {"gpu": gpu}
    run_on_ranks(ranks, gpu, _stop_and_resume, data.path, folder, options)
    resuming = {"fewer": options | {"interaction": Interrupting(), "resume": True, "split_rows_above": 10}}
    run_on_ranks(ranks - 1, gpu, train_each, data.path, folder, resuming)
    unbroken, same, fewer = (
        dp.load(folder / name, interaction=Interrupting()) for name in ("unbroken", "same", "fewer")
    )
    assert_same_weights(same, unbroken, 1e-4 if gpu else 0.0)
    assert_same_run(fewer, unbroken)
    ensemble = dp.load(folder / "ensemble")
    assert dp.evaluate(ensemble)["logloss"] == pytest.approx(ensemble.metrics["test"]["logloss"], abs=1e-5)
