import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from dlrm_pipeline.metrics import definitions as metrics
from dlrm_pipeline.metrics.definitions import MetricAccumulator, Predictions, measure
from dlrm_pipeline.metrics.intervals import margins


def sample(rows, seed, decimals=7, rate=-1.0):
    random = np.random.default_rng(seed)
    scores = 1 / (1 + np.exp(-random.normal(rate, 1, rows)))
    labels = random.random(rows) < scores
    labels[:2] = True, False
    return Predictions.of(scores.round(decimals).clip(1e-4, 1 - 1e-4), labels, random.integers(1, 4, rows))


def in_batches(scored, size):
    meter = MetricAccumulator()
    for start in range(0, len(scored.labels), size):
        meter.add(scored.take(slice(start, start + size)))
    return meter.result()


@given(st.integers(2, 300), st.integers(0, 999), st.sampled_from([1, 7]))
def test_metrics_equal_scikit_learns_over_the_whole_split(rows, seed, decimals):
    scored = sample(rows, seed, decimals)
    scores, labels, weights = (part.astype(float) for part in scored)
    rate, loss = (np.average(labels, weights=weights), reference.log_loss(labels, scores, sample_weight=weights))
    assert in_batches(scored, 17) == pytest.approx(
        {
            "auc": reference.roc_auc_score(labels, scores, sample_weight=weights),
            "pr_auc": reference.average_precision_score(labels, scores, sample_weight=weights),
            "logloss": loss,
            "normalized_entropy": loss / reference.log_loss(labels, np.full(rows, rate), sample_weight=weights),
            "calibration": np.average(scores, weights=weights) / rate,
            "click_rate": rate,
            "rows": rows,
        },
        abs=1e-9,
    )


@pytest.mark.parametrize("rate", [-1.0, -7.0])
def test_binned_metrics_stay_within_their_bound(monkeypatch, rate):
    scored = sample(200_000, 0, rate=rate)
    exact = measure(scored)
    monkeypatch.setattr(metrics, "EXACT_ROWS", 1000)
    binned = in_batches(scored, 700)
    assert binned == pytest.approx(exact, abs=1e-5) and binned["auc"] != exact["auc"]


def test_one_class_is_undefined_with_the_reason():
    found = measure(Predictions.of([0.2, 0.4], [0, 0]))
    assert found["auc"] is found["pr_auc"] is found["calibration"] is None and found["logloss"] > 0
    assert "one class only" in found["undefined"]


def test_intervals_agree_with_a_bootstrap_of_weighted_rows():
    scored, random = sample(3000, 0), np.random.default_rng(1)
    other = scored._replace(probabilities=(scored.probabilities * random.uniform(0.7, 1, 3000)).astype(np.float32))
    draws = [random.integers(0, 3000, 3000) for _ in range(300)]
    ours, theirs = ([measure(side.take(rows)) for rows in draws] for side in (scored, other))
    for name in metrics.METRICS:
        own, base = (np.array([found[name] for found in side]) for side in (ours, theirs))
        assert margins(scored, 3000)[name] == pytest.approx(1.96 * own.std(), rel=0.15)
        assert margins(scored, 3000, other)[name] == pytest.approx(1.96 * (own - base).std(), rel=0.15)


@pytest.mark.parametrize("factor", [1e-3, 100, 1e37])
def test_the_scale_of_the_weights_changes_no_interval(factor):
    scored = sample(500, 0)
    assert margins(scored._replace(weights=scored.weights * factor), 500) == pytest.approx(margins(scored, 500))


def test_two_clicks_that_rank_alike_do_not_prove_that_a_model_beats_chance():
    labels, scores = np.zeros(300, np.float32), np.linspace(0.01, 0.99, 300, dtype=np.float32)
    labels[[200, 204]] = 1
    predictions = Predictions(scores, labels, np.ones(300, np.float32))
    assert margins(predictions, 300)["auc"] == pytest.approx(0.4, abs=0.01)


def test_a_few_rows_that_count_many_clicks_are_not_taken_for_a_few_clicks():
    rates = np.linspace(0.01, 0.2, 20)
    counts = np.stack([rates, 1 - rates], 1).ravel() * 10_000
    predictions = Predictions.of(rates.repeat(2), np.tile([1, 0], 20), counts)
    assert margins(predictions, 40, counts_clicks=True)["auc"] < 0.1
