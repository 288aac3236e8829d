"""The search for a recipe, and ensembles."""

import json
import random
import shlex
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.cli.main import main
from dlrm_pipeline.model import placement
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.search import budget, racing
from dlrm_pipeline.search.proposals import TRIALS_WITHOUT_OPTUNA
from dlrm_pipeline.search.trials import Trial
from tests.support import (
    SMALL,
    assert_same_weights,
    files_of,
    finished,
    own_log,
    paired_log,
    start,
    torchrun,
    wait_until,
)

QUICK = {"embedding_dim": 4, "batch_size": 256, "quiet": True, "no_report": True}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its validation rows are enough to judge by."""
    return dp.preprocess(paired_log(7000), tmp_path_factory.mktemp("large") / "data", split="60/25/15", quiet=True)


@pytest.fixture(scope="module")
def searched(large):
    return dp.train(large, large.path.with_name("run"), trials=5, members=3, **QUICK)


def summary(run):
    return run.metrics["train"]["search"]


def test_the_best_trials_become_one_model_and_given_options_stay_fixed(searched, large, tmp_path):
    trials, rows = summary(searched)["trials"], paired_log(200, seed=5)
    assert len({json.dumps(trial["options"]) for trial in trials}) == 5 and summary(searched)["folds"] == 0
    assert all(trial["options"]["embedding_dim"] == 4 and trial["options"]["batch_size"] == 256 for trial in trials)
    best = min((trial for trial in trials if trial["status"] == "finished"), key=lambda trial: trial["logloss"])
    assert searched.options == best["options"] and searched.metrics["val"]["logloss"] < best["logloss"] + 0.002
    mean = np.mean([dp.predict(member, rows) for member in searched.model.members], axis=0)
    assert len(searched.model.members) == 3
    for model in (dp.load(searched.path), dp.export(searched.path, tmp_path / "model", quiet=True)):
        np.testing.assert_allclose(model.predict(rows), mean, atol=1e-5)
    assert dp.evaluate(searched.path).metrics == pytest.approx(searched.metrics["test"], abs=1e-6)
    assert {path.name for path in searched.path.iterdir() if path.is_dir()} == {
        "encoder",
        "member-1",
        "member-2",
        "member-3",
    }


def test_the_printed_flags_repeat_the_winner(large, tmp_path, capsys):
    run = dp.train(large, tmp_path / "run", trials=4, members=1, learning_rate=1e-3, **QUICK | {"quiet": False})
    printed = capsys.readouterr().out
    flags = printed.partition("To train the best recipe alone: ")[2].splitlines()[0]
    assert "trial 4: " in printed and "--replica" in flags and flags == summary(run)["flags"]
    main(["train", "--data", str(large.path), "--out", str(tmp_path / "again"), "--no-report", *shlex.split(flags)])
    assert_same_weights(dp.load(tmp_path / "again"), run)


def test_the_search_never_reads_the_test_rows(large, searched, prepare, tmp_path):
    frame = paired_log(7000)
    frame.loc[5950:, "label"] = 1 - frame.label[5950:]
    other = dp.train(prepare(frame, split="60/25/15"), tmp_path / "run", trials=5, members=3, **QUICK)
    assert_same_weights(other, searched)
    assert other.metrics["test"]["auc"] == pytest.approx(1 - searched.metrics["test"]["auc"])


def test_a_search_that_is_killed_ends_as_an_unbroken_one_and_repeats_no_trial(large, searched, tmp_path):
    out, chance = tmp_path / "run", random.Random(0)

    def results():
        return {path.name: path.stat().st_mtime_ns for path in out.glob(".search-*/trial-*.json")}

    for done in (1, 2, 4):
        before = results()
        process = start(dp.train, large.path, out, resume=True, trials=5, members=3, checkpoint_every=9, **QUICK)
        wait_until(lambda done=done: len(results()) >= done, process.is_alive)
        time.sleep(chance.random() * 0.05)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and before.items() <= results().items()
    assert len(dp.load(out).predict(paired_log(5))) == 5  # The first recipe's model serves meanwhile.
    with pytest.raises(dp.PipelineError, match="--trials was 5"):
        dp.train(None, out, resume=True, trials=6)
    resumed = dp.train(None, out, resume=True, quiet=True, no_report=True)
    assert_same_weights(resumed, searched)
    assert summary(resumed) == summary(searched) and not list(out.glob(".*"))


def test_ranks_search_as_one_process_does(large, tmp_path):
    options = QUICK | {"trials": 3, "members": 2, "epochs": 2}
    finished(torchrun(2, data=large.path, out=tmp_path / "ranks", shard_above=20, **options))
    together, alone = dp.load(tmp_path / "ranks"), dp.train(large, tmp_path / "alone", **options)
    assert summary(together)["members"] == summary(alone)["members"]
    assert dp.evaluate(together)["logloss"] == pytest.approx(together.metrics["test"]["logloss"], abs=1e-6)
    assert together.metrics["test"]["logloss"] == pytest.approx(alone.metrics["test"]["logloss"], abs=2e-3)


@pytest.mark.parametrize("options", [{"keep_negatives": 0.5}, {"split": "90/0/10", "weight": "w"}])
def test_small_data_is_judged_on_folds_and_the_winner_trained_on_all_rows(prepare, tmp_path, options):
    data = prepare(own_log(2000), **options)
    run = dp.train(data, tmp_path / "run", trials=3, **QUICK | {"no_report": False, "batch_size": 64})
    assert summary(run)["folds"] == 3 and run.metrics["train"]["rows"] == run.options["epochs"] * data.rows["train"]
    assert summary(run)["trials"][0]["logloss"] == pytest.approx(run.metrics["test"]["logloss"], abs=0.08)
    assert "trial 3" in (run.path / "report.html").read_text()


def test_what_turns_the_default_search_off(own_data, own_run, prepare, tmp_path):
    def searches(data=own_data, **options):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return "search" in dp.train(data, tmp_path / "run", **SMALL | {"trials": None} | options).metrics["train"]

    assert searches() and searches(preset="auto") and searches(max_steps=5, trials=2)
    assert not any(
        searches(**one) for one in ({"max_steps": 5}, {"init_from": own_run}, {"preset": "bars"}, {"trials": 1})
    )
    assert not searches(prepare(own_log(3000), split="90/0/10")) and not searches(prepare(own_log(300)))
    assert not budget.is_worth_searching(type("Huge", (), {"rows": {"train": 5_000_001}, "record": own_data.record}))


def test_members_with_no_search_are_replicas_and_continue_on_the_next_day(own_data, own_run, prepare, fit):
    run, rows = fit(own_data, members=3), own_log(50, seed=3)
    scores = [dp.predict(member, rows) for member in run.model.members]
    np.testing.assert_allclose(scores[0], own_run.predict(rows), atol=1e-6)  # By torch, and by the compiled model.
    assert not np.allclose(scores[0], scores[1], atol=1e-3) and not np.allclose(scores[1], scores[2], atol=1e-3)
    later = prepare(own_log(900, seed=1).assign(ad_id=lambda frame: frame.ad_id + 10), extend=own_data)
    frozen = {"init_from": run, "max_steps": 1, "learning_rate": 1e-12, "table_learning_rate": 1e-12}
    np.testing.assert_allclose(fit(later, **frozen).predict(rows), run.predict(rows), atol=1e-6)
    np.testing.assert_allclose(fit(later, members=1, **frozen).predict(rows), scores[0], atol=1e-6)
    assert len(dp.compare(run, own_run).metrics) == 2 and len(run.history) == 8 and run.plot().axes
    before = files_of(run.path)
    assert files_of(dp.train(None, run.path, resume=True, quiet=True).path) == before
    assert "member-1/state.json" not in files_of(dp.train(own_data, run.path, overwrite=True, **SMALL).path)


def test_many_trials_go_on_with_optuna_and_repeat(large, tmp_path, monkeypatch):
    fixed = {"epochs": 1, "click_statistics": 0, "top_mlp": "8", "interaction": "dot", "dropout": 0, "min_count": 1}
    options = QUICK | fixed | {"trials": 18, "batch_size": 1024}
    first, second = (summary(dp.train(large, tmp_path / name, **options))["trials"] for name in "ab")
    rates = {trial["options"]["learning_rate"] for trial in first}
    assert first == second and len(first) == 18 and len(rates) > 5
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(dp.PipelineError, match=r"\[tune\]"):
        dp.train(large, tmp_path / "c", **options | {"trials": TRIALS_WITHOUT_OPTUNA + 1})


class FragileAfterTheFirstRun(torch.nn.Module):
    steps = 0

    def forward(self, vectors):
        self.steps += self.training
        return vectors.flatten(1) * (np.nan if self.steps > 110 else 1)


def test_a_trial_that_diverges_is_only_a_loser(large, tmp_path):
    run = dp.train(large, tmp_path / "run", trials=3, interaction=FragileAfterTheFirstRun(), **QUICK)
    assert [trial["status"] for trial in summary(run)["trials"]][:2] == ["finished", "diverged"]


@pytest.mark.parametrize(
    ("curve", "dropped"),
    [
        ([[0.5, 0.70]], True),  # Far behind.
        ([[0.25, 0.70]], False),  # Too early to tell.
        ([[0.5, 0.535]], False),  # Behind, as a higher rate would be.
        ([[0.25, 0.52], [0.5, 0.53]], True),  # Overfitting before it came near.
        ([[0.25, 0.50], [0.5, 0.53]], False),  # Its best weights are a candidate already.
    ],
)
def test_only_sure_losers_are_dropped(curve, dropped):
    best = Trial("trial-1", Recipe(), "finished", 0.5, 0.7, [[0.25, 0.53], [0.5, 0.52], [1.0, 0.5]])
    assert racing.is_sure_loser(curve, [best]) == dropped


def test_a_losing_trial_stops_early(searched):
    (without,) = [trial for trial in summary(searched)["trials"] if not trial["options"]["click_statistics"]]
    assert without["status"] == "dropped"


def test_a_trial_that_does_not_fit_is_skipped(large, tmp_path, monkeypatch):
    free = iter([10**9, 0])
    monkeypatch.setattr(placement, "free_host_memory", lambda: next(free, 10**9))
    run = dp.train(large, tmp_path / "run", trials=3, **QUICK)
    assert [trial["status"] for trial in summary(run)["trials"]][:2] == ["finished", "too large"]


def test_a_search_from_an_earlier_run_has_no_folds_and_flags_that_repeat_it(own_data, own_run, fit, tmp_path):
    run = fit(own_data, init_from=own_run, trials=3, members=1)
    main(["train", "--data", str(own_data.path), "--out", str(tmp_path / "again"), *shlex.split(summary(run)["flags"])])
    assert summary(run)["folds"] == 0
    assert_same_weights(dp.load(tmp_path / "again"), run)
