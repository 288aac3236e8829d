import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import dlrm_pipeline as dp
from tests.checks.conftest import day
from tests.support import SMALL, files_of, own_log


def slow_day(rows, seed):
    """Two clicks in three are lost, and the amount is half as large again."""
    frame = day(rows, seed)
    kept = frame.index % 3 == 0
    return frame.assign(clicked=frame.clicked * kept, bought=frame.bought * kept, seconds=frame.seconds * 1.5)


@pytest.fixture(scope="module")
def calibrated(shop_run, tmp_path_factory):
    return dp.calibrate(shop_run, slow_day(6000, 2), tmp_path_factory.mktemp("calibrated") / "run")


def test_each_outcome_is_refitted_and_the_order_is_kept(shop_run, calibrated):
    rows = slow_day(6000, 2)
    before, after = shop_run.predict_outcomes(rows), dp.load(calibrated.path).predict_outcomes(rows)
    for output, column in (("probability", "clicked"), ("bought", "bought"), ("seconds", "seconds")):
        assert after[output].mean() == pytest.approx(rows[column].mean(), rel=0.005)
    assert np.diff(after["probability"][np.argsort(before["probability"])]).min() > -1e-6
    assert (after["bought"] <= after["probability"]).all()
    content = json.loads(json.dumps(calibrated.to_json(), allow_nan=False))["outcomes"]["clicked"]
    assert content["after"]["logloss"] == pytest.approx(dp.evaluate(calibrated, rows)["logloss"], rel=1e-5)
    logits = np.log(before["probability"] / (1 - before["probability"]))
    platt = LogisticRegression(C=1e6).fit(logits[:, None], rows.clicked)
    assert (content["slope"], content["shift"]) == pytest.approx((platt.coef_[0, 0], platt.intercept_[0]), abs=0.03)
    assert calibrated.exit_status == 0


def test_the_new_run_has_its_own_profile_and_held_out_results(shop_run, calibrated):
    tomorrow = slow_day(3000, 3)
    assert dp.check(shop_run, tomorrow).broken == ["clicked", "bought", "seconds"]
    assert dp.check(calibrated.path, tomorrow).healthy
    assert calibrated.metrics["test"]["logloss"] == pytest.approx(dp.evaluate(calibrated.path)["logloss"])
    assert dp.compare(shop_run, calibrated, fail_if_worse=True).exit_status == 3
    assert dp.compare(calibrated, shop_run, on=tomorrow, fail_if_worse=True).exit_status == 3


def test_its_export_scores_checks_and_compares_as_it_does(calibrated, tmp_path):
    exported, rows = dp.export(calibrated.path, tmp_path / "export", quiet=True), slow_day(1000, 3)
    for name, expected in calibrated.predict_outcomes(rows).items():
        np.testing.assert_allclose(exported.predict_outcomes(rows)[name], expected, rtol=1e-5, atol=1e-5)
        one_row = calibrated.predict_outcomes(rows[:1].to_dict("records"))[name]
        np.testing.assert_allclose(one_row, expected[:1], rtol=1e-5, atol=1e-5)
    assert dp.check(exported.path, rows).healthy and "age" in dp.check(exported, rows.assign(age=rows.age * 365)).broken
    assert {one["verdict"] for one in dp.compare(exported.path, calibrated, on=rows).verdicts} == {"no worse"}
    with pytest.raises(dp.PipelineError, match="Name rows with --on"):
        dp.compare(exported.path, calibrated)
    with pytest.raises(dp.PipelineError, match="Calibrate the run"):
        dp.calibrate(exported, rows, tmp_path / "run")


def test_it_can_be_calibrated_again_and_trained_on(shop_run, shop_data, calibrated, tmp_path):
    rows = day(6000, 4)
    twice, once = dp.calibrate(calibrated, rows, tmp_path / "twice"), dp.calibrate(shop_run, rows, tmp_path / "once")
    np.testing.assert_allclose(twice.predict(rows), once.predict(rows), atol=0.03)
    later = dp.train(shop_data, tmp_path / "later", init_from=calibrated, **SMALL | {"max_steps": 1, "epochs": None})
    assert later.predict(rows).mean() == pytest.approx(shop_run.predict(rows).mean(), abs=0.05)


def test_weights_count_and_the_dataset_is_not_needed(prepare, fit, tmp_path):
    data = prepare(own_log(1000), weight="w")
    run, rows = fit(data, no_report=False), own_log(2000, seed=1)
    rows, before = rows.assign(w=np.where(rows.clicked, 1, 5)), files_of(run.path)
    assert "predicted / observed" in (dp.calibrate(run, rows, tmp_path / "first").path / "report.html").read_text()
    shutil.rmtree(data.path)
    result = dp.calibrate(run, rows, tmp_path / "second")
    assert np.average(result.predict(rows), weights=rows.w) == pytest.approx(np.average(rows.clicked, weights=rows.w))
    assert result.metrics["test"]["rows"] == 0 and files_of(run.path) == before


def test_impressions_count_in_every_command(prepare, fit, tmp_path):
    def report(rows, seed, factor=1.0):
        random = np.random.default_rng(seed)
        ad, views = random.integers(0, 20, rows), random.integers(1, 2000, rows)
        return pd.DataFrame(
            {"ad_id": ad, "views": views, "clicks": random.binomial(views, factor * (1 + ad % 4) / 400)}
        )

    run = fit(prepare(report(2000, 0), label="clicks", impressions="views"), epochs=6)
    assert dp.check(run, report(300, 1)).to_json()["rows"] == 300 and dp.check(run, report(300, 1)).healthy
    assert dp.check(run, report(300, 1)[["ad_id"]]).healthy
    rows = report(300, 2, factor=3)
    assert dp.check(run, rows).broken == ["clicks"]
    scores = dp.calibrate(run, rows, tmp_path / "calibrated").predict(rows)
    assert scores @ rows.views == pytest.approx(rows.clicks.sum(), rel=1e-4)
    assert dp.compare(run, on=rows, scores={"true": scores}).metrics.iloc[1, -1] == pytest.approx(1, abs=1e-4)
    # A rate that is a quarter too high shows only if a raw row's clicked and unclicked impressions count as one draw.
    assert (
        dp.compare(tmp_path / "calibrated", on=rows, scores={"high": scores * 1.25}).verdicts[0]["verdict"] == "better"
    )


def test_too_few_rows_write_nothing_and_broken_rows_give_status_3(shop_run, today, tmp_path):
    with pytest.raises(dp.PipelineError, match="too few to calibrate on"):
        dp.calibrate(shop_run, today[:15], tmp_path / "run")
    assert not (tmp_path / "run").exists()
    result = dp.calibrate(shop_run, today.assign(age=today.age * 365, bought=0), tmp_path / "run")
    assert result.exit_status == 3 and result.to_json()["broken"] == ["age"] and "bought is left as it" in repr(result)
    with pytest.raises(dp.PipelineError, match="--overwrite"):
        dp.calibrate(shop_run, today, tmp_path / "run")
    assert dp.calibrate(tmp_path / "run", today, tmp_path / "run", overwrite=True).exit_status == 0
    inverted = today.assign(clicked=1 - today.clicked, bought=0)
    assert dp.calibrate(shop_run, inverted, tmp_path / "inverted").to_json()["broken"] == ["clicked"]


def test_a_purchase_stays_no_likelier_than_its_click(shop_run, today, tmp_path):
    calibrated = dp.calibrate(shop_run, today.assign(bought=today.clicked), tmp_path / "run")
    for rows in (today, day(5000, 5)):  # A few rows and many are scored by different code.
        scores = calibrated.predict_outcomes(rows)
        assert (scores["bought"] <= scores["probability"]).all() and (scores["bought"] == scores["probability"]).any()
