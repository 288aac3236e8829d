"""The report's verdict, its worst segments, and importance."""

import re
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.checks.verdict import find_problems, heading_of
from dlrm_pipeline.columns.column import make_column
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.metrics.collector import Results
from dlrm_pipeline.metrics.scores import OutcomeAccumulator, Scores
from dlrm_pipeline.reporting.segments import worst_segments
from dlrm_pipeline.storage.run_records import Validation
from tests.support import ROOT, own_log

LABEL, AMOUNT = Outcome("click"), Outcome("seconds", is_regression=True)
SETTLED = (0.53, 0.51, 0.505, 0.503)
UNPENALISED = {"weight_decay": 0, "table_l2": 0, "learning_rate": 0.02, "no_report": False}


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def scored(outcome, true, predicted, random):
    """`true` and `predicted` are logits, or amounts."""
    observed = random.normal(true) if outcome.is_regression else random.random(len(true)) < sigmoid(true)
    return Scores.of([outcome], predicted if outcome.is_regression else sigmoid(predicted), {"labels": observed})


def problems(outcome=LABEL, predict=lambda true: true, signal=1.0, losses=SETTLED, unseen=(0, 0), rows=5000, seed=0):
    """The titles of the verdict, for a model whose every fault is chosen."""
    random = np.random.default_rng(seed)
    true = -1 + signal * random.normal(size=rows)
    scores, accumulator = scored(outcome, true, predict(true), random), OutcomeAccumulator([outcome])
    accumulator.add(scores)
    history = [Validation(step, step, 0, 0.6 - step / 50, 0.7, loss) for step, loss in enumerate(losses, 1)]
    results = Results(dict.fromkeys(("val", "test"), accumulator.result()), history, "test", scores)
    counts = mock.Mock(unseen_shares=lambda _: {"item": unseen[0]})
    counts.record.unseen_shares, counts.schema.inputs = {"item": unseen[1]}, [make_column("item", "categorical")]
    found = find_problems(results, counts)
    assert all("nan" not in problem.message for problem in found)
    return [heading_of(problem) for problem in found]


@pytest.mark.parametrize("outcome", [LABEL, AMOUNT])
def test_a_healthy_model_gets_no_complaint_at_any_size(outcome):
    for rows, seed in [(rows, seed) for rows in (500, 2000, 20_000) for seed in range(5)]:
        assert problems(outcome, rows=rows, seed=seed, unseen=(0.45, 0.4)) == []


@pytest.mark.parametrize("outcome", [LABEL, AMOUNT])
@pytest.mark.parametrize(
    ("fault", "title"),
    [
        ({"signal": 0, "losses": (0.58, 0.58)}, "No better than a constant"),
        ({"signal": 0.01, "losses": (0.58, 0.58)}, "No better than a constant"),
        ({"predict": lambda true: true + 0.3}, "Miscalibrated"),
        ({"predict": lambda true: true - 0.3}, "Miscalibrated"),
        ({"predict": lambda true: (true + 0.9) * 1.5 - 0.95}, "Miscalibrated"),
        ({"predict": lambda true: (true + 0.9) * 0.6 - 0.9}, "Miscalibrated"),
        ({"losses": (0.7, 0.62, 0.55, 0.5)}, "Still improving"),
        ({"losses": (0.53, 0.5, 0.52, 0.56)}, "Overfitting"),
        ({"unseen": (0.4, 0.05)}, "Many unseen ids"),
        ({"unseen": (0.9, 0.9)}, "Many unseen ids"),
    ],
)
def test_each_fault_gets_its_own_verdict_and_no_other(outcome, fault, title):
    assert problems(outcome, **fault) == [title]


def test_rows_of_one_class_are_not_called_healthy():
    assert problems(rows=1) == ["Not measured"]


def verdict(run):
    return re.findall("<b>(.*?)\\.</b>", (run.path / "report.html").read_text())


def test_trained_runs_get_the_verdicts_that_they_deserve(own_data, prepare, fit):
    healthy = fit(own_data, weight_decay=0, table_l2=0.003, learning_rate=0.02, epochs=5, no_report=False)
    assert verdict(healthy) == ["No problem found"]
    frame = own_log(3000)
    new_ads = frame.assign(ad_id=frame.ad_id + 100 * (frame.index >= 2700))
    with pytest.warns(dp.PipelineWarning, match="unseen"):
        data = prepare(new_ads)
    slow = fit(data, learning_rate=1e-3, table_learning_rate=0.01, schedule="constant", epochs=4, no_report=False)
    assert {"Still improving", "Many unseen ids"} <= set(verdict(slow)) and "Overfitting" not in verdict(slow)
    noise = frame.assign(clicked=np.random.default_rng(1).integers(0, 2, 3000), user_id=np.arange(3000) % 700)
    options = {"table_l2": 0, "weight_decay": 0, "min_count": 1, "epochs": 8, "learning_rate": 0.02}
    memorised = fit(prepare(noise, categorical="user_id", min_count=1), **options, no_report=False)
    assert {"No better than a constant", "Overfitting"} <= set(verdict(memorised))


@pytest.mark.parametrize("outcome", [LABEL, AMOUNT])
def test_planted_bad_segments_are_found_and_none_where_there_is_none(own_data, outcome):
    encoder, random = own_data.encoder, np.random.default_rng(0)
    rows = own_data.splits["train"].take(np.arange(12_000) % 2400)
    ids = {one.name: rows["sparse"][:, one.start] for one in own_data.schema.features}
    cafe = dp.load(dp.DLRM(own_data)).encode(own_log(1).assign(site="café").to_dict("records"))["sparse"]
    in_cafe = ids["site"] == cafe[0, own_data.schema.arrays["sparse"].columns["site"].start]
    true = random.normal(size=12_000) * 1.5
    faulty = np.where(in_cafe, random.permutation(true), true) + np.isnan(rows["dense"][:, 0])
    healthy, found = (
        next(iter(worst_segments(encoder, rows, scored(outcome, true, predicted, random), []).values()))
        for predicted in (true, faulty)
    )
    assert not healthy.biased
    assert (found.weakest[0].column, found.weakest[0].value) == ("site", "café")
    assert (found.biased[0].column, found.biased[0].value) == ("price", "(missing)")
    assert found.weakest[0].metrics["rows"] == in_cafe.sum()


def test_importance_is_what_the_report_shows_for_each_outcome(funnel_run):
    page = (funnel_run.path / "report.html").read_text()
    for outcome, leader in (("bought", "site"), ("seconds", "price")):
        importance = funnel_run.importance(outcome)
        shown = re.findall(r"<td>(.*?)</td><td[^>]*>(.*?)</td>", page.rpartition(f"<h3>{outcome}</h3>")[2])
        assert shown[: len(importance)] == [(name, f"{rise:+.4f}") for name, rise in importance.items()]
        assert importance.index[0] == leader
    assert funnel_run.importance().equals(funnel_run.importance("clicked"))
    assert len(funnel_run.plot().axes) == 10 and all(chart.lines for chart in funnel_run.plot().axes)


def test_importance_is_the_same_without_a_report_and_outlives_the_dataset(prepare, fit):
    data = prepare(own_log(600))
    with_report, without = (fit(data, no_report=skipped) for skipped in (False, True))
    measured = without.importance()
    shutil.rmtree(data.path)
    assert with_report.importance().to_dict() == pytest.approx(measured.to_dict(), abs=1e-6)
    with pytest.raises(dp.PipelineError, match="no longer at"):
        without.importance()


def test_a_run_of_the_first_release_has_importance(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/released/version_1")
    importance = dp.load("run-default").importance()
    assert importance.is_monotonic_decreasing and {"price", "tags"} < set(importance.index[:3])


def test_a_target_alone_has_a_report_and_an_evaluation(prepare, fit, funnel_rows):
    rows = funnel_rows.dropna(subset="seconds").drop(columns=["clicked", "bought"])
    run = fit(prepare(rows, target="seconds"), no_report=False, epochs=20)
    page = (run.path / "report.html").read_text()
    assert f"{run.metrics['test']['rmse']:.4f} ±" in page and "AUC" not in page and "log loss" not in page
    assert dp.evaluate(run).metrics == pytest.approx(run.metrics["test"], abs=1e-4)
    assert run.importance().index[0] == "price" and all(chart.lines for chart in run.plot().axes)


def test_rows_that_count_impressions_get_intervals_as_narrow_as_their_evidence(prepare, fit):
    random, site = np.random.default_rng(0), np.arange(1000) % 8
    rows = pd.DataFrame({"site": site.astype(str), "shown": 2000, "label": random.binomial(2000, 0.04 + site / 200)})
    run = fit(prepare(rows, impressions="shown", categorical="site"), **UNPENALISED, batch_size=2048, epochs=30)
    assert "No better than a constant" not in verdict(run)
    for found in (dp.evaluate(run), dp.evaluate(run, rows[-100:])):
        assert 0 < found.whole.margins["auc"] < 0.02
