"""--init-from after --extend has reused ids or added columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import dlrm_pipeline as dp
from dlrm_pipeline.loading.collate import to_tensors
from tests.support import MODELS, checkpoint, own_log, small_options

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
STILL = {"max_steps": 1, "learning_rate": 1e-12, "table_learning_rate": 1e-12}


def ads(names, clicked=(), rows=600):
    """Two ads never change, and `names` are those of the day. Only the `clicked` ones get clicks."""
    ad = np.resize(["always", "never"] * 2 + names, rows)
    return pd.DataFrame({"ad_id": ad, "slot_id": np.arange(rows) % 7, "label": np.isin(ad, ["always", *clicked]) + 0})


def test_a_reused_row_starts_fresh_and_an_older_run_refuses_it(prepare, fit):
    first = prepare(ads(["old", "older"], clicked=["old", "older"]), min_count=1)
    old_run = fit(first, click_statistics=3, batch_size=32)
    freed = prepare(ads([]), extend=old_run, forget_after=1)
    assert freed.encoder.table_sizes[0] == 4 and dp.evaluate(old_run, data=freed)["auc"] == 1
    # Two days later, "new" has the row of an ad that was always clicked. The one step trains on other rows.
    today = pd.concat([ads([]), ads(["new"], rows=50)])
    reused = prepare(today, extend=freed, forget_after=1, split="100/0/0", randomize="none")
    run = fit(reused, init_from=old_run, batch_size=32, **STILL)
    (before, after) = (load_file(one.path / checkpoint(one.path) / "table-0.safetensors") for one in (old_run, run))
    assert len(after["ad_id/weight"]) == 5 and before["ad_id/squares"][4] > 1
    np.testing.assert_array_equal(after["ad_id/weight"][4], before["ad_id/weight"][1])
    assert (after["ad_id/squares"][4], after["ad_id/last_used"][4]) == (1, 0)
    assert (after["ad_id/squares"][2:4] > 1).all()

    counts = run.model.statistics.counts
    with_new = [
        entry
        for entry, key in enumerate(counts.keys.tolist())
        if (0, 4) in zip(counts.columns[key >> 56], divmod(key % 2**56, 2**28), strict=True)
    ]
    assert counts.by_fold[with_new].sum((0, 1)).tolist() == [10, 0]
    with pytest.raises(dp.PipelineError, match="--forget-after has since given 1 ids of column ad_id"):
        dp.evaluate(old_run, data=reused, split="val")
    with pytest.raises(dp.PipelineError, match="unrelated"):
        fit(first, init_from=run)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The second day adds a column of each kind, before and after the earlier ones."""
    folder, log = tmp_path_factory.mktemp("days"), own_log(1500)
    log.insert(0, "age", np.arange(len(log)) % 9)
    log["look"] = [f"[{row % 3}, {row % 5}]" for row in range(len(log))]
    first = dp.preprocess(log.drop(columns=["look", "tags"]), folder / "1", ignore="age,site,w", quiet=True)
    added = {"dense": "age", "categorical": "site", "list": "tags:3", "vector": "look"}
    return log, first, dp.preprocess(log, folder / "2", extend=first, quiet=True, **added)


VARIANTS = [
    {"interaction": "dot", "numeric_values": 20, "click_statistics": 4},
    {"interaction": "cross", "qr_above": 5, "table_optimizer": "adam"},
    {"interaction": "dot+concat", "batch_norm": True, "narrow": "user_id:2", "members": 2},
]


@pytest.mark.parametrize("options", [{"model": model} for model in MODELS] + VARIANTS, ids=str)
def test_with_added_columns_a_model_starts_at_the_older_scores(days, fit, options):
    log, first, second = days
    options = (
        small_options(options.get("model", "dlrm"))
        | {"click_statistics": 0, "learning_rate": 0.03, "epochs": 3}
        | options
    )
    old = fit(first, **options)
    new = fit(second, init_from=old, **STILL, top_mlp=None)
    expected, found = old.predict(log), new.predict(log)
    is_exact = options["model"] != "autoint" and not options["click_statistics"] and "batch_norm" not in options
    assert np.abs(found - expected).mean() < (0.001 if is_exact else 0.3) * expected.std()


def test_added_columns_are_learned(days, fit):
    log, first, second = days
    old = fit(first, click_statistics=0, learning_rate=0.03)
    new = fit(second, init_from=old, epochs=4, batch_size=64)
    assert new.metrics["test"]["auc"] > old.metrics["test"]["auc"] + 0.04
    for column, other in {"age": 3, "site": "news", "look": "[0, 0]"}.items():
        assert not np.allclose(new.predict(log.assign(**{column: other})), new.predict(log))
    with pytest.raises(dp.PipelineError, match="columns differ"):
        dp.evaluate(old, data=second)


def test_a_first_numeric_column_and_a_history_can_be_added(prepare, fit):
    log = own_log(900)[["user_id", "ad_id", "price", "clicked"]].assign(seen="1|2|3")
    old = fit(first := prepare(log, ignore="price,seen"), click_statistics=0, interaction="concat", learning_rate=0.01)
    second = prepare(log, extend=first, dense="price", history="seen=ad_id:3")
    np.testing.assert_allclose(fit(second, init_from=old, **STILL).predict(log), old.predict(log), atol=0.01)


def test_other_outcomes_and_custom_interactions_are_refused(days, prepare, fit):
    log, first, second = days
    old = fit(first, interaction=torch.nn.Flatten(1), max_steps=1)
    with pytest.raises(dp.PipelineError, match="custom interaction cannot"):
        fit(second, init_from=old, interaction=torch.nn.Flatten(1))
    amounts = prepare(log.drop(columns=["look", "tags"]), target="w", ignore="age,site,clicked")
    with pytest.raises(dp.PipelineError, match="other outcomes"):
        fit(amounts, init_from=old)


def test_rows_keep_their_folds_when_columns_are_added(days, fit):
    _, first, second = days
    old = fit(first, click_statistics=3, max_steps=1)
    new = fit(second, init_from=old, max_steps=1)
    codes = [run.model.statistics.codes for run in (old, new)]
    folds = [one.folds(one(to_tensors(data.train[:].arrays))) for one, data in zip(codes, days[1:], strict=True)]
    assert torch.equal(*folds) and len(folds[0].unique()) == 8


def test_new_values_of_a_frozen_table_are_warned_of(prepare, fit):
    old = fit(first := prepare(ads(["old"])), max_steps=1)
    with pytest.warns(dp.PipelineWarning, match="frozen, so its 1 new values"):
        fit(prepare(ads(["new"]), extend=first), init_from=old, freeze="ad_id", max_steps=1)
