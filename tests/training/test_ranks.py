"""The documented torchrun command, with gloo on loopback."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import Planner
from tests.support import ROOT, SMALL, assert_same_weights, flags, own_log, wait_until
from tests.training.test_resume import checkpoint


def torchrun(ranks, cwd=None, **options):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        str(ranks),
    ]
    return subprocess.Popen(
        [*launcher, ROOT / "scripts/train.py", *flags(options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
    )


def finished(process):
    printed = process.communicate(timeout=240)[0]
    assert process.returncode == 0, printed
    return printed


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_after_20_sgd_steps_with_a_last_batch_of_one_row(prepare, fit, tmp_path, ranks):
    data = prepare(own_log(701), weight="w", split="100/0/0")
    options = SMALL | {
        "batch_size": 100,
        "epochs": None,
        "max_steps": 20,
        "optimizer": "sgd",
        "table_optimizer": "sgd",
        "init": "reference",
        "qr_above": 40,
    }
    printed = finished(
        torchrun(ranks, tmp_path, data=data.path, shard_above=10, host_tables_above=23, **options | {"quiet": False})
    )
    (out,) = (tmp_path / "runs").iterdir()
    assert printed.count("Trained in") == 1 and f"of rank {ranks - 1}" in printed
    assert_same_weights(dp.load(out), fit(data, **options), 1e-5)


def test_a_killed_rank_ends_the_others_and_another_count_of_ranks_resumes(own_data, tmp_path):
    out = tmp_path / "run"
    process = torchrun(3, data=own_data.path, out=out, shard_above=30, checkpoint_every=3)
    wait_until(lambda: checkpoint(out), lambda: process.poll() is None)
    ranks = psutil.Process(process.pid).children()
    ranks[-1].send_signal(signal.SIGKILL)
    process.communicate(timeout=120)
    assert process.returncode != 0 and not psutil.wait_procs(ranks, timeout=10)[1] and not dp.load(out).metrics
    assert "Resuming from step" in finished(torchrun(2, out=out, resume=True, shard_above=10))
    alone, together = dp.train(own_data, tmp_path / "alone", quiet=True), dp.load(out)
    for name in ("auc", "logloss", "rows"):
        assert together.metrics["test"][name] == pytest.approx(alone.metrics["test"][name], abs=1e-3)
    assert dp.evaluate(out)["logloss"] == pytest.approx(together.metrics["test"]["logloss"], abs=1e-6)


def test_no_rank_holds_all_the_tables(data):
    architecture = dp.DLRM(data).architecture
    planner, total = (
        Planner(architecture, torch.device("cpu"), training=True),
        sum(table.rows for table in architecture.tables),
    )
    held = [
        sum(len(group.weight) for group in Network(architecture, planner.plan(rank, 3, 30)).embeddings.groups)
        for rank in range(3)
    ]
    assert max(held) < 0.45 * total <= 0.45 * sum(held)


def test_tables_that_do_not_fit_the_device_go_to_the_host_largest_first(data):
    planner = Planner(dp.DLRM(data).architecture, torch.device("cpu"), training=True)
    free = planner.size(*planner.tables) // 2
    placement = planner.plan(free=free)
    host, device = (
        [table for table in planner.tables if placement.of(table).on_host == side] for side in (True, False)
    )
    assert 0 < planner.size(*device) < free and min(table.rows for table in host) >= max(table.rows for table in device)
    with pytest.raises(dp.PipelineError, match=r"of GPU memory.*--host-tables-above"):
        planner.plan(free=free, host_above=10**6)
