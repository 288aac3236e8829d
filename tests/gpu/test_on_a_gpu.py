"""Run by `make gpu-check`, and skipped where there is no CUDA device."""

import itertools

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.loading import feed
from tests.gpu.checks import check_kernels, recipe
from tests.support import assert_same_weights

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


def test_every_feed_gives_the_same_batches(own_data):
    position, device = (own_data.train, 500, 3, 4), torch.device("cuda")
    expected = [tuple(batch) for batch in itertools.islice(feed.host_feed(*position, workers=0), 20)]
    for other in (
        feed.resident_feed(*position, device),
        feed.pinned_feed(feed.host_feed(*position, workers=0), device),
    ):
        torch.testing.assert_close(
            [tuple(batch.to("cpu")) for batch in itertools.islice(other, 20)], expected, equal_nan=True
        )


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"host_tables_above": 20}])
def test_the_fast_step_follows_the_cpu_through_a_short_last_batch(own_data, fit, options):
    exact = {
        "optimizer": "sgd",
        "init": "reference",
        "precision": "float32",
        "max_steps": 25,
        "validations_per_epoch": 1,
    }
    assert_same_weights(dp.load(fit(own_data, gpu=True, **exact, **options).path), fit(own_data, **exact), 5e-3)


def test_auc_and_scores_agree_with_a_cpu_run(prepare, tmp_path):
    log = dp.generate(tmp_path / "log.txt", rows=200_000, quiet=True)
    data = prepare(log)
    on_gpu, on_cpu = (dp.train(data, tmp_path / str(gpu), gpu=gpu, quiet=True) for gpu in (True, False))
    assert on_gpu.metrics["test"]["auc"] == pytest.approx(on_cpu.metrics["test"]["auc"], abs=0.005)
    np.testing.assert_allclose(on_gpu.predict(log), dp.load(on_gpu.path).predict(log), atol=1e-5)
