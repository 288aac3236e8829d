import json
import shutil

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.checks.distances import quantile_distance, quantiles_of
from dlrm_pipeline.metrics.collector import RandomSample
from tests.checks.conftest import day
from tests.support import ROOT, own_log

FAULTS = {
    "an empty id": ({"ad_id": "missing"}, lambda rows: rows.assign(ad_id=None)),
    "a third empty": ({"age": "missing"}, lambda rows: rows.assign(age=rows.age.mask(rows.index % 3 == 0))),
    "age in days": ({"age": "numbers"}, lambda rows: rows.assign(age=rows.age * 365)),
    "dollars for cents": ({"price": "numbers"}, lambda rows: rows.assign(price=rows.price / 100)),
    "cents where most are 0": ({"refunds": "numbers"}, lambda rows: rows.assign(refunds=rows.refunds * 100)),
    "0 for half": ({"age": "zeros"}, lambda rows: rows.assign(age=rows.age * (rows.index % 2))),
    "swapped ids": (
        {"user_id": "categories", "ad_id": "unseen"},
        lambda rows: rows.assign(user_id=rows.ad_id, ad_id=rows.user_id + 5),
    ),
    "0 and 1": ({"mobile": "unseen"}, lambda rows: rows.assign(mobile=(rows.mobile == "True").astype(int))),
    "a holiday as 0": ({"is_holiday": "unseen"}, lambda rows: rows.assign(is_holiday=0)),
    "another case": ({"site": "unseen"}, lambda rows: rows.assign(site=rows.site.str.upper())),
    "another separator": ({"tags": "unseen"}, lambda rows: rows.assign(tags=rows.tags + "/x")),
    "a default value": ({"mobile": "constant"}, lambda rows: rows.assign(mobile="True")),
    "a default number": ({"age": "constant"}, lambda rows: rows.assign(age=44)),
    "an absent column": ({"site": "absent"}, lambda rows: rows.drop(columns="site")),
    "text for a number": ({"age": "unreadable"}, lambda rows: rows.assign(age=rows.site)),
    "no times": ({"when": "missing"}, lambda rows: rows.assign(when=None)),
    "lost purchases": ({"bought": "calibration"}, lambda rows: rows.assign(bought=rows.bought * (rows.index % 4 == 0))),
    "milliseconds": ({"seconds": "bias"}, lambda rows: rows.assign(seconds=rows.seconds * 1000)),
    "labels of other rows": (
        {"clicked": "ranking"},
        lambda rows: rows.assign(**{name: rows[name].to_numpy()[::-1] for name in ("clicked", "bought")}),
    ),
}


def kinds(result):
    return {(problem["column"], problem["kind"]) for problem in result.problems}


@pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_day_and_only_its_columns_are_named(fault, shop_run, today):
    expected, damage = FAULTS[fault]
    result = dp.check(shop_run, damage(today))
    assert result.exit_status == 3 and not result.healthy and kinds(result) >= set(expected.items())
    # A fault may also move the scores, or the labels of other outcomes.
    assert set(result.broken) <= {*expected, "clicked", "bought", "seconds"}
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["broken"] == result.broken
    assert all(name in repr(result).splitlines()[-1] for name in expected)


@pytest.mark.parametrize("rows", [1, 5, 20, 60, 300])
def test_healthy_days_pass_at_any_size(rows, shop_run):
    for seed in range(2, 5):
        result = dp.check(shop_run, day(rows, seed))
        assert result.exit_status == 0, result
        assert ("In only" in repr(result)) == (rows < 200)


def test_ordinary_drift_passes(shop_run, today):
    later = today.assign(
        when=today.when.str.replace(r"2024-03-\d\d", "2024-04-06", regex=True),
        weekday="Sat",
        is_holiday="yes",
        user_id=today.user_id + 15,
        price=today.price * 1.15,
        age=today.age + 1,
    )
    result = dp.check(shop_run, later)
    assert result.healthy and result.columns.loc["user_id", "unseen"] == pytest.approx((later.user_id >= 50).mean())


def test_scores_are_compared_without_labels_and_metrics_are_those_of_evaluate(shop_run, today):
    unlabelled = today.drop(columns=["clicked", "bought", "seconds"])
    result = dp.check(shop_run, unlabelled)
    assert result.healthy and "Calibration is not checked" in repr(result)
    assert result.outcomes.loc["clicked", "mean score"] == pytest.approx(shop_run.predict(today).mean())
    assert ("clicked", "scores") in kinds(dp.check(shop_run, unlabelled[shop_run.predict(today) > 0.5]))
    assert dp.check(shop_run, today).outcomes.loc["clicked", "AUC"] == dp.evaluate(shop_run, today)["auc"]


def test_where_only_an_outcome_fails_the_inputs_that_drifted_are_named(shop_run, today):
    result = dp.check(shop_run, today.assign(ad_id=today.ad_id.mask(today.index % 4 == 0, 99), seconds=1000))
    assert (result.broken, result.suspects) == (["seconds"], ["ad_id"]) and "may be in ad_id" in repr(result)


def test_a_narrow_column_may_rise_a_little_but_not_far_beyond_its_range():
    years = np.random.default_rng(0).integers(1990, 2001, 5000)
    assert [quantile_distance(quantiles_of(years), years + rise).size for rise in (5, 100)] == [0, 1]


def test_an_ignored_column_is_shown_and_does_not_fail(shop_run, today):
    result = dp.check(shop_run, today.assign(mobile="True"), ignore="mobile")
    assert result.healthy and result.columns.loc["mobile", "status"] == "ignored"
    with pytest.raises(dp.PipelineError, match="Did you mean 'mobile'"):
        dp.check(shop_run, today, ignore="mobil")


def test_an_empty_day_fails_and_another_kind_of_file_is_an_error(shop_run, today, tmp_path):
    today[:0].to_csv(tmp_path / "empty.csv", index=False)
    assert kinds(dp.check(shop_run, tmp_path / "empty.csv")) == {(None, "empty")}
    with pytest.raises(dp.PipelineError, match="has no column"):
        dp.check(shop_run, today[["age", "price"]].add_prefix("other_"))


def test_the_profile_is_that_of_the_rows_before_downsampling_and_outlives_the_dataset(prepare, fit):
    def log(rows, seed):
        frame = own_log(rows, seed).drop(columns="w")
        clicked = frame.clicked * (frame.ad_id == 1) + frame.clicked * (frame.index % 50 == 0) > 0
        return frame.assign(clicked=clicked.astype(int))

    data = prepare(log(20_000, 0), keep_negatives=0.03)
    run = fit(data, epochs=1)
    shutil.rmtree(data.path)
    tests = dp.check(run.path, log(2000, 1)).to_json()["columns"]["ad_id"]["tests"]
    assert tests["categories"]["distance"] < 0.15


def test_a_side_table_may_lack_new_ids_but_not_most(prepare, fit):
    ads = pd.DataFrame({"ad_id": range(200), "brand": [f"b{number % 7}" for number in range(200)]})
    rows = own_log(2000).drop(columns="w").assign(ad_id=lambda frame: frame.index % 200)
    run = fit(prepare(rows, join={"ad_id": ads}), max_steps=1)
    with pytest.warns(dp.PipelineWarning):
        assert dp.check(run, rows.assign(ad_id=rows.ad_id + 30)).healthy
        (problem,) = dp.check(run, rows, join={"ad_id": ads.assign(ad_id=ads.ad_id + 150)}).problems
    assert problem["column"] == "brand" and "joined on ad_id" in problem["message"]


def test_an_amount_alone_with_hashed_ids_a_vector_and_no_held_out_rows(prepare, fit, tmp_path):
    def log(seed, factor=1):
        frame = day(1500, seed)[["ad_id", "site", "seconds"]]
        return frame.assign(taste=(np.random.default_rng(seed).normal(size=(1500, 4)) * factor).tolist())

    run = fit(prepare(log(0), target="seconds", vector="taste", hash_size=1000, split="100/0/0"))
    assert dp.check(run, log(1)).healthy and "taste" in dp.check(run, log(1, factor=10)).broken
    assert ("site", "categories") in kinds(dp.check(run, log(1).assign(site=lambda rows: rows.site + "!")))
    longer = log(1).assign(seconds=lambda rows: rows.seconds + 20)
    assert kinds(dp.check(run, longer)) == {("seconds", "bias")}
    assert dp.check(dp.calibrate(run, longer, tmp_path / "calibrated"), longer).healthy


def test_a_run_of_the_first_release_is_checked_by_its_dataset(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/released/version_1", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    with pytest.raises(dp.PipelineError, match="Check the run that it came from"):
        dp.check("export-float", "log.csv")
    assert dp.check("run-default", "log.csv").healthy
    shutil.rmtree("dataset-vocabulary")
    with pytest.raises(dp.PipelineError, match="Put the dataset back, or run calibrate"):
        dp.check("run-default", "log.csv")
    assert dp.check(dp.calibrate("run-default", "log.csv", "calibrated").path, "log.csv").healthy


def test_a_sample_is_uniform_and_does_not_depend_on_the_blocks():
    def sampled(block):
        sample = RandomSample(1000)
        for start in range(0, 50_000, block):
            sample.add({"number": np.arange(start, start + block)})
        return sample.rows()["number"]

    found = sampled(100)
    assert np.array_equal(found, sampled(25_000)) and len(set(found)) == 1000 and (np.diff(found) > 0).all()
    assert np.bincount(found // 10_000) == pytest.approx(200, abs=45)


def test_a_counter_named_after_a_period_is_no_calendar_column(prepare, fit):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({name: random.lognormal(2, 1, 2000).round(2) for name in ("spend_this_month", "event_day")})
    run = fit(prepare(rows.assign(label=rows.index % 2)))
    result = dp.check(run, rows * 100, quiet=True)
    assert result.exit_status == 3 and "spend_this_month" in repr(result).splitlines()[-1]
    assert "event_day" not in repr(result).splitlines()[-1]
