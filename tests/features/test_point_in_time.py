"""A training row reads only what would have been known when it was scored."""

from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.features.statistics.counting import fit_statistics
from dlrm_pipeline.features.statistics.layer import column_names
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.search.cross_validation import make_folds
from dlrm_pipeline.training.feature import TrainingFeatures
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.step import Step
from tests.released.write_folders import InterruptAfterOneEpoch
from tests.support import SMALL, START, assert_same_weights, news, own_log, visits

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
FIRST_GUESS = {"trials": 1, "quiet": True, "no_report": True}


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    return dp.preprocess(news(6000), tmp_path_factory.mktemp("timed") / "data", quiet=True)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    frame = visits(1500).drop(columns="time")
    return dp.preprocess(frame, tmp_path_factory.mktemp("grouped") / "data", quiet=True)


def as_trained(data, earlier=None, **choices):
    """All training rows, as a step is given them."""
    recipe = choose_recipe(data, choices, None)
    model = mock.Mock(architecture=Architecture.of(recipe, data.encoder), device=torch.device("cpu"))
    plan = mock.Mock(origin_with_other_rows=lambda: earlier and mock.Mock(encoder=earlier))
    batch = to_tensors(data.train[:].arrays, torch.int32)
    for feature in TrainingFeatures(data.schema).of(recipe):
        if change := feature.batch_change(plan, model, data):
            change(batch)
    return batch


def column(data, name, sparse=None):
    slot = next(feature.start for feature in data.schema.features if feature.name == name)
    return np.asarray(data.arrays["train"]["sparse"] if sparse is None else sparse)[:, slot]


def may_read(data):
    """[rows, rows]: whether the first training row may read the second."""
    places = data.arrays["train"]["places"]
    folds = data.folds.numbers(places)
    readable = folds[:, None] > folds if data.folds.is_timed else folds[:, None] != folds
    forbidden = places[:, None] <= places if data.folds.is_timed else places[:, None] == places
    assert not (readable & forbidden).any() and readable.mean() > 0.4
    return readable


@pytest.mark.parametrize("kind", ["timed", "grouped"])
def test_click_statistics_are_those_of_the_rows_that_a_row_may_read(request, kind):
    data = request.getfixturevalue(kind)
    statistics, labels, readable = fit_statistics(data, 4), data.train.labels.astype(float), may_read(data)
    batch = as_trained(data, click_statistics=4, new_ids=())
    found = statistics.train()(batch | {"sparse": batch["sparse"].long()})
    names = [column_names(data.schema)[first] for first, _ in statistics.counts.columns]
    ids, prior = column(data, "item_id"), (readable @ labels + 0.5) / (readable.sum(1) + 1)
    rows, clicks = (same := readable & (ids[:, None] == ids)).sum(1), same @ labels
    expected = np.log((clicks / prior + 4) / ((rows - clicks) / (1 - prior) + 4))
    # About one key in 200 finds no place in the hash table.
    assert np.isclose(found[:, names.index("item_id")], expected, atol=1e-4).mean() > 0.95


@pytest.mark.parametrize("min_count", [1, 4])
def test_an_id_is_new_until_enough_of_its_rows_are_old_enough(timed, min_count):
    ids, places = column(timed, "item_id"), timed.arrays["train"]["places"]
    surely, maybe = (
        ((ids[:, None] == ids) & (places[:, None] > places + age)).sum(1) >= min_count for age in (36000, 0)
    )
    found = as_trained(timed, new_ids=("item_id",), new_id_hours=10.0, min_count=min_count)["sparse"]
    is_known = column(timed, "item_id", found) == ids
    assert (
        is_known[surely].all() and set(column(timed, "item_id", found)[~is_known]) == {1} and not is_known[~maybe].any()
    )
    assert is_known[maybe & ~surely].mean() == pytest.approx(0.5, abs=0.06)
    assert column(timed, "user_id", found).tolist() == column(timed, "user_id").tolist()


def test_an_id_is_new_unless_other_groups_have_it(grouped):
    found, readable = as_trained(grouped, new_ids=("session_id", "user_id"), min_count=2)["sparse"], may_read(grouped)
    ids = column(grouped, "user_id")
    is_known = (readable & (ids[:, None] == ids)).sum(1) >= 2
    assert column(grouped, "user_id", found).tolist() == np.where(is_known, ids, 1).tolist() and is_known.any()
    assert set(column(grouped, "session_id", found)) == {1}


def test_an_id_that_the_earlier_run_learned_is_not_new(timed, prepare):
    later = prepare(news(6000, seed=1).assign(time=lambda rows: rows.time + 30 * 86400), extend=timed)
    ids = column(later, "item_id")
    found = as_trained(later, timed.encoder, new_ids=("item_id",), new_id_hours=1e4, min_count=1)["sparse"]
    is_known = ids < len(timed.encoder.counts("item_id"))
    assert column(later, "item_id", found).tolist() == np.where(is_known, ids, 1).tolist() and is_known.any()


def test_a_later_day_reads_the_earlier_statistics_unless_they_hold_its_own_rows(timed, prepare):
    earlier = fit_statistics(timed, 3)

    def counted_rows(frame):
        later = prepare(frame, extend=timed)
        return fit_statistics(later, 3, earlier).counts.by_fold[-1, :, 0].sum() - later.rows["train"]

    assert counted_rows(news(3000).assign(time=lambda rows: rows.time + 30 * 86400)) == timed.rows["train"]
    assert counted_rows(news(6000)[3000:]) == 0


def test_the_searchs_folds_hold_out_later_rows_or_other_groups(timed, grouped):
    for data in (timed, grouped):
        folds = make_folds(data)
        assert len(folds) == 3
        for train, held_out in (
            (fold.data.arrays["train"], fold.data.val[: fold.held_out_rows].arrays) for fold in folds
        ):
            assert not set(train["places"]) & set(held_out["places"])
            assert data is grouped or train["places"].max() < held_out["places"].min()
            assert set(column(data, "item_id", held_out["sparse"])) <= {1, *column(data, "item_id", train["sparse"])}


def test_the_fused_step_and_a_resumed_run_agree_with_the_plain_step(timed, fit, tmp_path):
    options = {"preset": "dlrm-kaggle", "click_statistics": 5, "new_ids": "item_id", "half_life_hours": 40.0}
    assert_same_weights(*(fit(timed, plain=plain, max_steps=8, **options) for plain in (False, True)), 1e-5)
    with redirect_stdout(InterruptAfterOneEpoch()), pytest.raises(KeyboardInterrupt):
        dp.train(timed, tmp_path / "run", **SMALL | options | {"quiet": False})
    assert_same_weights(
        dp.train(timed, tmp_path / "run", resume=True, quiet=True, no_report=True), fit(timed, **options)
    )


def test_the_first_guess_learns_what_new_items_are_like(timed, tmp_path):
    """In this log an item is clicked most on its first day."""
    run, unaware = (
        dp.train(timed, tmp_path / name, new_ids=own, **FIRST_GUESS) for name, own in (("run", None), ("unaware", ()))
    )
    assert run.options["new_ids"] == ["item_id"] and run.options["new_id_hours"] == pytest.approx(44, abs=5)
    assert run.metrics["test"]["logloss"] < unaware.metrics["test"]["logloss"] - 0.02


def test_rows_with_a_new_id_are_measured_apart(timed, fit, capsys):
    run = fit(timed, quiet=False, no_report=False)
    rows = timed.test[:].arrays
    is_new = (rows["sparse"][:, 2:] == 1).any(1)
    losses = -np.log(np.abs(1 - rows["labels"] - run.probabilities(*timed.test[:][:2])))
    found = dp.evaluate(run, quiet=True)
    for name, own in (("new_ids", is_new), ("known_ids", ~is_new)):
        for metrics in (run.metrics[name], found.by_new_ids[name]):
            assert (metrics["rows"], metrics["logloss"]) == (own.sum(), pytest.approx(losses[own].mean(), abs=1e-5))
    for text in (capsys.readouterr().out, (run.path / "report.html").read_text(), str(found)):
        assert "with a new id" in text and "with no new id" in text


def test_an_unseen_id_scores_as_an_average_one_where_no_training_row_reads_its_row(own_data, fit):
    table = next(iter(fit(own_data).model.embeddings.groups))
    ads = table.local_part(next(one for one in table.tables if one.name == "ad_id"), table.weight).detach()
    counts = own_data.encoder.counts("ad_id")
    np.testing.assert_allclose(ads[1], counts @ ads.numpy() / counts.sum(), atol=1e-6)


def test_recent_rows_weigh_more_and_can_come_last(timed, fit, monkeypatch):
    weights, hours = as_trained(timed, half_life_hours=30.0)["weights"].numpy(), timed.arrays["train"]["places"] / 3600
    np.testing.assert_allclose(weights / weights[0], 2 ** ((hours - hours[0]) / 30), rtol=1e-3)
    call, labels = Step.__call__, []
    monkeypatch.setattr(Step, "__call__", lambda step, batch: labels.append(batch["labels"]) or call(step, batch))
    fit(timed, row_order="time", epochs=1, plain=True, num_workers=1)
    assert torch.cat(labels).tolist() == timed.train.labels[np.argsort(hours, kind="stable")].tolist()


def test_the_search_tries_to_trust_the_past_less(prepare, fit):
    frame = news(6000).assign(user_id=np.arange(6000) % 1500)
    trials = fit(prepare(frame, split="50/40/10"), trials=5, epochs=None, members=1).metrics["train"]["search"][
        "trials"
    ]
    _, weighted, brief, ordered, smaller = (trial["options"] for trial in trials)
    assert weighted["half_life_hours"] > 0 and brief["epochs"] == 1 and ordered["row_order"] == "time"
    assert smaller["leave_out"] == ["user_id"]


@pytest.mark.parametrize("hash_size", [None, 100])
def test_a_column_that_is_left_out_changes_no_score(prepare, fit, hash_size):
    run, rows = (
        fit(prepare(own_log(1000), hash_size=hash_size), leave_out="user_id,price", click_statistics=0),
        own_log(50),
    )
    rows = rows.dropna()
    for model in (dp.load(run.path), run.model):
        scores = dp.predict(model, rows)
        np.testing.assert_allclose(dp.predict(model, rows.assign(user_id=7, price=99.0)), scores, atol=1e-6)
        assert not np.allclose(dp.predict(model, rows.assign(ad_id=3)), scores, atol=1e-4)
    with pytest.raises(dp.PipelineError, match="hashed" if hash_size else "no vectors for user_id"):
        dp.embeddings(run, "user_id")


def test_a_running_count_is_read_as_a_number_and_gets_no_click_statistics(prepare, fit):
    frame = visits(4000, size=1).drop(columns=["time", "session_id"])
    frame["clicks_so_far"] = frame.groupby("item_id").label.cumsum() - frame.label
    data = prepare(frame)
    assert "clicks_so_far" not in fit_statistics(data, 6).describe()
    trials = fit(data, trials=2, members=1).metrics["train"]["search"]["trials"]
    assert [trial["options"]["leave_out"] for trial in trials] == [[], ["clicks_so_far"]]
    assert not prepare(frame.sort_values("price").drop(columns="clicks_so_far")).manifest["cut"]["running_counts"]


def test_stray_times_do_not_stretch_how_long_an_id_is_new(prepare):
    frame = news(3000).assign(time=lambda rows: rows.time.where(rows.index % 300 > 0, START + 10**9))
    assert choose_recipe(prepare(frame, split="90/10/0"), {}, None).new_id_hours == pytest.approx(45, abs=6)


def test_slates_with_a_random_click_teach_nothing(prepare, tmp_path):
    def slates(seed):
        random = np.random.default_rng(seed)
        requests = pd.DataFrame({"time": START + 60 * np.arange(2500), "user_id": random.integers(0, 1500, 2500)})
        clicked = np.eye(4, dtype=int)[random.integers(0, 4, 2500)].ravel()
        return requests.loc[requests.index.repeat(4)].assign(item_id=random.integers(0, 200, 10_000), label=clicked)

    run = dp.train(prepare(slates(0)), tmp_path / "run", click_statistics=8, **FIRST_GUESS)
    assert dp.evaluate(run, slates(1), quiet=True)["normalized_entropy"] < 1.01


def test_a_model_for_ones_own_loop_has_no_statistics_that_its_batches_cannot_keep_honest(timed):
    assert dp.DLRM(timed).part("statistics") is None
    with pytest.warns(dp.PipelineWarning, match="In your own loop, click statistics"):
        assert dp.DLRM(timed, click_statistics=3).part("statistics").counts.last_second is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"new_ids": "C99"}, "cannot take the column 'C99'"),
        ({"new_ids": "C1"}, "cut by time or by groups"),
        ({"half_life_hours": 5}, "need rows that are cut by time"),
        ({"row_order": "time"}, "need rows that are cut by time"),
        ({"leave_out": "I1", "numeric": "log"}, "only with --numeric standard"),
    ],
)
def test_options_that_the_rows_cannot_honour_are_refused(data, fit, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        fit(data, **options)
