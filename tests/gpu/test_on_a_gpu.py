"""Run by `make gpu-check`, and skipped where there is no CUDA device."""

import itertools
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda.feeds import upload_blocks
from dlrm_pipeline.backends.cuda.tuner import Tuner
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model.tables import fill_uniform
from dlrm_pipeline.storage.split import Split
from tests.backends import rank_checks
from tests.gpu.checks import Annealed, check_feeds, check_held_out_rows, check_two_towers
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import (
    OWN_MODEL,
    SMALL,
    Interrupting,
    accelerated,
    assert_same_weights,
    finished,
    log_loss,
    own_log,
    torchrun,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:.*cannot be used here"),  # A fallback would hide the path under test.
]


@pytest.fixture(scope="module")
def checks():
    """They import Triton."""
    from tests.gpu import kernel_checks

    return kernel_checks


@pytest.fixture
def every_kernel_is_faster(monkeypatch):
    """A small model's timings could drop the kernels under test."""
    seconds = itertools.count(10**6, -1)
    monkeypatch.setattr(Tuner, "_seconds", lambda *_: next(seconds))


def test_the_row_update_matches_plain_torch(checks):
    checks.check_row_update("cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_lookups_and_the_relu_match_plain_torch(checks, dtype):
    checks.check_gather_and_dot("cuda", dtype, size=1000)
    checks.check_relu("cuda", dtype)


def test_whole_steps_with_every_kernel_match_the_plain_step(checks, data, own_data):
    checks.check_whole_steps(data, own_data, "cuda", rows=500)


@pytest.mark.parametrize(
    "options", [{}, {"interaction": "cross"}, {"optimizer": "adamw", "table_optimizer": "adagrad"}]
)
def test_every_kernel_passes_the_start_up_check_in_bf16_and_in_a_graph(checks, data, options):
    step = checks.make_step(data, "cuda", bf16=True, embedding_dim=128, top_mlp=(256, 64), batch_size=2048, **options)
    tuned = accelerated(step, to_device(to_tensors(data.train[:2048].arrays, torch.int32), step.world.device))
    assert tuned.is_graphed and len(tuned.timings) == (4 if "interaction" in options else 5)
    assert tuned.timings[tuple(tuned.kernels)] == min(tuned.timings.values())


def test_the_lookups_read_a_row_past_element_2_to_the_31():
    from dlrm_pipeline.backends.cuda import fused_lookup

    if torch.cuda.mem_get_info()[0] < 11e9:
        pytest.skip("needs 11 GB of GPU memory")
    table, rows = torch.zeros(2**24 + 9, 128, device="cuda"), torch.tensor([[2**24 + 5, 3]], device="cuda")
    table[2**24 + 5], table[3] = 2, 1
    assert fused_lookup.gather(table, rows, torch.bfloat16)[0, :, 0].tolist() == [2, 1]
    embedded = fused_lookup.defer(table, rows, torch.bfloat16).requires_grad_()
    product = fused_lookup.FusedDot.apply(embedded.new_empty(1, 0, 128), embedded, table, rows, 1)[0, 128]
    assert product.item() == 256 and torch.autograd.grad(product, embedded)[0][0, :, 0].tolist() == [1, 2]


def test_tables_start_with_the_same_values_as_on_a_cpu():
    on_gpu, on_cpu = (torch.empty(2**21 + 1, 9, device=device) for device in ("cuda", "cpu"))
    for table in (on_gpu, on_cpu):
        fill_uniform(table, -0.1, 0.3, "seed")
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=0)


@pytest.mark.parametrize(("exact_rows", "free_memory"), [(10**6, 10**9), (10, 0)])
def test_metrics_on_the_device_equal_the_hosts(own_data, monkeypatch, exact_rows, free_memory):
    check_held_out_rows(own_data, monkeypatch, torch.device("cuda"), exact_rows, free_memory)


def test_uploads_stay_intact_while_the_device_is_far_behind():
    """Each buffer is filled many times while earlier chunks still wait to be read."""
    rows = Split({"labels": np.arange(40, dtype=np.float32).repeat(1 << 20)})
    busy, sums = torch.zeros(4096, 4096, device="cuda"), []
    for chunk in upload_blocks(rows, 1 << 20, torch.device("cuda")):
        busy = busy @ busy
        sums.append(chunk["labels"].double().mean())
    assert torch.stack(sums).tolist() == list(range(40))


@pytest.mark.parametrize("kind", ["sgd", "adagrad"])
def test_the_update_of_a_row_past_element_2_to_the_31(checks, kind):
    from dlrm_pipeline.backends.cuda.row_kernels import TritonRowOptimizer

    if torch.cuda.mem_get_info()[0] < 11e9:
        pytest.skip("needs 11 GB of GPU memory")
    optimizer = TritonRowOptimizer(torch.zeros(2**24 + 9, 128, device="cuda"), checks.recipe(kind))
    optimizer.rate.fill_(1.0)
    optimizer.update(torch.tensor([2**24 + 5, 3, 2**24 + 5], device="cuda"), torch.ones(3, 128, device="cuda"))
    assert optimizer.weight.sum(1).nonzero().flatten().tolist() == [3, 2**24 + 5]
    assert optimizer.weight[2**24 + 5].tolist() == pytest.approx([-2 if kind == "sgd" else -4 / 17**0.5] * 128)


@pytest.mark.parametrize(("batch_size", "first_step"), [(500, 4), (7, 340), (5000, 1)])
def test_every_feed_gives_the_same_batches(own_data, monkeypatch, batch_size, first_step):
    check_feeds(own_data, monkeypatch, torch.device("cuda"), batch_size, first_step)


@pytest.mark.usefixtures("every_kernel_is_faster")
@pytest.mark.parametrize(
    ("has_lists", "options"),
    [
        (False, {}),
        (False, {"interaction": "concat"}),
        (True, {}),
        (True, {"click_statistics": 5}),
        (True, {"num_workers": 2}),
        (True, {"host_tables_above": 20}),
    ],
)
def test_the_fast_step_follows_the_cpu_through_a_short_last_batch(data, own_data, fit, has_lists, options):
    data = own_data if has_lists else data
    exact = {
        "optimizer": "sgd",
        "init": "reference",
        "precision": "float32",
        "max_steps": 35,
        "validations_per_epoch": 1,
    }
    assert_same_weights(dp.load(fit(data, gpu=True, **exact, **options).path), fit(data, **exact, **options), 1e-4)


def test_training_by_window_gives_the_weights_of_resident_training(data, fit, monkeypatch):
    options = {"gpu": True, "precision": "float32", "optimizer": "sgd"}
    monkeypatch.setattr("dlrm_pipeline.loading.order.BLOCK_ROWS", 64)
    monkeypatch.setattr("dlrm_pipeline.loading.order.WINDOW_ROWS", 256)
    resident = fit(data, **options)
    monkeypatch.setattr("dlrm_pipeline.loading.feed._DEVICE_SHARE_FOR_DATA", 0)
    assert_same_weights(fit(data, **options), resident, 1e-4)


@pytest.mark.usefixtures("every_kernel_is_faster")
def test_a_run_that_diverges_is_stopped_despite_the_fused_relu(data, fit):
    with pytest.raises(dp.PipelineError, match="not finite"):
        fit(data, gpu=True, optimizer="sgd", learning_rate=1e20)


@pytest.mark.usefixtures("every_kernel_is_faster")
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


def test_a_custom_interaction_runs_its_python_on_every_step(own_data, fit):
    with pytest.raises(KeyboardInterrupt):
        fit(own_data, gpu=True, interaction=Interrupting(30))
    assert fit(own_data, gpu=True, interaction=Annealed()).history.val_auc.max() > 0.65


def test_a_users_model_and_loss_train_beside_a_position_and_a_monotone_column(prepare, fit):
    data, options = prepare(own_log(3001), position="w"), {"gpu": True, "monotone": "price:+", "ignore": "site"}
    for code in ({}, OWN_MODEL | {"loss": log_loss}):
        assert fit(data, epochs=6, **options, **code).metrics["test"]["auc"] > 0.7


@pytest.mark.parametrize(("batch_size", "first_step", "ranks"), [(500, 4, 3), (2, 1199, 4)])
def test_the_ranks_local_batches_make_up_each_batch(own_data, monkeypatch, batch_size, first_step, ranks):
    rank_checks.check_local_batches(own_data, monkeypatch, torch.device("cuda"), batch_size, first_step, ranks)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("check", ["check_same_results", "check_checkpoints", "check_other_features"])
def test_ranks_over_nccl(prepare, tmp_path, check):
    getattr(rank_checks, check)(prepare, tmp_path, ranks=min(torch.cuda.device_count(), 3), gpu=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_torchrun_trains_split_tables_in_the_default_precision(own_data, fit, tmp_path):
    options = SMALL | {"gpu": True, "shard_above": 10, "split_rows_above": 30}
    assert "cannot be used here" not in finished(torchrun(2, data=own_data.path, out=tmp_path / "run", **options))
    together, alone = (run.metrics["test"]["logloss"] for run in (dp.load(tmp_path / "run"), fit(own_data, **options)))
    assert together == pytest.approx(alone, abs=0.01)


def test_a_search_gives_an_ensemble_that_scores_alike_on_the_cpu(own_data, fit):
    run = fit(own_data, gpu=True, trials=3, members=2)
    assert dp.evaluate(run.path)["logloss"] == pytest.approx(run.metrics["test"]["logloss"], abs=1e-5)


def test_two_towers_train_and_recommend_as_on_a_cpu(prepare, tmp_path):
    check_two_towers(prepare, tmp_path)
