import random
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.training.loop import Loop
from tests.support import ROOT, SMALL, Interrupting, assert_same_weights, checkpoint, files_of, flags, start, wait_until

# Long enough that no run ends before its signal comes, even on a busy machine.
LONG = SMALL | {"batch_size": 8, "epochs": 6}


@pytest.fixture(scope="module")
def unbroken(own_data, tmp_path_factory):
    return dp.train(own_data, tmp_path_factory.mktemp("unbroken") / "run", **LONG)


def assert_same_result(found, expected):
    assert_same_weights(found, expected)
    assert found.metrics["test"] == expected.metrics["test"]
    assert found.history.drop(columns="seconds").equals(expected.history.drop(columns="seconds"))
    for name in ("dense.safetensors", "optimizer.safetensors", "table-3.safetensors"):
        ours, theirs = (run.path / checkpoint(run.path) / name for run in (found, expected))
        assert ours.read_bytes() == theirs.read_bytes()


def test_kills_at_random_moments_change_no_bit(own_data, unbroken, tmp_path):
    out, chance, kills = tmp_path / "run", random.Random(0), 0
    while kills < 8:
        before = checkpoint(out)
        options = LONG | {"num_workers": chance.choice([0, 2]), "checkpoint_every": chance.choice([1, 2, 7])}
        process = start(dp.train, own_data.path, out, resume=True, **options)
        wait_until(lambda before=before, process=process: checkpoint(out) != before or not process.is_alive())
        time.sleep(chance.random() * 0.03)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and not dp.load(out).metrics
        kills += 1
    resumed = dp.train(own_data, out, resume=True, cache_dir=tmp_path / "cache", quiet=True)
    assert_same_result(resumed, unbroken)
    assert len(list(out.glob("step-*"))) <= 2 and not list(out.glob(".*"))


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 2), (signal.SIGINT, 0)])
def test_a_signal_to_every_process_saves_first(own_data, unbroken, tmp_path, monkeypatch, number, workers):
    out = tmp_path / "run"
    command = [
        sys.executable,
        ROOT / "scripts/train.py",
        *flags(LONG | {"data": own_data.path, "out": out, "quiet": False, "num_workers": workers}),
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        wait_until(lambda: checkpoint(out), lambda: process.poll() is None)
        for member in (*psutil.Process(process.pid).children(), process):
            member.send_signal(number)
        printed = process.communicate(timeout=60)[0]
    step = int(checkpoint(out).removeprefix("step-"))
    assert process.returncode == 128 + number and f"saved at step {step}." in printed and "Traceback" not in printed
    steps, original = [], FusedStep.__call__
    monkeypatch.setattr(FusedStep, "__call__", lambda *arguments: steps.append(None) or original(*arguments))
    assert_same_result(dp.train(None, out, resume=True, quiet=True), unbroken)
    assert len(steps) == unbroken.metrics["train"]["steps"] - step


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"batch_size": 64}, {"epochs": 5}, {"learning_rate": 0.5}, {"top_mlp": "8"}, {"plain": True}],
)
def test_options_that_change_the_result_are_refused_by_name(own_data, unbroken, change):
    with pytest.raises(dp.PipelineError, match=flags(change)[0]):
        dp.train(own_data, unbroken.path, resume=True, **LONG | change)


def test_other_data_is_refused_and_a_finished_run_is_left_alone(data, own_data, unbroken):
    before = files_of(unbroken.path)
    with pytest.raises(dp.PipelineError, match=r"--data.*other data"):
        dp.train(data, unbroken.path, resume=True)
    dp.train(own_data, unbroken.path, resume=True, **LONG)
    assert files_of(unbroken.path) == before


def resume_on_a_full_disk(out):
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(dp.PipelineError, match="Cannot write"):
        dp.train(None, out, resume=True, interaction=Interrupting(), quiet=True)


def test_a_failed_save_harms_nothing_and_dropout_and_adam_resume_exactly(own_data, fit, tmp_path):
    options = SMALL | {"table_optimizer": "adam"}
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "run", interaction=Interrupting(23), **options)
    before, process = files_of(tmp_path / "run"), start(resume_on_a_full_disk, tmp_path / "run")
    process.join()
    assert process.exitcode == 0 and files_of(tmp_path / "run") == before
    resumed = dp.train(own_data, tmp_path / "run", interaction=Interrupting(), resume=True, **options)
    assert_same_result(resumed, fit(own_data, interaction=Interrupting(), **options))


def test_an_empty_snapshot_folder_that_a_kill_left_is_removed(own_data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        dp.train(own_data, tmp_path / "run", interaction=Interrupting(3), **SMALL | {"max_steps": 6})
    (tmp_path / "run/step-000000002").mkdir()
    dp.train(own_data, tmp_path / "run", interaction=Interrupting(), resume=True, quiet=True)
    assert not (tmp_path / "run/step-000000002").exists()


def test_a_history_model_that_is_stopped_after_its_last_step_gives_the_same_scores(prepare, fit, tmp_path, monkeypatch):
    shop = dp.generate(tmp_path / "shop", shop=True, rows=3000, quiet=True)
    columns = {"label": "click", "ignore": "purchase,watch_time", "history": "seen=item_id:6", "per": "user_id"}
    data, out = prepare(shop / "events.csv", join=f"{shop}/items.csv:item_id", **columns), tmp_path / "stopped"
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Loop, "restore_best", lambda _: 1 / 0)
        dp.train(data, out, **SMALL)
    resumed = dp.train(data, out, resume=True, **SMALL)
    assert (resumed.path / "scores.npy").read_bytes() == (fit(data).path / "scores.npy").read_bytes()
