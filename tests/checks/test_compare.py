"""compare on new rows, and with another model's scores."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import dlrm_pipeline as dp
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.evaluation.candidates import TaskResult
from dlrm_pipeline.evaluation.compare import changes, judge
from dlrm_pipeline.metrics.definitions import Predictions, measure
from dlrm_pipeline.metrics.scores import tasks_of
from dlrm_pipeline.storage import run_folder
from tests.checks.conftest import OUTCOMES, day
from tests.support import SMALL, own_log


@pytest.fixture(scope="module")
def blind_run(tmp_path_factory):
    """It has another encoder, and lacks the column that decides most."""
    folder = tmp_path_factory.mktemp("blind")
    data = dp.preprocess(day(3000, 2).drop(columns="ad_id"), folder / "data", quiet=True, **OUTCOMES)
    return dp.train(data, folder / "blind", **SMALL)


def verdicts(result):
    return {entry["outcome"]: entry["verdict"] for entry in result.verdicts}


def test_a_worse_model_fails_on_each_outcome_and_a_better_one_passes(shop_run, blind_run, today):
    result = dp.compare(shop_run, blind_run.path, on=today, fail_if_worse=True)
    assert result.exit_status == 3 and verdicts(result) == dict.fromkeys(("clicked", "bought", "seconds"), "worse")
    content = json.loads(json.dumps(result.to_json(), allow_nan=False))
    error = blind_run.predict_outcomes(today)["seconds"] - today.seconds
    assert content["metrics"]["blind"]["seconds"]["rmse"] == pytest.approx(np.sqrt((error**2).mean()), rel=1e-5)
    auc = roc_auc_score(today.clicked, blind_run.predict(today))
    assert result.metrics.loc["blind", "AUC"] == pytest.approx(auc, abs=1e-4)
    assert "bought given clicked" in set(result.differences.outcome)
    assert dp.compare(shop_run, blind_run, on=today).exit_status == 0
    reverse = dp.compare(blind_run, shop_run, on=today, fail_if_worse=True)
    assert reverse.exit_status == 0 and set(verdicts(reverse).values()) == {"better"}
    assert dp.compare(shop_run, blind_run, on=today, fail_if_worse=True, tolerance=5).exit_status == 0


def test_a_gate_that_cannot_judge_fails_and_says_why(shop_run, blind_run, today):
    result = dp.compare(shop_run, blind_run, on=today[:18], fail_if_worse=True)
    assert result.exit_status == 3 and set(verdicts(result).values()) == {"too few rows to tell"}
    assert "NOT JUDGED: the rows are too few" in repr(result) and not result.to_json()["judged"]
    assert dp.compare(shop_run, blind_run, on=today[:18]).exit_status == 0
    assert dp.compare(shop_run, shop_run, on=today.assign(clicked=0, bought=0), fail_if_worse=True).exit_status == 3
    assert dp.compare(shop_run, shop_run, on=today.drop(columns="bought"), fail_if_worse=True).exit_status == 0
    learned = dp.compare(shop_run, shop_run, on=day(8000, 0), fail_if_worse=True)
    assert learned.exit_status == 3 and "was trained on about 80% of these rows" in repr(learned)


def test_a_gate_also_compares_with_a_constant_and_with_every_earlier_run(shop_run, blind_run, today):
    def failed_against(*runs, rows=today):
        result = dp.compare(*runs, on=rows, fail_if_worse=True)
        assert result.exit_status == 3
        return {entry["against"].split("/")[-1] for entry in result.verdicts if entry["verdict"] == "worse"}

    assert "gate-run" in failed_against(blind_run, shop_run, blind_run)
    assert failed_against(shop_run, shop_run, rows=today.assign(clicked=1 - today.clicked, bought=0)) == {"a constant"}


def test_the_saved_scores_hold_both_classes_though_clicks_come_at_even_steps(prepare, fit, monkeypatch):
    monkeypatch.setattr(run_folder, "MAX_SAMPLED_SCORES", 400)
    rows = own_log(2000).assign(clicked=[1, 0, 0, 0, 0] * 400)
    run = fit(prepare(own_log(300, seed=1), test=rows), max_steps=1)
    assert np.load(run.path / "scores.npy")[1].mean() == pytest.approx(0.2, abs=0.06)


def test_equal_models_are_seldom_called_worse_although_their_intervals_differ_now_and_then():
    random, task, by_interval, by_rule = np.random.default_rng(0), tasks_of([Outcome("label")])[0], 0, []
    for _ in range(300):
        logits = random.normal(-1, 1, 1000)
        labels = random.random(1000) < expit(logits)
        samples = [Predictions.of(expit(logits + random.normal(0, 0.2, 1000)), labels) for _ in range(2)]
        found = changes(*(pair := [TaskResult(task, measure(sample), sample) for sample in samples]))
        by_interval += "worse" in (found["auc"].verdict, found["logloss"].verdict)
        by_rule.append(judge(pair[0], found, tolerance=0.002)[0])
    assert by_interval >= 5 and by_rule.count("worse") <= 1 and by_rule.count("no worse") > 150


def test_outcomes_that_are_not_shared_are_left_out_and_other_labels_are_refused(shop_run, today, prepare, fit):
    rows = day(1000, 3).drop(columns=["bought", "seconds"])
    clicks_only = fit(prepare(rows, label="clicked"), max_steps=1)
    result = dp.compare(shop_run, clicks_only, on=today)
    assert verdicts(result) == {"clicked": "worse"} and "not compared on bought" in repr(result)
    with pytest.raises(dp.PipelineError, match="other labels"):
        dp.compare(shop_run, fit(prepare(rows, label="clicked", positive="0"), max_steps=1), on=today)


FILES = {
    "as predict writes it": lambda scores, path: pd.DataFrame({"id": 7, "probability": scores}).to_csv(
        path, index=False
    ),
    "with no header": lambda scores, path: np.savetxt(path, scores),
    "with an index": lambda scores, path: pd.DataFrame({"catboost": scores}).to_csv(path),
    "beside labels": lambda scores, path: pd.DataFrame({"clicked": 1, "Score": scores}).to_csv(path, index=False),
    "with decimal commas": lambda scores, path: pd.DataFrame({"p": scores}).to_csv(path, sep=";", decimal=","),
    "as Parquet": lambda scores, path: pd.DataFrame({"prediction": scores}).to_parquet(path),
}


@pytest.mark.parametrize("form", FILES)
def test_a_file_of_scores_is_measured_with_the_rows_weights(form, own_run, tmp_path):
    rows = own_log(500, seed=3)
    scores = np.where(rows.clicked, 0.7, 0.3) + np.random.default_rng(0).uniform(-0.25, 0.25, len(rows))
    FILES[form](scores, path := tmp_path / "scores,final")
    result = dp.compare(own_run, on=rows, scores=f"mine={path}", fail_if_worse=True)
    assert result.metrics.loc["mine", "log loss"] == pytest.approx(log_loss(rows.clicked, scores, sample_weight=rows.w))
    assert result.exit_status == 3 and result.verdicts[0]["against"] == "mine"


def test_scores_of_the_held_out_rows_and_the_baseline_cover_each_outcome(shop_run, tmp_path):
    dp.predict(shop_run, day(8000, 0)[-800:], tmp_path / "same.csv", quiet=True)
    result = dp.compare(shop_run, scores=[f"same={tmp_path / 'same.csv'}"], baseline=True).to_json()
    same = [entry for entry in result["differences"] if entry["model"] == "same"]
    assert len({entry["outcome"] for entry in same}) == 4 and max(abs(entry["difference"]) for entry in same) < 1e-4
    linear = result["metrics"]["logistic baseline"]
    assert linear["bought"]["auc"] > 0.7 and linear["seconds"]["rmse"] < 4.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("probability\n0.1\n0.2\n", "has 2 scores, for 3 rows of --on"),
        ("0\n0.1\n0.2\n0.3\n", "first line is a header"),
        ("probability\n0.1\n-1.5\n0.3\n", r"line 3: the score '-1.5' is not a probability"),
        ("id,probability\n1,0.1\n2,\n3,0.3\n", "line 3: .* Give a score for every row"),
        ("a,b\n0.1,0.2\n0.1,0.2\n0.1,0.2\n", "not clear which holds the scores"),
        ("clicked\n1\n0\n1\n", "holds the observed values"),
    ],
)
def test_unfit_scores_are_refused(text, message, own_run, tmp_path):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(dp.PipelineError, match=message):
        dp.compare(own_run, on=own_log(3).assign(clicked=[1, 0, 1]), scores={"mine": tmp_path / "scores.csv"})


def test_options_that_would_do_nothing_are_refused(own_run):
    for keywords, message in (({"delimiter": ";"}, "for the rows of --on"), ({"scores": "a.csv"}, "NAME=FILE")):
        with pytest.raises(dp.PipelineError, match=message):
            dp.compare(own_run, own_run, **keywords)
