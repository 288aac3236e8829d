"""Scoring with counters: `refresh`, stale state, exports and the server."""

import json
import shutil
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import dlrm_pipeline as dp
from tests.scoring.port import Port
from tests.scoring.servers import WITHOUT_TORCH, serving
from tests.support import ROOT, SMALL, START, files_of, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
LOG = trending(24_000, days=12)
PAST, FUTURE = LOG[LOG.time < START + 6 * 86400], LOG[LOG.time >= START + 6 * 86400]
LIVE = {
    "event_delay": "10m",
    "counters": "item_id,user_id,user_id+item_id",
    "history": "seen=item_id:3",
    "per": "user_id",
}
WHOLE = {"split": "100/0/0", "quiet": True}


@pytest.fixture(scope="module")
def live_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    return dp.train(dp.preprocess(PAST, folder / "data", **LIVE, **WHOLE), folder / "run", **SMALL | {"epochs": 3})


@pytest.fixture(scope="module")
def live_export(live_run):
    return dp.export(live_run, live_run.path.with_name("export"), quiet=True)


@pytest.fixture(scope="module")
def expected(live_run):
    """The scores of the future's rows, from the arrays of a dataset that holds the whole log."""
    arrays = dp.preprocess(PAST, live_run.path.with_name("whole"), test=FUTURE, **LIVE, **WHOLE).arrays["test"]
    return live_run.probabilities(arrays["dense"], arrays["sparse"])


def refreshed(model, events, out):
    return dp.refresh(model, events, out, quiet=True)


@pytest.mark.parametrize("kind", ["live_run", "live_export"])
def test_a_replay_through_refresh_gives_the_scores_of_the_training_arrays(kind, expected, tmp_path, request):
    model, counted = request.getfixturevalue(kind), 0
    for row in range(0, len(FUTURE), 331):
        arrived = int((FUTURE.time < FUTURE.time.iloc[row] - 600).sum())
        model, counted = refreshed(model, FUTURE[counted:arrived], tmp_path / "model"), arrived
        assert model.predict(FUTURE[row : row + 1].to_dict("records")) == pytest.approx(expected[row], abs=1e-5)
    saved = json.loads((model.path / "encoder/counter-0.json").read_text())
    assert saved["tables"] <= 4 and saved["exact_from"] > PAST.time.max() - 2 * 86400  # Old events are folded up.


def test_events_may_come_twice_and_out_of_order_and_a_row_never_reads_later_ones(live_run, expected, tmp_path):
    first, second = FUTURE[:2000], FUTURE[2000:4000]
    model = refreshed(live_run, pd.concat([second, second[:500]]).sample(frac=1, random_state=0), tmp_path / "model")
    for events in (first.assign(label=0), [first, second], PAST[-1000:]):  # The clicks come after their views.
        model = refreshed(model, events, model.path)
    FUTURE[:4000].to_csv(tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(model.predict(tmp_path / "rows.csv"), expected[:4000], atol=1e-5)
    np.testing.assert_allclose(model.predict(FUTURE[:300]), expected[:300], atol=1e-5)


def test_a_small_refresh_writes_only_its_own_events_and_leaves_its_source_alone(live_run, tmp_path):
    before, new = files_of(live_run.path), refreshed(live_run, FUTURE[:50], tmp_path / "model")
    assert files_of(live_run.path) == before and new.metrics == live_run.metrics
    assert (new.path / "encoder/counter-0.npy").samefile(live_run.path / "encoder/counter-0.npy")
    assert len(np.load(new.path / "encoder/counter-1.npy")) <= 50 * 5


def test_a_stray_time_does_not_age_the_state(live_run, expected, tmp_path):
    stray = FUTURE[:2].assign(time=[int(time.time()) + 10 * 86400, START + 400 * 86400])
    with pytest.warns(dp.PipelineWarning, match="1 rows have a time in the future"):
        model = refreshed(live_run, pd.concat([FUTURE[:3000], stray]), tmp_path / "model")
    assert model.encoder.latest_event == FUTURE.time.iloc[2999]
    model = refreshed(model, FUTURE[3000:], model.path)
    np.testing.assert_allclose(model.predict(FUTURE[-200:]), expected[-200:], atol=1e-5)


def test_a_model_whose_refresh_has_stopped_is_about_as_good_as_one_without_counters(prepare, fit):
    stale_rows = FUTURE[500:]
    data = prepare(PAST, event_delay="10m", counters="item_id,user_id", **WHOLE)
    plain, safe, unsafe = fit(prepare(PAST, **WHOLE)), fit(data), fit(data, counter_dropout=0)
    with pytest.warns(dp.PipelineWarning, match="later than the events that the counters hold"):
        losses = [log_loss(stale_rows.label, run.predict(stale_rows)) for run in (plain, safe, unsafe)]
    assert losses[1] < 1.01 * losses[0] and losses[1] < losses[2] - 0.005
    live = refreshed(safe, FUTURE, safe.path)
    assert log_loss(stale_rows.label, live.predict(stale_rows)) < 0.9 * losses[0]


def test_the_fused_step_agrees_with_plain_torch(prepare, fit):
    data = prepare(PAST[:2000], event_delay="10m", counters="item_id", **WHOLE)
    fused, plain = (fit(data, plain=plain, max_steps=8, epochs=None) for plain in (False, True))
    np.testing.assert_allclose(fused.predict(PAST[1500:2000]), plain.predict(PAST[1500:2000]), atol=1e-4)


def test_gates_judge_a_model_with_the_counters_that_it_would_serve(live_run, expected):
    with warnings.catch_warnings(action="error", category=dp.PipelineWarning):
        compared = dp.compare(live_run, live_run, on=FUTURE[:2000], quiet=True)
        assert dp.check(live_run, FUTURE[:2000], quiet=True).healthy
    assert compared.metrics["log loss"].iloc[0] == pytest.approx(
        log_loss(FUTURE.label[:2000], expected[:2000]), abs=1e-4
    )


def test_counters_are_explained_under_their_own_names(live_run):
    shares = dp.explain(live_run, PAST[-50:], samples=2, quiet=True).abs().mean()
    assert shares["counts(item_id)"] > 3 * shares["site"]


def test_a_port_computes_the_counters_of_the_test_vectors(live_export):
    port, rows = Port(live_export.path), json.loads((live_export.path / "test_vectors.json").read_text())["rows"]
    for vector in rows:
        dense, sparse = port.encode(vector["values"])
        np.testing.assert_allclose(dense, np.array(vector["dense"], float), atol=1e-6)
        assert sparse == vector["sparse"]
    assert 5 < sum(vector["dense"][-1] is not None for vector in rows) < len(rows)


def test_the_server_swaps_in_a_refreshed_export_and_reports_its_age(live_export, expected, tmp_path):
    folder, row = shutil.copytree(live_export.path, tmp_path / "live"), FUTURE[999:1000].to_dict("records")
    FUTURE[:1000].to_csv(tmp_path / "events.csv", index=False)
    program = f"{WITHOUT_TORCH}from dlrm_pipeline.cli.main import main\nmain()"
    with serving(folder, "--watch") as server:
        assert server.metrics()["dlrm_state_age_seconds",] == pytest.approx(time.time() - PAST.time.max(), abs=30)
        command = [sys.executable, "-c", program, "refresh", folder, tmp_path / "events.csv", "--out", folder]
        subprocess.run(command, check=True, cwd=ROOT)
        assert "Now serving" in server.process.stdout.readline()
        assert server.predict(row).json["predictions"] == pytest.approx([expected[999]], abs=1e-5)
        assert server.metrics()["dlrm_state_age_seconds",] == pytest.approx(time.time() - row[0]["time"], abs=30)


def test_mistakes_are_explained_and_lose_nothing(live_run, own_run, tmp_path):
    with pytest.raises(dp.PipelineError, match=r"no counters or histories.*--event-delay"):
        refreshed(own_run, FUTURE, tmp_path / "model")
    model = refreshed(live_run, FUTURE[:10], tmp_path / "model")
    before = files_of(model.path)
    with pytest.raises(dp.PipelineError, match="--overwrite"):
        refreshed(live_run, FUTURE[:20], model.path)
    with pytest.raises(dp.PipelineError, match="no label column"):
        refreshed(model, FUTURE.drop(columns="label"), model.path)
    assert files_of(model.path) == before
    damaged = shutil.copytree(model.path, tmp_path / "damaged")
    with (damaged / "encoder/counter-0.npy").open("r+b") as file:
        file.seek(100_000)
        file.write(b"wrong")
    with pytest.raises(dp.PipelineError, match=r"counter-0\.npy is truncated, damaged"):
        refreshed(damaged, FUTURE[:20], damaged).predict(FUTURE[:1])


def test_the_search_keeps_what_a_model_with_stale_counters_needs(prepare, tmp_path):
    rows = PAST.assign(visitor=np.arange(len(PAST)) % 1500)
    data = prepare(rows, event_delay="10m", counters="item_id", categorical="visitor")
    run = dp.train(data, tmp_path / "run", trials=7, quiet=True, no_report=True)
    assert not any(trial["options"]["leave_out"] for trial in run.metrics["train"]["search"]["trials"])


def test_a_newer_model_gains_nothing_in_a_comparison_from_holding_more_days(live_run, prepare, fit, tmp_path):
    newer, unseen = refreshed(live_run, FUTURE[:4000], tmp_path / "newer"), FUTURE[4000:5000]
    assert not dp.compare(live_run, newer, on=unseen, quiet=True).differences.difference.any()
    other = fit(prepare(PAST, event_delay="10m", counters="site"))
    gate = dp.compare(other, newer, on=unseen, fail_if_worse=True, quiet=True)
    assert gate.exit_status == 3 and "Refresh it first" in repr(gate)


def test_a_few_wrong_dates_do_not_make_the_true_events_too_old(live_run, expected, prepare, tmp_path):
    model = refreshed(live_run, FUTURE[:1].assign(time=START + 365 * 86400), tmp_path / "model")
    for events in (FUTURE[:6000], FUTURE[6000:]):
        model = refreshed(model, events, model.path)
    np.testing.assert_allclose(model.predict(FUTURE[-200:]), expected[-200:], atol=1e-5)
    broken = FUTURE[:2000].assign(time=FUTURE.time[:2000] + (np.arange(2000) % 5 == 0) * 70 * 365 * 86400)
    following = prepare(FUTURE[2000:3000], extend=prepare(broken, extend=live_run))
    assert not np.isnan(following.arrays["train"]["dense"][:, -1]).any()


def test_a_counter_that_is_added_to_a_refreshed_run_counts_the_rows_that_the_others_hold(live_run, prepare, tmp_path):
    fresh = refreshed(live_run, FUTURE[:2000], tmp_path / "fresh")
    found, wanted = (prepare(FUTURE[:2000], extend=run, counters="site").arrays["train"] for run in (fresh, live_run))
    np.testing.assert_array_equal(found["dense"], wanted["dense"])
