"""How numbers, rare ids and click statistics reach the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import dlrm_pipeline as dp
from dlrm_pipeline.features.statistics import counting as fitting
from dlrm_pipeline.features.statistics.layer import column_names
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model.constants import PRIOR_ROWS
from dlrm_pipeline.model.key_table import KeyTable
from dlrm_pipeline.preprocessing import frequency_filter as admission
from tests.support import AS_READ, own_log, paired_log


@given(st.lists(st.integers(0, 2**63 - 2), max_size=300, unique=True), st.lists(st.integers(0, 2**63 - 2), max_size=30))
def test_a_key_table_never_gives_a_wrong_entry(keys, others):
    table, entries = KeyTable(len(keys)), {key: entry for entry, key in enumerate(keys, 1)}
    table.fill(np.array(keys, np.int64))
    found = table(torch.tensor(keys + others, dtype=torch.int64)).tolist()
    assert all(entry in (0, entries.get(key)) for key, entry in zip(keys + others, found, strict=True))
    assert found[: len(keys[:2])] == [1, 2][: len(keys)]


def test_a_key_table_finds_nearly_all_its_keys():
    keys, table = np.unique(np.random.default_rng(0).integers(0, 500, (40_000, 2)) @ [1 << 28, 1]), KeyTable(40_000)
    table.fill(keys)
    assert (table(torch.from_numpy(keys)) > 0).float().mean() > 0.97


def test_a_column_that_is_mostly_zero_keeps_its_buckets(prepare):
    random = np.random.default_rng(0)
    gains = np.where(random.random(20_000) < 0.96, 0, random.lognormal(5, 1, 20_000))
    data = prepare(pd.DataFrame({"label": random.integers(0, 2, 20_000), "gain": gains}), **AS_READ)
    rows = dp.DLRM(data, numeric_values=0).numeric.buckets(dp.collate(data.train[:]).dense)[:, 0].numpy()
    sizes = np.bincount(rows[gains > 0])[2:]
    assert len(set(rows[gains == 0])) == 1 and len(sizes) == 31 and sizes.max() < 1.2 * sizes.min()


def test_ids_that_were_read_as_amounts_are_still_learned(prepare, fit):
    random = np.random.default_rng(0)
    shop = random.integers(0, 300, 9000)
    labels = random.random(9000) < np.where(random.random(300) < 0.5, 0.9, 0.1)[shop]
    data = prepare(pd.DataFrame({"label": labels, "shop": 100_000 + shop}), dense="shop")
    auc = [fit(data, numeric_values=count).metrics["test"]["auc"] for count in (0, None)]
    assert auc[0] < 0.7 and auc[1] > 0.85


def test_a_column_keeps_its_rare_values_while_its_vocabulary_stays_small(prepare, monkeypatch):
    monkeypatch.setattr(admission, "SMALL_VOCABULARY", 25)
    counts = {"few": [1] * 10 + [230], "some": [1] * 50 + [2] * 10 + [170], "many": [4] * 30 + [5] * 24}
    frame = pd.DataFrame({name: np.repeat(np.arange(len(own)), own) for name, own in counts.items()})
    data = prepare(frame.assign(label=frame.index % 2), categorical=list(counts), split="100/0/0")
    assert data.summary().columns.kept.tolist() == [11, 11, 24]


def test_ids_below_the_models_minimum_count_share_the_rare_row_after_an_extension_too(prepare, fit):
    def log(**counts):
        sites = np.repeat(list(counts), list(counts.values()))
        return pd.DataFrame({"site": sites, "label": np.arange(len(sites)) % 3 // 2})

    first = fit(data := prepare(log(a=40, b=2, c=1), split="100/0/0"), min_count=3)
    later = prepare(log(a=9, c=5, d=30, e=1), extend=data, split="100/0/0")
    rows = [{"site": site} for site in ("a", "b", "c", "d", "e", "unseen")]
    frozen = fit(later, init_from=first, max_steps=1, learning_rate=1e-12, table_learning_rate=1e-12)
    np.testing.assert_allclose(frozen.predict(rows), first.predict(rows), atol=1e-7)
    for run, has_own_row in ((first, "a"), (second := fit(later, init_from=first), "acd")):
        scores = run.predict(rows)
        assert [row["site"] for row, score in zip(rows, scores, strict=True) if score != scores[-1]] == [*has_own_row]
    third = fit(
        prepare(log(a=9, b=5), extend=later, split="100/0/0"), init_from=second, max_steps=1, table_learning_rate=1e-12
    )
    assert third.predict(rows)[1] == pytest.approx(third.predict(rows)[-1], abs=1e-7)


def statistics_of(data, count=None, **keywords):
    statistics = fitting.fit_statistics(data, count or len(column_names(data.schema)), **keywords)
    return statistics, to_tensors(data.train[:].arrays)


def test_statistics_follow_their_formula_out_of_fold_and_in_evaluation(prepare):
    frame = own_log(600).assign(slot_id=np.arange(600) % 7)[["ad_id", "site", "slot_id", "w", "clicked"]]
    data = prepare(frame, weight="w", **AS_READ)
    statistics, inputs = statistics_of(data, 6)
    folds, weights = statistics.codes.folds(statistics.codes(inputs)).numpy(), frame.w / frame.w.mean()
    for training in (True, False):
        found = statistics.train(training)(inputs)
        for number, pair in enumerate(statistics.counts.columns):
            names = [column_names(data.schema)[index] for index in pair if index < 3]
            for row in range(0, 600, 97):
                visible = weights * (folds != folds[row] if training else 1)
                same = visible * (frame[names] == frame[names].iloc[row]).all(axis=1)
                prior, clicks = ((visible * frame.clicked).sum() + 0.5) / (visible.sum() + 1), same @ frame.clicked
                odds = (clicks / prior + PRIOR_ROWS) / ((same.sum() - clicks) / (1 - prior) + PRIOR_ROWS)
                count = (np.log1p(same.sum()) - statistics.counts.count_center[number]) / 2
                assert found[row, [number, 6 + number]].tolist() == pytest.approx([np.log(odds), count], abs=1e-4)


def random_labels(rows, seed=0):
    random = np.random.default_rng(seed)
    ids = {f"{name}_id": random.integers(0, rows // 3, rows) for name in ("user", "ad", "site")}
    return pd.DataFrame(ids | {"label": random.integers(0, 2, rows)})


def test_a_training_row_never_sees_its_own_label(prepare):
    frame = random_labels(900)
    frame = pd.concat([frame, frame[:1]], ignore_index=True)  # Nor that of a row equal to it.
    flipped = frame.assign(label=frame.label ^ frame.index.isin([0, 900]))
    features = []
    for rows in (frame, flipped):
        statistics, inputs = statistics_of(prepare(rows, **AS_READ), 6)
        order = np.argsort([sorted(pair) for pair in statistics.counts.columns.tolist()] @ np.array([9, 1]))
        features.append(statistics(inputs)[:, order])
    assert torch.equal(features[0][0], features[1][0]) and not torch.equal(*features)


def test_random_labels_cannot_be_learned_through_the_statistics_even_when_rows_are_counted_again(prepare, fit):
    frame = random_labels(6000)
    data = prepare(frame, **AS_READ)
    statistics, inputs = statistics_of(data, 6)
    again, _ = statistics_of(prepare(frame, extend=data, split="100/0/0", randomize="none"), 6, earlier=statistics)
    for tables in (statistics, again):
        out_of_fold, in_sample = (tables.train(mode)(inputs)[:, :6].sum(1) for mode in (True, False))
        assert (
            abs(roc_auc_score(frame.label, out_of_fold) - 0.5)
            < 0.03
            < 0.4
            < roc_auc_score(frame.label, in_sample) - 0.5
        )
    run = fit(data, click_statistics=6, min_count=1000, epochs=6)
    assert run.history.train_loss.min() > np.log(2) - 0.01


def test_the_first_guess_finds_the_pair_that_matters_and_its_tables_are_saved_exported_and_extended(
    prepare, fit, tmp_path
):
    data, rows = prepare(paired_log(12_000)), paired_log(300, seed=1)
    run = fit(data, epochs=1)
    statistics = run.model.statistics
    assert {column_names(data.schema)[index] for index in statistics.counts.columns[4]} == {"user_id", "ad_id"}
    assert run.metrics["test"]["auc"] > 0.8 > 0.65 > fit(data, epochs=1, click_statistics=0).metrics["test"]["auc"]
    assert dp.evaluate(run.path).metrics == pytest.approx(run.metrics["test"])
    np.testing.assert_allclose(
        dp.export(run, tmp_path / "model", quiet=True).predict(rows), run.predict(rows), atol=1e-5
    )
    later = prepare(paired_log(2000, seed=2), extend=data)
    counted = [fit(rows, init_from=run, max_steps=1).model.statistics.totals[-1, 0] for rows in (data, later)]
    assert counted == [9600, 9600 + 1600]


def test_the_tables_are_bounded_and_keep_the_most_frequent_keys(prepare, monkeypatch):
    data = prepare(paired_log(3000))
    whole = fitting.fit_statistics(data, 8).counts
    monkeypatch.setattr(fitting, "MAX_ENTRIES", 100)
    bounded = fitting.fit_statistics(data, 8).counts
    assert len(whole.keys) > 500 and bounded.keys.tolist() == whole.keys[:100].tolist()


def test_only_numbers_that_really_repeat_get_rows_at_any_scale(prepare):
    random = np.random.default_rng(0)
    columns = {
        "tiny": random.uniform(0, 9e-4, 9000),
        "share": random.random(9000),
        "step": random.integers(0, 7, 9000) / 1e6,
    }
    data = prepare(pd.DataFrame(columns | {"label": random.integers(0, 2, 9000)}))
    assert dp.DLRM(data).architecture.recipe.numeric_values == 7


def test_a_log_of_lists_alone_trains_and_searches(prepare, fit):
    assert fit(prepare(own_log(2000)[["tags", "clicked"]]), trials=3).metrics["test"]["auc"] > 0.6


def test_a_statistic_that_training_never_sees_is_not_used_in_scoring_either(prepare):
    statistics, inputs = statistics_of(prepare(paired_log(3000)[["user_id", "ad_id", "label"]]), 3)
    for training in (True, False):
        assert statistics.train(training)(inputs).any(0).tolist() == [True, True, False] * 2
