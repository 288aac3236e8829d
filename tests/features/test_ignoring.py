"""train --ignore: the model reads nothing of a column, and scoring does not ask for it."""

import warnings

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.support import SMALL, assert_same_weights, files_of, own_log, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


def assert_scores_without(run, frame, names, tmp_path):
    """In requests, files, the encoded arrays and an export, with no warning about the columns."""
    expected, without = run.predict(frame), frame.drop(columns=names)
    export = dp.export(run, tmp_path / "export", quiet=True)
    without.to_csv(tmp_path / "without.csv", index=False)
    spoiled = frame.assign(**dict.fromkeys(names, "not a value"))
    spoiled.to_parquet(tmp_path / "spoiled.parquet")
    for model in (run, export):
        assert not set(names) & set(model.required_columns)
        for rows in (
            without,
            without.to_dict("records"),
            tmp_path / "without.csv",
            spoiled,
            tmp_path / "spoiled.parquet",
        ):
            with warnings.catch_warnings(record=True, action="always") as caught:
                np.testing.assert_allclose(model.predict(rows), expected, atol=1e-5)
            assert not [one.message for one in caught if any(name in str(one.message) for name in names)]
    return export


@pytest.mark.parametrize("options", [{"click_statistics": 3}, {"preset": "dlrm-kaggle", "plain": True}])
def test_a_column_of_each_role_is_not_read(own_data, fit, tmp_path, options):
    names = ["price", "tags", "site", "when"]
    run, frame = fit(own_data, ignore=names, **options), own_log(300, seed=1)
    export = assert_scores_without(run, frame, names, tmp_path)
    dense, sparse, _ = own_data.test[:]
    assert np.ptp(dense[~np.isnan(dense)]) > 1 and (run.importance()[["price", "tags", "site", "when.hour"]] == 0).all()
    np.testing.assert_allclose(export.probabilities(dense, sparse), run.probabilities(dense, sparse), atol=1e-5)
    for model in (run, export):
        assert dp.evaluate(model, data=own_data).metrics["auc"] == pytest.approx(run.metrics["test"]["auc"], abs=1e-3)
    assert dp.evaluate(run, frame.drop(columns=names)).metrics == dp.evaluate(run, frame).metrics
    assert dp.check(run, frame.drop(columns=names)).healthy


@pytest.mark.parametrize("options", [{}, {"click_statistics": 3}, {"init": "regression"}])
def test_training_does_not_depend_on_an_ignored_column(prepare, tmp_path, options):
    """Not even through the first guess, the click statistics or their folds. The column gives the label away."""
    frame, runs = own_log(2000).drop(columns=["when", "w"]), []
    for leak in (frame.clicked + 0.5, np.where(frame.clicked, np.nan, 0.25)):
        data = prepare(frame.assign(leak=leak), label="clicked", dense="leak")
        runs.append(
            dp.train(data, data.path.parent / "run", ignore="leak", trials=1, quiet=True, no_report=True, **options)
        )
    assert_same_weights(*runs)
    assert runs[0].metrics["test"]["auc"] < 0.9


def test_the_fused_step_agrees_with_torch(own_data, fit):
    options = {"ignore": "price,ad_id", "click_statistics": 2, "max_steps": 6, "optimizer": "sgd"}
    assert_same_weights(fit(own_data, **options), fit(own_data, plain=True, **options), 1e-4)


@pytest.mark.parametrize("name", ["user_id", "time"])
def test_counters_and_histories_go_with_the_columns_that_they_are_made_from(prepare, fit, tmp_path, capsys, name):
    options = {"counters": "user_id,item_id", "event_delay": "1m", "history": "seen=item_id:3", "per": "user_id"}
    run = fit(prepare(frame := trending(3000), **options), ignore=name, quiet=False)
    assert f"Ignoring {name}, and therefore " in capsys.readouterr().out
    importance = run.importance()
    assert importance["counts(user_id)"] == importance["seen"] == 0
    assert (importance["counts(item_id)"] == 0) == (name == "time")
    assert_scores_without(run, frame[-200:], [name], tmp_path)


def test_side_tables_are_joined_and_shipped_only_for_what_is_read(prepare, fit, tmp_path):
    shop = dp.generate(tmp_path / "shop", shop=True, rows=2000, quiet=True)
    users, items = (pd.read_csv(shop / f"{name}.csv") for name in ("users", "items"))
    join = {"user_id": users.assign(email="secret" + users.index.astype(str)), "item_id": items.assign(maker="secret")}
    data = prepare(
        shop / "events.csv",
        join=join,
        label="click",
        categorical="email",
        history="seen=item_id:3",
        per="user_id",
        ignore="purchase,watch_time",
        min_count=1,
    )
    frame = pd.read_csv(shop / "events.csv")[-100:]
    run = fit(data, ignore=["email", "maker"])
    export = assert_scores_without(run, frame.assign(email="", maker=""), ["email", "maker"], tmp_path)
    assert any(b"secret" in content for content in files_of(run.path).values())
    assert not any(b"secret" in content for content in files_of(export.path).values())
    assert "email" not in pd.read_parquet(export.path / "encoder/join-0.parquet")

    (tmp_path / "second").mkdir()
    assert_scores_without(fit(data, ignore=[*users, "email"]), frame, ["user_id"], tmp_path / "second")
    keyed = fit(data, ignore="user_id", max_steps=1)
    for rows in (frame.drop(columns="user_id"), frame.drop(columns="user_id").to_dict("records")):
        with pytest.raises(dp.PipelineError, match="user_id"):
            keyed.predict(rows)


def test_the_linear_baseline_and_an_update_ignore_it_too(prepare, fit, tmp_path):
    data = prepare(own_log(400))
    run = dp.train(data, tmp_path / "run", ignore="price", quiet=True, no_report=True)
    trials = [trial["options"] for trial in run.metrics["train"]["search"]["trials"]]
    assert trials[-1]["init"] == "regression" and all(one["ignore"] == ["price"] for one in trials)
    update = dp.train(prepare(own_log(400, 1), extend=run), tmp_path / "update", init_from=run, quiet=True)
    assert "price" not in update.required_columns and update.importance()["price"] == 0


def test_wrong_names_are_refused(own_data, tmp_path):
    for names, message in (
        ("prize", "Did you mean 'price'"),
        ("when,user_id,ad_id,site,price,tags", "leaves no column"),
    ):
        with pytest.raises(dp.PipelineError, match=message):
            dp.train(own_data, tmp_path / "run", ignore=names, **SMALL)


def test_a_history_whose_attribute_is_ignored_is_not_taken_for_empty(prepare, fit):
    frame = own_log(1000)
    ads = pd.DataFrame({"ad_id": frame.ad_id.unique()}).assign(brand=lambda ads: [f"b{n % 3}" for n in ads.index])
    run = fit(prepare(frame, join={"ad_id": ads}, history="seen=ad_id:5", per="user_id"), ignore="brand")
    with warnings.catch_warnings(record=True, action="always") as caught:
        run.predict(frame.assign(when=frame.when.max()))
    assert not [one.message for one in caught if "no value in" in str(one.message)]
