"""The tests that test_pretend_cuda.py runs. To run some alone:

python -m tests.gpu.pretend_cuda -m pytest tests/gpu/on_pretend_cuda.py -k feed
"""

import gc
from contextlib import closing, redirect_stdout
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda import device_metrics, fused_lookup
from dlrm_pipeline.backends.cuda import tuner as choice
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds, upload_whole
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds
from dlrm_pipeline.cli.main import main
from dlrm_pipeline.loading import order
from dlrm_pipeline.model import weights
from dlrm_pipeline.search import proposals
from dlrm_pipeline.training.step import Step
from tests.gpu.checks import Annealed, check_two_towers
from tests.gpu.pretend_cuda.device import device
from tests.gpu.pretend_cuda.tensors import CPU, CUDA
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import SMALL, Mine, assert_same_weights, news, own_log, paired_log

pytestmark = pytest.mark.filterwarnings("error:.*cannot be used here")  # A fallback would hide the path under test.
# Adam turns rounding into whole steps, so runs whose weights are compared use SGD.
EXACT = {"preset": "dlrm-kaggle", "precision": "float32"}


@pytest.fixture(scope="module")
def lists(shared):
    """Columns of every role. An epoch has two batches of 128 rows, and a short one."""
    return dp.preprocess(own_log(400), shared / "lists", weight="w", list="tags:3", quiet=True)


@pytest.fixture(scope="module")
def on_cpu(shared, lists):
    return dp.train(lists, shared / "on-cpu", **SMALL | EXACT)


@pytest.fixture(autouse=True)
def _fresh_device(request, monkeypatch):
    if "every_kernel" not in request.fixturenames:  # Triton's interpreter is slow.
        monkeypatch.setattr(choice.Tuner, "_choose_kernels", lambda _: [])
    gc.collect()
    gc.freeze()  # Training often collects garbage, and would otherwise walk all of torch each time.
    device.counts.clear()
    device.largest_download = 0


@pytest.fixture
def every_kernel(monkeypatch):
    """Only the step with no kernel is timed, and each kernel counts as faster. The counts leave out the choosing."""
    seconds, fastest = choice.Tuner._seconds, choice.Tuner.fastest

    def ever_faster(tuner, function):
        return min(tuner.timings.values()) / 2 if tuner.timings else seconds(tuner, function)

    def choose_uncounted(tuner):
        chosen = fastest(tuner)
        device.counts.clear()
        return chosen

    monkeypatch.setattr(choice.Tuner, "_seconds", ever_faster)
    monkeypatch.setattr(choice.Tuner, "fastest", choose_uncounted)


def ones(where="cuda"):
    return torch.ones(3, device=where)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ones() + ones("cpu"), "same device"),
        (lambda: torch.cat([ones(), ones("cpu")]), "same device"),
        (lambda: torch.zeros(()).add_(ones().sum()), "same device"),
        (lambda: ones("cpu")[ones().long()], "indices should be"),
        (lambda: ones().numpy(), "can't convert"),
        (lambda: fused_lookup.gather(ones()[None], torch.zeros(1, 1).long(), torch.float32), "cpu tensor"),
    ],
)
def test_the_device_refuses_to_mix_with_the_host(action, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        action()


@pytest.mark.parametrize(
    "wait",
    [
        lambda: ones().sum().item(),
        lambda: ones().tolist(),
        lambda: ones().unique(),
        lambda: ones()[ones() > 0],
        lambda: ones()[[0, 1]],
        lambda: torch.tensor([1.0], device="cuda"),
        torch.cuda.synchronize,
    ],
)
def test_the_device_refuses_a_wait_in_a_capture_and_in_the_debug_mode(monkeypatch, wait):
    wait()
    with pytest.raises(RuntimeError, match="stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait()
    monkeypatch.setattr(device, "sync_debug_mode", "error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait()


def test_a_capture_does_nothing_and_a_replay_sees_only_the_devices_buffers():
    total, added, on_host = ones(), ones(), torch.tensor(2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += added * on_host
    assert total.tolist() == [1, 1, 1]
    added.fill_(10)
    on_host.fill_(0)
    graph.replay()
    assert total.tolist() == [21, 21, 21]


def test_running_out_of_device_memory_is_explained(lists, fit, monkeypatch):
    monkeypatch.setattr(device, "largest_allocation", 10_000)
    with pytest.raises(dp.PipelineError, match=r"ran out of memory \(CUDA out of memory"):
        fit(lists, gpu=True)


def test_a_trial_that_runs_out_of_device_memory_is_too_large(lists, fit, monkeypatch):
    monkeypatch.setattr(
        proposals, "_moves", lambda *_: [(lambda _: {"top_mlp": (512,)},), (lambda _: {"dropout": 0.1},)]
    )
    monkeypatch.setattr(device, "largest_allocation", 200_000)
    trials = fit(lists, gpu=True, trials=3, top_mlp=None, epochs=1).metrics["train"]["search"]["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "too large", "finished"]


def test_new_ids_folds_and_recent_rows_in_a_graph_give_the_cpus_weights(prepare, fit):
    data = prepare(news(600))
    options = EXACT | {"click_statistics": 3, "new_ids": "item_id", "half_life_hours": 50, "row_order": "time"}
    run = fit(data, gpu=True, **options)
    assert device.counts["replays"] >= 6
    assert_same_weights(dp.load(run.path), fit(data, **options), 1e-5)


def test_a_student_learns_what_it_does_on_the_cpu(lists, fit):
    options = EXACT | {"members": 2, "distill": True, "refit": True, "epochs": 1, "click_statistics": 4}
    assert_same_weights(dp.load(fit(lists, gpu=True, **options).path), fit(lists, **options), 1e-5)


def test_the_default_job_with_no_options_keeps_the_cpus_regression(prepare, tmp_path):
    data = prepare(own_log(150), list="tags:3")
    found, expected = (
        dp.train(data, tmp_path / str(gpu), gpu=gpu, quiet=True, no_report=True) for gpu in (True, False)
    )
    assert found.options["init"] == "regression" and device.counts["replays"]
    assert_same_weights(dp.load(found.path), expected, 1e-3)


def test_the_default_job_searches_and_its_model_scores_as_on_the_cpu(prepare, tmp_path):
    data, rows = prepare(own_log(1300), list="tags:3", weight="w"), tmp_path / "rows.csv"
    options = {"trials": 3, "epochs": 2, "batch_size": 128, "quiet": True}
    run = dp.train(data, tmp_path / "run", gpu=True, **options)
    expected = dp.train(data, tmp_path / "on-cpu", no_report=True, **options)
    assert len(run.metrics["train"]["search"]["trials"]) > 1
    assert device.counts["replays"] > 50 and device.counts["bf16 products"]
    assert run.metrics["test"]["logloss"] == pytest.approx(expected.metrics["test"]["logloss"], abs=0.02)

    device.counts.clear()
    measured = dp.evaluate(run.path, gpu=True, quiet=True)["logloss"]
    assert device.counts.pop("operations")
    assert measured == pytest.approx(dp.evaluate(run.path, quiet=True)["logloss"], abs=1e-5)
    assert measured == pytest.approx(run.metrics["test"]["logloss"], abs=1e-5)

    own_log(50, seed=1).to_csv(rows, index=False)
    main(["predict", str(run.path), str(rows), "--gpu", "--out", str(tmp_path / "scores.csv"), "--quiet"])
    assert device.counts["operations"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").iloc[:, 0], dp.predict(run.path, rows), atol=1e-5)


@pytest.mark.usefixtures("every_kernel")
def test_a_preset_with_every_kernel_in_a_graph_gives_the_cpus_weights(prepare, fit):
    """Each of the two epochs has three batches of 6 rows, and one of 2."""
    data, options = prepare(paired_log(30), split="66/17/17", min_count=1), EXACT | {"batch_size": 6}
    run = fit(data, gpu=True, **options)
    launches = [device.counts[name] for name in ("add_segments", "dot_forward", "dot_backward", "relu_backward")]
    assert device.counts["replays"] == 6 and launches == [8, 8, 8, 24]
    assert_same_weights(dp.load(run.path), fit(data, **options), 1e-5)


@pytest.mark.usefixtures("every_kernel")
def test_lists_and_adagrad_with_every_kernel_in_bf16_learn_what_the_cpu_does(lists, fit):
    def weights_after(**options):
        steps = {"preset": "dlrm-kaggle", "table_optimizer": "adagrad", "batch_size": 4, "max_steps": 3, "epochs": None}
        model = dp.load(fit(lists, **steps, **options).path).model
        return [parameter.detach() for parameter in model.parameters()]

    found = weights_after(gpu=True)
    assert [device.counts[name] for name in ("replays", "apply_adagrad", "gather_vectors", "dot_forward")] == [3] * 4
    assert device.counts["bf16 products"]
    expected, start = weights_after(), weights_after(learning_rate=1e-9, table_learning_rate=1e-9)
    for ours, theirs, first in zip(found, expected, start, strict=True):
        assert (ours - theirs).abs().sum() < 0.1 * (theirs - first).abs().sum()


@pytest.mark.parametrize(
    ("name", "share", "workers"), [("resident", 0.4, 0), ("by_window", 0, 0), ("gathered_on_host", 0.4, 1)]
)
def test_each_feed_gives_the_cpus_weights_and_metrics(lists, fit, monkeypatch, name, share, workers):
    monkeypatch.setattr(order, "BLOCK_ROWS", 32)
    monkeypatch.setattr(order, "WINDOW_ROWS", 96)
    monkeypatch.setattr("dlrm_pipeline.backends.cuda.feeds._DEVICE_SHARE_FOR_DATA", share)
    with mock.patch.object(DeviceFeeds, name, autospec=True, side_effect=getattr(DeviceFeeds, name)) as used:
        run = fit(lists, gpu=True, num_workers=workers, **EXACT)
    assert used.called and device.counts["replays"] >= 4 and device.counts["pinned buffers"]
    assert_same_weights(dp.load(run.path), expected := fit(lists, **EXACT), 1e-5)
    for split in ("val", "test"):
        assert run.metrics[split] == pytest.approx(expected.metrics[split], abs=1e-5)


@pytest.mark.parametrize(("share", "uploads"), [(0.25, 1), (0, 0)])
def test_validation_rows_are_uploaded_once_if_they_fit(lists, on_cpu, fit, monkeypatch, share, uploads):
    monkeypatch.setattr(device_metrics, "_DEVICE_SHARE_FOR_VALIDATION", share)
    monkeypatch.setattr(device_metrics, "upload_whole", upload := mock.Mock(wraps=upload_whole))
    history = fit(lists, gpu=True, **EXACT).history
    assert upload.call_count == uploads and len(history) > 1
    np.testing.assert_allclose(history.val_logloss, on_cpu.history.val_logloss, atol=1e-5)


def test_tables_in_host_memory_train_outside_a_graph(lists, on_cpu, fit):
    assert_same_weights(dp.load(fit(lists, gpu=True, host_tables_above=10, **EXACT).path), on_cpu, 1e-5)
    assert device.counts["operations"] and not device.counts["captures"]


def test_a_custom_interaction_is_never_captured_and_keeps_no_trace_of_trial_steps(lists, fit):
    found, expected = (fit(lists, gpu=gpu, interaction=Annealed(), **EXACT) for gpu in (True, False))
    assert device.counts["operations"] and not device.counts["captures"]
    assert_same_weights(dp.load(found.path, interaction=Annealed()), expected, 1e-5)


class Undropped(Mine):
    def forward(self, vectors):
        return self.last(self.hidden(vectors.flatten(1)).relu())


def test_a_users_model_and_loss_are_never_captured(lists, fit):
    loss = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(2.0))
    for options in ({"loss": loss}, {"model": Undropped, "top_mlp": None}):
        found, expected = (fit(lists, gpu=gpu, **EXACT, **options) for gpu in (True, False))
        assert device.counts["operations"] and not device.counts["captures"]
        assert_same_weights(dp.load(found.path, model=options.get("model")), expected, 1e-5)


@pytest.mark.parametrize("options", [{"ignore": "site,price"}, {"monotone": "price:+"}])
def test_hidden_columns_and_a_position_are_captured_and_agree_with_the_cpu(prepare, fit, options):
    data = prepare(own_log(701), position="w")
    found, expected = (fit(data, gpu=gpu, **EXACT, **options) for gpu in (True, False))
    assert device.counts["captures"]
    assert_same_weights(dp.load(found.path), expected, 1e-5)


def test_a_run_resumes_with_the_same_dropout_and_on_the_cpu(lists, on_cpu, fit, tmp_path):
    def resumed(name, gpu, **options):
        with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
            dp.train(lists, tmp_path / name, gpu=True, **SMALL | options | {"quiet": False})
        return dp.train(lists, tmp_path / name, gpu=gpu, resume=True, **SMALL | options)

    options = {"dropout": 0.3, "batch_norm": True}
    assert_same_weights(resumed("same", True, **options), fit(lists, gpu=True, **options))
    assert_same_weights(resumed("moved", False, **EXACT), on_cpu, 1e-5)


def test_a_short_batch_runs_with_no_graph_in_memory_and_graphs_share_a_stream(lists, fit, monkeypatch):
    call, live_graphs, streams = Step.__call__, [], set()

    def watched(step, batch):
        if len(batch["labels"]) < 128:
            live_graphs.append(len(device.live_graphs))
        return call(step, batch)

    monkeypatch.setattr(Step, "__call__", watched)
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *pair: streams.update(pair))
    fit(lists, gpu=True, members=2)
    assert live_graphs == [0] * 4 and device.counts["captures"] == 4
    assert len(streams - {torch.cuda.current_stream()}) == 1


def test_a_ranks_prefetching_thread_is_on_the_ranks_device(lists):
    torch.cuda.set_device(CUDA)
    feeds = RankFeeds(lists.train, 16, 0, rank=1, ranks=2)
    with closing(feeds.fastest(CUDA)) as found, closing(feeds.fastest(CPU)) as expected:
        for _ in range(5):
            torch.testing.assert_close(next(found)["sparse"].cpu(), next(expected)["sparse"])
    assert not device.counts["streams entered with no device set"]


def test_a_table_goes_to_its_file_in_chunks(on_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_BYTES", 100)
    names = weights.save_tables(tmp_path, dp.load(on_cpu.path, gpu=True).model)
    assert device.largest_download == 100 and len(names) > 1
    best = on_cpu.path / on_cpu.folder.record.best
    assert [(tmp_path / name).read_bytes() for name in names] == [(best / name).read_bytes() for name in names]


def test_two_towers_train_and_recommend_as_on_a_cpu(prepare, tmp_path):
    check_two_towers(prepare, tmp_path)
    assert not device.counts["captures"]
