"""Several ranks, and the documented torchrun command, with gloo on loopback."""

import signal
import sys

import numpy as np
import psutil
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.model import placement, weights
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import PlacementPlanner
from tests.backends import rank_checks
from tests.support import checkpoint, finished, torchrun, wait_until


def test_three_ranks_agree_with_one_process(prepare, tmp_path):
    rank_checks.check_same_results(prepare, tmp_path, ranks=3, gpu=False)


def test_split_tables_resume_on_any_count_of_ranks(prepare, tmp_path):
    rank_checks.check_checkpoints(prepare, tmp_path, ranks=3, gpu=False)


def test_the_other_features_work_on_two_ranks(prepare, tmp_path):
    rank_checks.check_other_features(prepare, tmp_path, ranks=2, gpu=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_ranks_train_and_one_scores_a_table_that_none_may_hold(prepare, tmp_path):
    rank_checks.check_memory_cap(prepare, tmp_path, ranks=3)


def test_a_killed_rank_ends_the_others_and_another_count_of_ranks_resumes(own_data, tmp_path):
    process = torchrun(
        3, tmp_path, data=own_data.path, shard_above=10, split_rows_above=30, checkpoint_every=3, trials=1
    )
    wait_until(lambda: list(tmp_path.glob("runs/[!.]*/run.json")), lambda: process.poll() is None)
    (out,) = tmp_path.glob("runs/[!.]*")
    wait_until(lambda: checkpoint(out), lambda: process.poll() is None)
    ranks = psutil.Process(process.pid).children()
    ranks[-1].send_signal(signal.SIGKILL)
    process.communicate(timeout=120)
    assert process.returncode != 0 and not psutil.wait_procs(ranks, timeout=10)[1] and not dp.load(out).metrics
    printed = finished(torchrun(2, out=out, resume=True, shard_above=10))
    assert printed.count("Resuming from step") == printed.count("Trained in") == 1 and "of rank 1" in printed
    alone, together = dp.train(own_data, tmp_path / "alone", quiet=True, trials=1), dp.load(out)
    for name in ("auc", "logloss", "rows"):
        assert together.metrics["test"][name] == pytest.approx(alone.metrics["test"][name], abs=1e-3)
    assert dp.evaluate(out)["logloss"] == pytest.approx(together.metrics["test"]["logloss"], abs=1e-6)


def test_no_rank_holds_all_the_tables(data):
    architecture = dp.DLRM(data, numeric_buckets=0).architecture
    planner, total = (
        PlacementPlanner(architecture, torch.device("cpu"), training=True),
        sum(table.rows for table in architecture.tables),
    )
    held = [
        sum(len(group.weight) for group in Network(architecture, planner.plan(rank, 3, 30)).embeddings.groups)
        for rank in range(3)
    ]
    assert max(held) < 0.45 * total <= 0.45 * sum(held)


def test_tables_are_split_only_until_each_ranks_fit(data):
    planner = PlacementPlanner(dp.DLRM(data, numeric_buckets=0).architecture, torch.device("cpu"), training=True)
    largest = max(planner.tables, key=planner.size)

    def split(**memory):
        places = planner.plan(0, 200, **memory).places
        assert not any(place.on_host for place in places.values())
        return [table for table, place in places.items() if place.is_split]

    for memory in ("free", "free_on_host"):
        assert not split(**{memory: 2 * planner.size(largest)})
        assert largest in (tight := split(**{memory: planner.size(largest)})) and len(tight) < len(planner.tables)
    with pytest.raises(dp.PipelineError, match="of each rank's host memory"):
        planner.require_host_memory(planner.plan(0, 200, free_on_host=100), 100)


@pytest.mark.parametrize("writable", [False, True])
def test_tables_that_do_not_fit_the_memory_score_from_their_files(own_run, monkeypatch, writable):
    rows, expected = own_run.training_data().test[:].arrays, own_run.folder.scores()[0]
    monkeypatch.setattr(placement, "free_host_memory", lambda: 2000)
    monkeypatch.setattr(weights, "free_host_memory", lambda: 10**9 * writable)
    run = dp.load(own_run.path)
    mapped = [group for group in run.model.embeddings.groups if group.place.is_mapped]
    assert 1 < len(mapped) < len(run.model.architecture.tables) and mapped[0].weight.requires_grad == writable
    np.testing.assert_allclose(run.score_arrays(rows), expected, atol=1e-6)


def test_tables_that_do_not_fit_the_device_go_to_the_host_largest_first(data):
    planner = PlacementPlanner(dp.DLRM(data).architecture, torch.device("cpu"), training=True)
    free = planner.size(*planner.tables) // 2
    placement = planner.plan(free=free)
    host, device = (
        [table for table in planner.tables if placement.of(table).on_host == side] for side in (True, False)
    )
    assert 0 < planner.size(*device) < free and min(table.rows for table in host) >= max(table.rows for table in device)
    with pytest.raises(dp.PipelineError, match=r"of GPU memory.*--host-tables-above"):
        planner.plan(free=free, host_above=10**6)
