"""A log of positives, from preprocess --implicit to recommend."""

import signal
import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.cli.main import main
from dlrm_pipeline.features.retrieval.search import best_items
from tests.support import purchases

ITEMS = pd.DataFrame({"item_id": np.arange(200), "tags": [f"genre{item % 10}|all" for item in range(200)]})
ROLES = {"implicit": "item_id", "per": "user_id"}
QUICK = {"quiet": True, "embedding_dim": 16, "top_mlp": 16, "epochs": 3}


@pytest.fixture(scope="module")
def log():
    return purchases()


@pytest.fixture(scope="module")
def shop(log, tmp_path_factory):
    return dp.preprocess(log, tmp_path_factory.mktemp("shop") / "data", **ROLES, join={"item_id": ITEMS}, quiet=True)


@pytest.fixture(scope="module")
def towers(shop):
    return dp.train(shop, shop.path.parent / "run", **QUICK)


def lists(found):
    return found.groupby("user_id", sort=False).item_id.agg(list).to_dict()


def test_each_user_gets_new_items_of_their_own_genre(towers, log):
    found = dp.recommend(towers, range(300), k=5)
    assert list(found) == ["user_id", "rank", "item_id", "score"] and found["rank"].tolist() == [1, 2, 3, 4, 5] * 300
    assert (found.groupby("user_id").score.diff().dropna() <= 0).all()
    assert found.merge(log, on=["user_id", "item_id"]).empty and (found.item_id % 10 == found.user_id % 10).mean() > 0.9
    assert len(dp.recommend(towers, range(300), k=5, include_seen=True).merge(log, on=["user_id", "item_id"])) > 300


def test_the_metrics_are_those_of_the_recommendations_as_of_each_row(towers, shop, log):
    test = log.tail(shop.rows["test"]).reset_index(drop=True)
    is_repeat = log.duplicated(["user_id", "item_id"]).tail(len(test)).to_numpy()
    hits = (dp.recommend(towers, test).item_id.to_numpy().reshape(-1, 10) == test[["item_id"]].to_numpy())[~is_repeat]
    metrics = towers.metrics["test"]
    assert (metrics["rows"], metrics["repeats"]) == (len(hits), is_repeat.sum()) and 0 < is_repeat.sum() < len(hits)
    assert metrics["recall_at_10"] == pytest.approx(hits.any(1).mean())
    assert metrics["ndcg_at_10"] == pytest.approx((hits / np.log2(np.arange(2, 12))).sum(1).mean())
    assert min(metrics["recall_at_10"], metrics["neighbours"]["recall_at_10"]) > 0.5
    assert towers.history.val_ndcg_at_10.max() == pytest.approx(towers.metrics["val"]["ndcg_at_10"], abs=0.05)

    counts, hits = log.head(shop.rows["train"]).item_id.value_counts(), []
    for row in test[~is_repeat].itertuples():
        unseen = counts.drop(log.item_id[(log.user_id == row.user_id) & (log.time < row.time)], errors="ignore")
        hits.append((counts.get(row.item_id, 0) > unseen.iloc[10], counts.get(row.item_id, 0) >= unseen.iloc[9]))
    least, most = np.mean(hits, axis=0)
    assert 0 < least <= metrics["popularity"]["recall_at_10"] <= most < 0.3


def test_a_new_user_gets_the_popular_items(towers, shop, log):
    counts = log.head(shop.rows["train"]).item_id.value_counts()
    with pytest.warns(dp.PipelineWarning, match="1 rows have no user_id"):
        found = dp.recommend(towers, ["nobody", None, "300"], k=7)
    assert counts[found.item_id].tolist() == counts.head(7).tolist() * 2
    with pytest.warns(dp.PipelineWarning, match="None of these users has a history"):
        dp.recommend(towers, [f"u{number}" for number in range(30)])


@pytest.mark.parametrize("column", ["tags", "vector"])
def test_a_new_item_is_reached_through_its_table(log, tmp_path, column):
    items = pd.DataFrame({"item_id": np.arange(210)})
    items[column] = [f"genre{n % 10}|all" if column == "tags" else np.eye(10)[n % 10] + 0.01 for n in items.item_id]
    data = dp.preprocess(
        log, tmp_path / "data", **ROLES, join={"item_id": items[:205].astype({"item_id": float})}, quiet=True
    )
    run, as_floats = dp.train(data, tmp_path / "run", **QUICK), items.assign(item_id=items.item_id.map("{}.0".format))
    for join, new in ((None, range(200, 205)), ({"item_id": as_floats}, range(200, 210))):
        found = dp.recommend(run, range(300), k=20, join=join).query("item_id >= 200")
        own = found[found.item_id % 10 == found.user_id % 10]
        assert set(found.item_id) == set(new) and len(own) > 0.8 * 30 * len(new) and len(own) > 0.8 * len(found)


def test_all_that_a_user_has_is_left_out_however_long_ago(tmp_path):
    log = pd.DataFrame({"user_id": [1] * 120 + [2] * 3, "item_id": [*range(120), 120, 121, 5]})
    run = dp.train(
        dp.preprocess(log, tmp_path / "data", **ROLES, split="100/0/0", quiet=True), tmp_path / "run", **QUICK
    )
    found = lists(dp.recommend(run, [1, 2], k=500))
    assert sorted(found[1]) == [120, 121] and sorted(found[2]) == [*range(5), *range(6, 120)]

    log["time"] = pd.date_range("2024-01-01", periods=len(log), freq="D")
    data = dp.preprocess(log, tmp_path / "timed", **ROLES, split="100/0/0", quiet=True)
    run = dp.train(data, tmp_path / "timed-run", **QUICK)
    run = dp.refresh(run, [{"user_id": 1, "item_id": 120, "time": "2024-12-01"}], run.path, quiet=True)
    assert lists(dp.recommend(run, [1], k=500)) == {1: [121]}


@pytest.mark.parametrize("has_time", [True, False])
def test_a_rows_history_is_its_users_earlier_items(log, tmp_path, has_time):
    log = log[:600] if has_time else log[:600].drop(columns="time")
    rows = (log[::-1] if has_time else log).assign(device="phone", label=1)
    with pytest.warns(dp.PipelineWarning, match="No column is the time") if not has_time else nullcontext():
        data = dp.preprocess(rows, tmp_path / "data", **ROLES, split="100/0/0", randomize="none", quiet=True)
    stored = data.train.head(600)[:: -1 if has_time else 1]
    expected = [list(map(str, log.item_id[:row][log.user_id[:row] == log.user_id[row]])) for row in range(600)]
    assert stored["(history)"].tolist() == expected and "device" not in stored


@pytest.mark.parametrize(("items", "k"), [(5, 10), (700, 3), (40_003, 10), (20_000, 600)])
def test_the_search_is_exact(items, k):
    random = torch.Generator().manual_seed(0)
    users, vectors = torch.randn(9, 8, generator=random), torch.randn(items, 8, generator=random)
    scores = users @ vectors.T
    excluded = torch.arange(9).repeat_interleave(2), scores.topk(3).indices[:, ::2].flatten()
    scores[excluded] = -torch.inf
    (found, rows), expected = best_items(users, vectors, k, excluded), scores.topk(min(k, items))
    torch.testing.assert_close(found, expected.values)
    torch.testing.assert_close(scores.gather(1, rows), expected.values)


def test_the_towers_vectors_give_the_scores(towers, tmp_path):
    items = pd.read_parquet(dp.embeddings(towers.path, "item_id", tmp_path / "items.parquet", quiet=True))
    users = pd.concat([dp.embeddings(towers, "user_id"), dp.embeddings(towers, "user_id", users=["nobody"])])
    scores = np.stack(users.vector) @ np.stack(items.vector).T
    found = dp.recommend(towers, users.value, k=3, include_seen=True)
    assert scores.shape == (301, 200)
    np.testing.assert_allclose(found.score, np.sort(scores)[:, :-4:-1].ravel(), atol=1e-5)
    assert found.item_id[:900:3].tolist() == items.value[scores.argmax(1)[:300]].astype(int).tolist()


def test_the_log_q_correction_leaves_the_softmax_with_the_true_shares(tmp_path):
    """Whatever came before, the next item is drawn with the same chances, which differ 100-fold."""
    random, chances = np.random.default_rng(0), 1 / np.arange(1, 101) / np.sum(1 / np.arange(1, 101))
    log = pd.DataFrame({"user_id": random.integers(0, 500, 20_000), "item_id": random.choice(100, 20_000, p=chances)})
    data = dp.preprocess(log, tmp_path / "data", **ROLES, split="100/0/0", quiet=True)
    found = dp.recommend(dp.train(data, tmp_path / "run", **QUICK, batch_size=32), range(50), k=100, include_seen=True)
    assert np.polyfit(np.log(chances[found.item_id]), found.score / 0.11, 1)[0] == pytest.approx(1, abs=0.12)


def test_a_run_resumes_and_is_trained_again_to_the_same_weights(shop, towers, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        dp.train(shop, tmp_path / "run", callback=lambda row: signal.raise_signal(signal.SIGINT), **QUICK)
    resumed = dp.train(shop, tmp_path / "run", resume=True, quiet=True)
    again = dp.train(shop, tmp_path / "again", config=towers.path / "config.toml", quiet=True)
    for run in (resumed, again):
        pd.testing.assert_frame_equal(dp.recommend(run, range(50)), dp.recommend(towers, range(50)), check_exact=True)


def test_the_fast_paths_agree_with_plain_torch(shop, tmp_path):
    options = QUICK | {"max_steps": 501, "epochs": None, "batch_size": 8, "schedule": "constant"}
    options |= {"optimizer": "sgd", "learning_rate": 1e-3, "table_learning_rate": 1e-4}
    fast, plain = (dp.train(shop, tmp_path / str(plain), plain=plain, **options) for plain in (False, True))
    ours, theirs = (np.stack(dp.embeddings(run, "item_id").vector) for run in (fast, plain))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_new_events_reach_a_run_by_refresh_or_by_another_day(towers, shop, tmp_path):
    (first,) = lists(dp.recommend(towers, [4], k=1))[4]
    today = purchases(600, seed=1, start="2024-06-01")
    today.loc[len(today)] = today.time.max(), 4, first
    today.loc[0, "user_id"] = 1000
    refreshed = dp.refresh(towers, today, tmp_path / "fresh", quiet=True)
    data = dp.preprocess(today, tmp_path / "data", extend=shop, quiet=True)
    for run in (refreshed, dp.train(data, tmp_path / "next", init_from=towers, quiet=True)):
        found = lists(dp.recommend(run, [4, 1000], k=5))
        assert first not in found[4] and {item % 10 for item in found[1000]} == {today.item_id[0] % 10}


def test_a_click_model_orders_the_candidates(towers, log, prepare, fit):
    shown = log.assign(site=np.where(log.index % 2, "a", "b"))
    shown["label"] = (shown.item_id < 100) == (shown.site == "a")
    ranker = fit(prepare(shown), epochs=5)
    users = pd.DataFrame({"user_id": [3, 3, 8], "site": ["a", "b", "a"], "time": log.time.max()})
    candidates = dp.recommend(towers, users, k=12).assign(site=users.site.repeat(12).to_numpy(), time=log.time.max())
    expected = np.sort(ranker.predict(candidates).reshape(3, 12))[:, :-4:-1]
    found = dp.recommend(towers, users, k=3, rerank=ranker.path, candidates=12)
    np.testing.assert_allclose(found.score, expected.ravel(), atol=1e-5)
    assert (found.item_id < 100).tolist() == [True] * 3 + [False] * 3 + [True] * 3
    with pytest.raises(dp.PipelineError, match="reads site, which the users lack"):
        dp.recommend(towers, [3], rerank=ranker)


def test_a_click_model_gets_the_history_that_it_needs(towers, log, prepare, fit):
    shown = log[["item_id"]].assign(viewed=log.item_id.shift(fill_value=0).map("{0}|{0}".format), label=log.index % 2)
    ranker = fit(prepare(shown, history="viewed=item_id:50"))
    found = dp.recommend(towers, [3], k=4, rerank=ranker)
    expected = ranker.predict(found[["item_id"]], context={"viewed": log.item_id[log.user_id == 3].tolist()})
    np.testing.assert_allclose(found.score, expected, atol=1e-5)


def test_the_commands_write_text_ids_as_text(log, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    named = {"buyer": log.user_id.map("customer number {}".format), "sku": log.item_id.map("=SUM({:03})".format)}
    pd.DataFrame(named).to_csv("log.csv", index=False)
    (tmp_path / "users.csv").write_text("age;Buyer\n30;customer number 7\n31;007\n")
    main(["preprocess", "log.csv", "--implicit", "sku", "--per", "buyer"])
    main(["train", "--out", "run", "--max-steps", "30"])
    for out in ("found.csv", "found.csv", "found.parquet"):
        main(["recommend", "run", "users.csv", "--k", "2", "--out", out])
    printed = capsys.readouterr().out
    assert "item-to-item neighbours" in printed and "4 recommendations for 2 users" in printed
    found, stored = pd.read_csv("found.csv", dtype=str), pd.read_parquet("found.parquet")
    assert found.buyer.tolist() == ["customer number 7"] * 2 + ["007"] * 2 and list(found) == list(stored)
    assert (found.sku == "'" + stored.sku).all() and stored.sku.isin(named["sku"]).all()


def test_the_rows_that_a_log_marks_as_not_clicked_never_count(towers, shop, log, tmp_path):
    first, second = lists(dp.recommend(towers, [4], k=2))[4]
    today = pd.DataFrame({"time": "2024-06-01", "user_id": 4, "item_id": [first, second], "clicked": [0, 1]})
    with pytest.warns(dp.PipelineWarning, match="1 rows are left out, since clicked"):
        found = lists(dp.recommend(dp.refresh(towers, today, tmp_path / "fresh", quiet=True), [4]))[4]
    assert first in found and second not in found
    pd.concat([log.assign(clicked="yes")] * 5 + [log.assign(clicked="no")]).to_csv(tmp_path / "sorted.csv", index=False)
    for options, rows in ((ROLES, 15_000), ({"extend": shop}, 15_000), (ROLES | {"ignore": "clicked"}, 18_000)):
        with warnings.catch_warnings(action="ignore"):
            data = dp.preprocess(tmp_path / "sorted.csv", tmp_path / "data", **options, overwrite=True, quiet=True)
        assert sum(data.rows.values()) == rows


def test_a_click_counts_however_a_label_may_be_written(log, tmp_path):
    spellings = np.resize(["1", "+1", "1.0", "1.00e+00", "TRUE", "Yes", "0", "-1", "0.0", "no"], len(log))
    with pytest.warns(dp.PipelineWarning, match="1,200 rows are left out"):
        data = dp.preprocess(log.assign(clicked=spellings), tmp_path / "data", **ROLES, quiet=True)
    assert sum(data.rows.values()) == 1800


def test_its_schema_gives_the_same_dataset(shop, log, tmp_path):
    options = {"schema": shop.path / "schema.toml", "join": {"item_id": ITEMS}, "quiet": True}
    assert dp.preprocess(log, tmp_path / "data", **options).fingerprint == shop.fingerprint
    with pytest.raises(dp.PipelineError, match="an id of its own"):
        dp.preprocess(log, tmp_path / "other", **options, min_count=3)


def test_a_log_in_which_no_row_has_a_history_is_refused(log, tmp_path):
    baskets = log.assign(time=log.groupby("user_id").time.transform("first"))
    with pytest.raises(dp.PipelineError, match="nothing to learn"):
        dp.train(dp.preprocess(baskets, tmp_path / "data", **ROLES, quiet=True), tmp_path / "run", **QUICK)


def test_a_click_model_gets_its_time_its_tables_and_the_items_columns(towers, log, prepare, fit):
    shown = log.rename(columns={"time": "at"}).merge(ITEMS).assign(label=lambda log: log.item_id < 60)
    ages = pd.DataFrame({"user_id": range(300), "age": np.arange(300) % 50 + 0.5})
    ranker = fit(prepare(shown, counters="item_id", event_delay="10m", join={"user_id": ages}))
    older = {"user_id": ages.assign(age=ages.age + 9)}
    for asked, at in ((None, log.time.max() + pd.Timedelta(601, "s")), (log.time[2900], log.time[2900])):
        found = dp.recommend(towers, pd.DataFrame({"user_id": [3], "time": [asked]}), rerank=ranker, join=older)
        expected = ranker.predict(found[["user_id", "item_id"]].merge(ITEMS).assign(at=at), join=older)
        np.testing.assert_allclose(found.score, expected, atol=1e-5)
    stranger = fit(prepare(shown.drop(columns="tags").assign(item_id=shown.item_id.map("sku{}".format))))
    with pytest.warns(dp.PipelineWarning, match="Among the candidates for --rerank.*item_id"):
        dp.recommend(towers, [3], rerank=stranger)


def test_a_log_with_no_negatives_is_pointed_to_implicit(log, tmp_path):
    with pytest.warns(dp.PipelineWarning) as caught:
        dp.preprocess(log.assign(label=1), tmp_path / "ones", quiet=True)
    assert any("--implicit ITEM_COL --per USER_COL" in str(one.message) for one in caught)
    with pytest.raises(dp.PipelineError, match=r"no label column.*--implicit ITEM_COL"):
        dp.preprocess(log, tmp_path / "none", quiet=True)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"per": None}, "Name it with --per"),
        ({}, {"per": "item_id"}, "--per another"),
        ({}, {"implicit": "itme_id"}, "--implicit names.*Did you mean 'item_id'"),
        ({}, {"hash_size": 9}, "an id of its own"),
        ({"label": 1}, {"label": "label"}, "Leave out --label"),
        ({"device": "phone"}, {"categorical": "device"}, "and not device"),
        ({"item_id": lambda log: log.index // 15}, {"ignore": "time"}, "is sorted by item_id"),
        ({"shipped": lambda log: log.time}, {}, "Any of time, shipped could be the time"),
    ],
)
def test_a_log_that_does_not_suit_is_refused(log, tmp_path, columns, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        dp.preprocess(log.assign(**columns), tmp_path / "data", **ROLES | options, quiet=True)


def test_each_kind_of_run_is_refused_where_the_other_is_needed(towers, shop, log, own_data, own_run, tmp_path):
    out = tmp_path / "out"
    for call in (
        lambda: towers.predict(log),
        lambda: dp.predict(towers, log),
        lambda: dp.evaluate(towers.path),
        lambda: dp.export(towers, out),
        lambda: dp.compare(towers, towers),
        lambda: dp.recommend(towers, [1], rerank=towers),
    ):
        with pytest.raises(dp.PipelineError, match="learned from positives alone"):
            call()
    for call, message in (
        (lambda: dp.recommend(own_run, [1]), "preprocessed with --implicit"),
        (lambda: dp.train(own_data, out, model="two-tower"), "does not predict a label"),
        (lambda: dp.train(shop, out, model="deepfm"), "Leave out --model"),
        (lambda: dp.train(shop, out, trials=3), "leave out --trials"),
        (lambda: dp.train(shop, out, ignore="user_id"), "cannot take the column"),
        (lambda: dp.backtest(log, out, **ROLES), "a log of positives has none"),
        (lambda: dp.recommend(towers, [1], rerank=own_run, join={"tags": ITEMS}), "Neither model reads"),
        (lambda: dp.DLRM(shop), "needs an outcome"),
    ):
        with pytest.raises(dp.PipelineError, match=message):
            call()
    assert not out.exists()
