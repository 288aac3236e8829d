import pickle

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from dlrm_pipeline.backends.cuda import device_metrics
from dlrm_pipeline.backends.cuda.device_metrics import DeviceCollector
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.metrics import definitions as metrics
from dlrm_pipeline.metrics.definitions import RegressionPredictions, describe_metrics, measure
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.metrics.scores import OutcomeAccumulator, Scores, tasks_of

OUTCOMES = (Outcome("click", False, None), Outcome("buy", False, "click"), Outcome("seconds", True, None))
ROWS = 900


@pytest.fixture(scope="module")
def funnel():
    """Predictions and arrays. `buy` is empty without a click, and `seconds` is empty at random."""
    random = np.random.default_rng(0)
    click, buy, seconds = random.random(ROWS), random.random(ROWS).round(1), random.gamma(3, 10, ROWS)
    clicked = random.random(ROWS) < click
    bought = np.where(clicked, random.random(ROWS) < buy, np.nan)
    watched = np.where(random.random(ROWS) < 0.8, seconds + random.normal(2, 9, ROWS), np.nan)
    arrays = {"labels": clicked, "outcomes": np.stack([bought, watched], 1), "weights": random.integers(1, 4, ROWS)}
    predictions = np.stack([click, click * buy, seconds], 1).astype(np.float32)
    return predictions, {name: array.astype(np.float32) for name, array in arrays.items()}


def accumulated(scores):
    accumulator = OutcomeAccumulator(OUTCOMES)
    accumulator.add(scores)
    return accumulator


def assert_same(found, expected):
    for task in tasks_of(OUTCOMES):
        assert task.within(found) == pytest.approx(task.within(expected), abs=1e-9)


def test_each_outcome_equals_scikit_learns_on_its_own_rows(funnel):
    predictions, arrays = funnel
    found = accumulated(Scores.of(OUTCOMES, *funnel)).result()
    (click, buy, seconds), (bought, watched), weights = predictions.T, arrays["outcomes"].T, arrays["weights"]
    assert found["auc"] == pytest.approx(reference.roc_auc_score(arrays["labels"], click, sample_weight=weights))

    overall, clicked = found["outcomes"]["buy"], arrays["labels"] == 1
    assert overall["rows"] == ROWS and overall["given"]["rows"] == clicked.sum()
    assert overall["auc"] == pytest.approx(reference.roc_auc_score(bought == 1, buy, sample_weight=weights))
    assert overall["given"]["auc"] == pytest.approx(
        reference.roc_auc_score(bought[clicked], (buy / click)[clicked], sample_weight=weights[clicked])
    )

    known = ~np.isnan(watched)
    pair, weighted = (watched[known], seconds[known]), {"sample_weight": weights[known]}
    assert found["outcomes"]["seconds"] == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(*pair, **weighted),
            "mae": reference.mean_absolute_error(*pair, **weighted),
            "r2": reference.r2_score(*pair, **weighted),
            "bias": np.average(pair[1] - pair[0], weights=weights[known]),
            "mean": np.average(pair[0], weights=weights[known]),
            "rows": known.sum(),
        },
        rel=1e-5,
    )
    assert "; buy: AUC 0." in describe_metrics(found) and "; seconds: RMSE" in describe_metrics(found)


@pytest.mark.parametrize("exact_rows", [10**6, 700, 10])
def test_merged_parts_and_the_device_give_the_metrics_of_the_whole(funnel, monkeypatch, exact_rows):
    monkeypatch.setattr(metrics, "EXACT_ROWS", exact_rows)
    monkeypatch.setattr(device_metrics, "EXACT_ROWS", exact_rows)
    scores = Scores.of(OUTCOMES, *funnel)
    expected = accumulated(scores).result()
    merged = accumulated(scores.take(slice(5)))
    merged.merge(pickle.loads(pickle.dumps(accumulated(scores.take(slice(5, None))))))
    assert_same(merged.result(), expected)

    if exact_rows != 700:  # The device decides to bin by the rows of the split, and the host by those of the task.
        device = DeviceCollector(OUTCOMES, ROWS, 0, torch.device("cpu"))
        device.add_tensors(torch.tensor(funnel[0]), {name: torch.tensor(array) for name, array in funnel[1].items()})
        for collector in (device, device.to_host()):
            np.testing.assert_array_equal(collector.result().sample.table, scores.table)
            assert_same(collector.result().metrics, expected)


def test_adding_on_the_device_reads_nothing_back(funnel):
    batch = {name: torch.tensor(array).to("meta") for name, array in funnel[1].items()}
    device = DeviceCollector(OUTCOMES, ROWS, 0, torch.device("meta"))
    device.add_tensors(torch.empty(ROWS, 3, device="meta"), batch)
    assert device.rows == ROWS


def test_intervals_of_an_amount_agree_with_a_bootstrap(funnel):
    scores, random = Scores.of(OUTCOMES, *funnel), np.random.default_rng(1)
    ours = scores.predictions(scores.tasks[-1])
    rows = len(ours.labels)
    other = ours._replace(probabilities=ours.probabilities * random.uniform(0.7, 1, rows).astype(np.float32))
    draws = [random.integers(0, rows, rows) for _ in range(400)]
    own, base = ([measure(side.take(draw)) for draw in draws] for side in (ours, other))
    for name in metrics.REGRESSION_METRICS:
        first, second = (np.array([found[name] for found in side]) for side in (own, base))
        assert margins(ours, rows)[name] == pytest.approx(1.96 * first.std(), rel=0.15)
        assert margins(ours, rows, other)[name] == pytest.approx(1.96 * (first - second).std(), rel=0.15)


def test_an_amount_that_never_varies_has_no_r2():
    found = measure(RegressionPredictions.of([1, 2, 3], [0.1] * 3))
    assert found["r2"] is None and found["mae"] == pytest.approx(1.9) and "same amount" in found["undefined"]
