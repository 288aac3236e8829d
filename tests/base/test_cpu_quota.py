"""A container sees all the cores of its machine, and may use the time of only a few."""

import os

import pytest
import torch

from dlrm_pipeline.base import process
from dlrm_pipeline.model.devices import using_threads


@pytest.fixture
def in_cgroup(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        process.cpu_quota.cache_clear()

    monkeypatch.setattr(process, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(process, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield enter
    process.cpu_quota.cache_clear()


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f", version_1("cpu,cpuacct", 400_000), 4),
        ("1:cpu:/job", version_1("cpu/job", -1), 64),
    ],
)
def test_the_cores_are_the_fewest_that_any_cgroup_above_allows(in_cgroup, membership, files, cores):
    in_cgroup(membership, files)
    assert process.available_cores() == cores


@pytest.mark.parametrize(("asked", "used"), [(None, 2), (3, 3)])
def test_training_keeps_to_the_quota_unless_it_is_given_a_count(in_cgroup, data, fit, asked, used):
    in_cgroup("0::/", {"cpu.max": "200000 100000"})
    with using_threads(4):
        assert fit(data, threads=asked, max_steps=2).metrics["train"]["device"] == f"CPU, threads: {used}"
        assert torch.get_num_threads() == 4
