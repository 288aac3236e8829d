"""Run by `make gpu-check`, and skipped where there is no CUDA device."""

from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from tests.gpu.checks import check_feeds, check_kernels, recipe
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import SMALL, Interrupting, assert_same_weights, finished, torchrun

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:.*cannot be used here"),  # A fallback would hide the path under test.
]


def test_the_kernels_match_plain_torch():
    check_kernels("cuda")


@pytest.mark.parametrize("kind", ["sgd", "adagrad"])
def test_a_row_past_element_2_to_the_31(kind):
    from dlrm_pipeline.training.optim.rows_triton import TritonRowOptimizer

    if torch.cuda.mem_get_info()[0] < 11e9:
        pytest.skip("needs 11 GB of GPU memory")
    optimizer = TritonRowOptimizer(torch.zeros(2**24 + 9, 128, device="cuda"), recipe(kind))
    optimizer.rate.fill_(1.0)
    optimizer.update(torch.tensor([2**24 + 5, 3, 2**24 + 5], device="cuda"), torch.ones(3, 128, device="cuda"))
    assert optimizer.weight.sum(1).nonzero().flatten().tolist() == [3, 2**24 + 5]
    assert optimizer.weight[2**24 + 5].tolist() == pytest.approx([-2 if kind == "sgd" else -4 / 17**0.5] * 128)


@pytest.mark.parametrize(("batch_size", "first_step"), [(500, 4), (7, 340), (5000, 1)])
def test_every_feed_gives_the_same_batches(own_data, monkeypatch, batch_size, first_step):
    check_feeds(own_data, monkeypatch, torch.device("cuda"), batch_size, first_step)


@pytest.mark.parametrize("options", [{}, {"click_statistics": 5}, {"num_workers": 2}, {"host_tables_above": 20}])
def test_the_fast_step_follows_the_cpu_through_a_short_last_batch(own_data, fit, options):
    exact = {
        "optimizer": "sgd",
        "init": "reference",
        "precision": "float32",
        "max_steps": 25,
        "validations_per_epoch": 1,
    }
    assert_same_weights(dp.load(fit(own_data, gpu=True, **exact, **options).path), fit(own_data, **exact), 1e-4)


def test_auc_and_scores_agree_with_a_cpu_run(prepare, tmp_path):
    log = dp.generate(tmp_path / "log.txt", rows=200_000, quiet=True)
    data = prepare(log)
    on_gpu, on_cpu = (dp.train(data, tmp_path / str(gpu), gpu=gpu, trials=1, quiet=True) for gpu in (True, False))
    assert on_gpu.metrics["test"]["auc"] == pytest.approx(on_cpu.metrics["test"]["auc"], abs=0.005)
    np.testing.assert_allclose(on_gpu.predict(log), dp.load(on_gpu.path).predict(log), atol=1e-5)


def test_a_run_resumes_with_the_same_dropout(own_data, fit, tmp_path):
    options = SMALL | {"gpu": True, "precision": "float32", "optimizer": "sgd"}
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "run", interaction=Interrupting(23), **options)
    resumed = dp.train(own_data, tmp_path / "run", interaction=Interrupting(), resume=True, **options)
    assert_same_weights(resumed, fit(own_data, interaction=Interrupting(), **options), 1e-4)


def test_a_run_that_was_captured_in_a_graph_resumes(own_data, fit, tmp_path):
    options = SMALL | {"gpu": True, "precision": "float32", "optimizer": "sgd"}
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "run", **options | {"quiet": False})
    assert_same_weights(dp.train(own_data, tmp_path / "run", resume=True, **options), fit(own_data, **options), 1e-4)


class Annealed(torch.nn.Module):
    """Its result depends on Python state, which a graph would freeze."""

    steps = 0

    def forward(self, vectors):
        self.steps += self.training
        return vectors.flatten(1) * min(self.steps / 20, 1)


def test_a_custom_interaction_runs_its_python_on_every_step(own_data, fit):
    with pytest.raises(KeyboardInterrupt):
        fit(own_data, gpu=True, interaction=Interrupting(30))
    assert fit(own_data, gpu=True, interaction=Annealed()).history.val_auc.max() > 0.65


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_two_ranks_over_nccl_agree_with_one_gpu(own_data, fit, tmp_path):
    options = SMALL | {"gpu": True, "precision": "float32", "optimizer": "sgd", "max_steps": 25}
    finished(torchrun(2, data=own_data.path, out=tmp_path / "run", shard_above=10, **options))
    assert_same_weights(dp.load(tmp_path / "run"), dp.load(fit(own_data, **options).path), 1e-4)


def test_a_search_gives_an_ensemble_that_scores_alike_on_the_cpu(own_data, fit):
    run = fit(own_data, gpu=True, trials=3, members=2)
    assert dp.evaluate(run.path)["logloss"] == pytest.approx(run.metrics["test"]["logloss"], abs=1e-5)
