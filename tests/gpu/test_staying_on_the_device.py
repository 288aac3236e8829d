"""Validation and the tables' first values, by the code that a GPU runs, on the CPU and the meta device."""

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda.device_metrics import DeviceCollector
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model import tables as uniform
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.gpu.checks import check_held_out_rows
from tests.support import own_log

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize(("exact_rows", "free_memory"), [(10**6, 10**9), (10, 0)])
def test_metrics_on_the_device_equal_the_hosts(own_data, monkeypatch, exact_rows, free_memory):
    check_held_out_rows(own_data, monkeypatch, CPU, exact_rows, free_memory)


def test_a_split_with_no_rows_or_no_click_has_undefined_metrics(prepare, monkeypatch):
    with pytest.warns(dp.PipelineWarning, match="one class"):
        data = prepare(own_log(200), val=own_log(50).assign(clicked=0))
    assert data.rows["test"] == 0
    check_held_out_rows(data, monkeypatch, CPU, 10**6, 10**9)


@pytest.mark.parametrize("rows", [64, 10**9])
def test_scoring_a_block_and_adding_it_up_read_nothing_back(own_data, rows):
    step = Step(Network(dp.DLRM(own_data).architecture, Placement(META)), World(META), own_data)
    block = to_device(to_tensors(own_data.val[:64].arrays, torch.int32), META)
    scores = step.scorer.score_tensors(block)
    DeviceCollector(own_data.schema.outcomes, rows, 0, META).add_tensors(scores, block)
    assert scores.is_meta and len(scores) == 64


def test_first_values_are_uniform_independent_and_the_same_in_parts_of_any_size(monkeypatch):
    def filled(seed):
        uniform.fill_uniform(values := torch.empty(20_001, 5), -1, 3, seed)
        return values

    first, other = filled("a"), filled("b")
    shares = np.histogram(first, 8, (-1, 3))[0] / first.numel()
    assert shares.sum() == pytest.approx(1) and shares == pytest.approx(1 / 8, abs=0.005)
    neighbours = torch.cat([first[1:], first[:-1], other[1:]], 1)
    torch.testing.assert_close(neighbours.T.corrcoef(), torch.eye(15), atol=0.035, rtol=0)
    monkeypatch.setattr(uniform, "_CPU_PART", 1000)
    assert torch.equal(filled("a"), first)


def test_the_rate_of_the_whole_job_counts_every_model_and_all_the_time(own_data, fit, capsys):
    train = fit(own_data, members=2, max_steps=3, epochs=None, quiet=False).metrics["train"]
    assert train["job_rows"] == 2 * train["rows"] == 2 * 3 * 128 and train["job_seconds"] > 2 * train["seconds"]
    assert train["job_rows_per_second"] == pytest.approx(train["job_rows"] / train["job_seconds"])
    assert f"{train['job_rows_per_second']:,.0f} rows/s" in capsys.readouterr().out
