"""preprocess --position: a slot's effect is learned apart from the worth of its items."""

import json

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.scoring.port import Port

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
QUALITY, HUNCH = np.random.default_rng(0).normal(size=(2, 40))
ITEMS = pd.DataFrame({"item_id": range(40)})


def rate(items, slots=1):
    return 1 / (1 + np.exp(0.5 - 0.7 * QUALITY[items] + 1.2 * np.log(slots)))


def ranked_log(rows, skill=0.0, noise=0.4):
    """An old ranker put the items in six slots, by a mix of their quality and of a hunch."""
    random = np.random.default_rng(1)
    items = random.integers(0, 40, rows)
    belief = skill * QUALITY[items] + (1 - skill) * HUNCH[items] + noise * random.normal(size=rows)
    slots = 6 - pd.qcut(belief, 6, labels=False)
    return pd.DataFrame({"item_id": items, "slot": slots, "label": random.random(rows) < rate(items, slots)})


@pytest.mark.parametrize(("skill", "options"), [(0, {"trials": 1}), (0, {"init": "regression"}), (0.8, {"trials": 1})])
def test_scores_follow_the_quality_and_are_those_of_the_slot(prepare, tmp_path, skill, options):
    data = prepare(ranked_log(40_000, skill), position="slot")
    run = dp.train(data, tmp_path / "run", quiet=True, no_report=True, **options)
    top = run.predict(ITEMS)
    assert np.corrcoef(top, rate(ITEMS.item_id))[0, 1] > 0.95
    np.testing.assert_array_equal(run.predict(ITEMS.assign(slot=1)), top)
    for slot in (1, 3, 6):
        assert run.predict(ITEMS.assign(slot=slot)).mean() == pytest.approx(rate(ITEMS.item_id, slot).mean(), abs=0.03)


def test_the_slot_gets_no_credit_for_what_the_old_ranker_knew_of_each_users_taste(prepare, tmp_path):
    random = np.random.default_rng(0)
    users, items = random.integers(0, 20, (2, 40_000))
    liking = QUALITY[users] * HUNCH[items]
    slots = 6 - pd.qcut(liking + 0.5 * random.normal(size=len(users)), 6, labels=False)
    clicks = random.logistic(size=len(users)) < liking - 1.2 * np.log(slots)
    log = pd.DataFrame({"user_id": users, "item_id": items, "slot": slots, "label": clicks})
    run = dp.train(prepare(log, position="slot"), tmp_path / "run", trials=1, quiet=True, no_report=True)
    assert np.corrcoef(run.predict(log.drop(columns="slot")), liking)[0, 1] > 0.8


def test_items_that_never_changed_their_slot_get_no_credit_for_it(prepare, fit):
    log = ranked_log(40_000, noise=0)
    runs = fit(prepare(log, position="slot")), fit(prepare(log, ignore="slot"))
    with_position, without = (np.corrcoef(run.predict(ITEMS), rate(ITEMS.item_id))[0, 1] for run in runs)
    assert with_position > 0.8 and with_position > without + 0.15


def test_every_scorer_takes_rows_with_and_without_it(prepare, fit, tmp_path, recwarn):
    log = ranked_log(3000).assign(vector=[[row % 3, 0.5, row % 2 / 3] for row in range(3000)])
    run = fit(prepare(log, position="slot", vector="vector"), members=2, no_report=False)
    export, rows = dp.export(run, tmp_path / "export", quiet=True), log[:100].drop(columns="label")
    recwarn.clear()
    for given in (rows, rows.drop(columns="slot"), rows.assign(slot=None)):
        given.to_parquet(tmp_path / "rows.parquet")
        expected = run.predict(given if given is rows else rows.assign(slot=1))
        for model in (run, export):
            for form in (given.to_dict("records"), tmp_path / "rows.parquet"):
                np.testing.assert_allclose(model.predict(form), expected, atol=1e-5)
    assert not recwarn.list and run.required_columns == ("item_id", "vector")
    np.testing.assert_array_equal(run.predict(rows.assign(slot=99)), run.predict(rows.assign(slot=6)))
    assert dp.check(run, log[:2000].drop(columns=["slot", "label"])).broken == []
    with pytest.warns(dp.PipelineWarning, match="labelled rows have no slot, so they are taken to be from the top"):
        dp.evaluate(run, log.drop(columns="slot"))
    port = Port(export.path)
    for vector in json.loads((export.path / "test_vectors.json").read_text())["rows"]:
        np.testing.assert_array_equal(port.encode(vector["values"])[0], np.array(vector["dense"], float))


def test_stray_and_unknown_positions_do_not_move_the_top_slot(prepare, fit):
    log = ranked_log(30_000)
    log.loc[log[~log.label].index[:5], "slot"] = 0
    log["slot"] = log.slot.mask((log.slot > 4) & (log.index % 2 == 0))
    run = fit(prepare(log, position="slot"))
    assert run.predict(ITEMS).mean() == pytest.approx(rate(ITEMS.item_id).mean(), rel=0.1)


def test_an_update_can_add_it_and_an_ablation_can_ignore_it(prepare, fit):
    log = ranked_log(20_000)
    first = fit(prepare(log, ignore="slot"))
    data = prepare(log, extend=first, position="slot")
    update = fit(data, init_from=first)
    assert update.predict(ITEMS.assign(slot=6)).mean() < 0.3 * update.predict(ITEMS).mean()
    ablated = fit(data, ignore="slot")
    np.testing.assert_array_equal(ablated.predict(ITEMS.assign(slot=6)), ablated.predict(ITEMS))
    assert ablated.metrics["test"]["calibration"] == pytest.approx(1, abs=0.1)


def test_each_outcome_has_effects_of_its_own(prepare, fit):
    log = ranked_log(20_000)
    log = log.assign(bought=log.label & (np.arange(len(log)) % 2 == 0), seconds=np.exp(QUALITY[log.item_id]) * log.slot)
    run = fit(prepare(log, position="slot", label="label,bought", given="bought=label", target="seconds"), epochs=6)
    top, low = (pd.DataFrame(run.predict_outcomes(ITEMS.assign(slot=slot))).mean() for slot in (1, 4))
    assert (low / top).tolist() == pytest.approx([0.3, 0.3, 4], rel=0.35)


def test_the_order_of_a_slate_is_a_position_only_once_it_was_shown(prepare, fit):
    random = np.random.default_rng(0)
    shown = random.integers(0, 40, (3000, 4))
    clicked = (random.random(shown.shape) < rate(shown, np.arange(1, 5))).astype(int)
    slates = pd.DataFrame({"site": "a", "shown": shown.tolist(), "flags": clicked.tolist()})
    run = fit(prepare(slates, slate="shown:flags", position="slate_position"))
    assert len(set(run.predict(pd.DataFrame({"site": ["a"], "shown": [[7, 7, 7]]})))) == 1
    assert dp.evaluate(run, slates).metrics["calibration"] == pytest.approx(1, abs=0.1)


def test_positions_in_words_are_refused(prepare):
    with pytest.raises(dp.PipelineError, match=r"column slot holds 'top', 'side'. Number the slots"):
        prepare(ranked_log(100).assign(slot=["top", "side"] * 50), position="slot")


def test_the_numbers_keep_their_columns_wherever_the_position_stands(prepare, fit):
    log = ranked_log(2000).assign(price=np.linspace(10, 90, 2000).round(2), fee=lambda log: log.price.map("${}".format))
    items = ITEMS.assign(weight_kg=ITEMS.item_id + 0.25)
    for rows in (log, log.drop(columns="fee")):
        data = prepare(rows, position="slot", join={"item_id": items}, randomize="none")
        expected = rows.merge(items, how="left")[["slot", "price", "weight_kg"]]
        np.testing.assert_allclose(data.train.head(1600)[list(expected)], expected[:1600], rtol=1e-6)
        run, stored = fit(data), data.train[:20]
        np.testing.assert_allclose(run.predict(rows[:20]), run.probabilities(stored[0], stored[1]), atol=1e-6)


def test_labelled_rows_with_empty_positions_are_counted(prepare, fit):
    run = fit(prepare(log := ranked_log(2000), position="slot"))
    with pytest.warns(dp.PipelineWarning, match="2,000 labelled rows have no slot"):
        dp.evaluate(run, log.assign(slot=np.nan))


def test_a_side_table_that_is_joined_on_the_position_is_refused(prepare, fit):
    table = pd.DataFrame({"slot": range(1, 7), "fold": list("aabbcc")})
    with pytest.raises(dp.PipelineError, match="joined on slot"):
        fit(prepare(ranked_log(500), position="slot", join={"slot": table}))


def test_calibrate_needs_the_positions_that_the_labels_were_earned_at(prepare, fit, tmp_path):
    run = fit(prepare(log := ranked_log(20_000), position="slot"))
    for rows in (log.drop(columns="slot"), log.assign(slot=log.slot.mask(log.slot > 4))):
        with pytest.raises(dp.PipelineError, match="of the rows have no slot"):
            dp.calibrate(run, rows, tmp_path / "calibrated")
    calibrated = dp.calibrate(run, log, tmp_path / "calibrated")
    assert calibrated.predict(log).mean() == pytest.approx(log.label.mean(), rel=0.01)
