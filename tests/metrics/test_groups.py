import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score

from dlrm_pipeline.metrics.definitions import Predictions, RegressionPredictions
from dlrm_pipeline.metrics.ranking import GroupAccumulator, ranking_metrics


def over_all_orders(scores, gains, k):
    """Recall and reciprocal rank, as the mean over every order that the scores allow."""
    orders = [
        list(order) for order in itertools.permutations(range(len(scores))) if (np.diff(scores[[*order]]) <= 0).all()
    ]
    return np.mean([(gains[order][:k].sum() / gains.sum(), 1 / (gains[order].argmax() + 1)) for order in orders], 0)


@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([2, 6]), st.sampled_from([1, 3, 1000]))
def test_each_group_equals_scikit_learn_and_the_mean_over_tied_orders(seed, k, grades, distinct_scores):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(4), random.integers(2, 6, 4))
    scores = random.integers(0, distinct_scores, len(groups)) - 1.0
    gains = np.maximum(random.integers(0, grades, len(groups)), np.diff(groups, prepend=-1)).astype(float)
    shuffled = random.permutation(len(groups))
    found = ranking_metrics(scores[shuffled], gains[shuffled], groups[shuffled], [k])
    for group in range(4):
        own = scores[groups == group], gains[groups == group]
        assert found[f"ndcg@{k}"][group] == pytest.approx(ndcg_score([own[1]], [own[0]], k=k))
        assert [found[f"recall@{k}"][group], found["mrr"][group]] == pytest.approx(over_all_orders(*own, k))


def test_mrr_with_one_positive_a_group_equals_scikit_learns_label_ranking_precision():
    random = np.random.default_rng(0)
    scores, labels = random.random((50, 20)), np.eye(20)[random.integers(0, 20, 50)]
    found = ranking_metrics(scores.ravel(), labels.ravel(), np.repeat(np.arange(50), 20), [1])
    assert found["mrr"].mean() == pytest.approx(label_ranking_average_precision_score(labels, scores))


def test_a_large_tie_has_the_reciprocal_rank_of_a_random_order():
    rows = 100_000
    found = ranking_metrics(np.zeros(rows), (np.arange(rows) == 7) * 1.0, np.zeros(rows, int), [10])
    assert found["mrr"] == pytest.approx((1 / np.arange(1, rows + 1)).mean())


def test_groups_without_a_positive_and_rows_without_weight_are_left_out():
    means = GroupAccumulator(False, [1])
    rows = [(7, 0.9, 0, 5), (7, 0.8, 1, 1), (7, 0.85, 0, 0), (8, 0.5, 0, 1), (8, 0.4, 1, 0), (9, 0.1, 1, 1)]
    keys, *columns = zip(*rows, strict=True)
    means.add(Predictions.of(*columns), np.array(keys))
    assert means.result() == {
        **{"auc": 0, "groups": 1, "one_class_groups": 2},
        **{"ndcg@1": 0.5, "recall@1": 0.5, "mrr": 0.75, "ranked_groups": 2, "groups_without_positive": 1},
    }
    assert means.by_chance() == {"auc": 0.5, "ndcg@1": 0.75, "recall@1": 0.75, "mrr": 0.875}
    assert means.margins()["mrr"] == pytest.approx(1.96 * np.std([0.5, 1], ddof=1) / 2**0.5, rel=1e-4)


def test_an_amount_is_a_graded_gain_and_a_negative_one_counts_as_none():
    means = GroupAccumulator(True, [2])
    means.add(RegressionPredictions.of([3, 2, -1, -2, 0], [-4, 1, 5, 2, -1]), np.array([0, 0, 0, 0, 1]))
    ndcg = ndcg_score([[0, 1, 5, 2]], [[3, 2, -1, -2]], k=2)
    assert means.result() == pytest.approx(
        {"ndcg@2": ndcg, "recall@2": 1 / 8, "mrr": 1 / 3, "ranked_groups": 1, "groups_without_positive": 1}
    )
