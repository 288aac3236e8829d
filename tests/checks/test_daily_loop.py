"""The daily loop: updates, rows that come again, days of news, broken days, unknown cells and `backtest`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import dlrm_pipeline as dp
from tests.checks.conftest import day
from tests.support import SMALL, START, news, own_log, trending

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
AUTO = {"trials": 1, "quiet": True, "no_report": True}


def steady(rows, number):
    """One day of a world that never changes, with more users than a day can teach."""
    random, world = np.random.default_rng(number), np.random.default_rng(99)
    users, items = random.integers(0, 500, rows), random.integers(0, 100, rows)
    logits = world.normal(0, 0.8, 500)[users] + world.normal(0, 0.8, 100)[items] - 1
    seconds = START + number * 86400 + np.sort(random.triangular(0, 60_000, 86_399, rows)).astype(int)
    clicks = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)
    return pd.DataFrame({"time": seconds, "user_id": users, "item_id": items, "label": clicks})


def kinds(data):
    return {finding.kind for finding in data.findings} & {"repeated", "older"}


def test_small_daily_updates_help_and_end_near_training_on_all_days(prepare, tmp_path):
    days, unseen = [steady(3000, number) for number in range(9)], steady(20_000, 9)
    first = run = dp.train(prepare(days[:4], split="100/0/0"), tmp_path / "first", **AUTO)
    for number in range(4, 9):
        run = dp.train(prepare(days[number], extend=run), tmp_path / f"run-{number}", init_from=run, quiet=True)
    whole = dp.train(prepare(days, split="100/0/0"), tmp_path / "whole", **AUTO)
    frozen, updated, at_once = (dp.evaluate(one, unseen, quiet=True)["auc"] for one in (first, run, whole))
    assert updated > frozen + 0.005 and updated > at_once - 0.005


def test_extend_carries_the_options_of_the_cut_unless_they_are_given_anew(prepare):
    options = {"split": "90/10/0", "split_by": "time", "keep": ["item_id"], "keep_negatives": 0.5, "randomize": "none"}
    first = prepare(steady(500, 0), **options)
    assert prepare(steady(500, 1), extend=first).manifest["options"].items() >= options.items()
    anew = prepare(steady(500, 1), extend=first, split="100/0/0", keep="", keep_negatives=1)
    assert anew.rows == {"train": 500, "val": 0, "test": 0} and not anew.options.keep
    assert prepare(steady(500, 1), val=steady(50, 2), extend=first).rows["val"] == 50


@pytest.mark.parametrize("columns", [["time", "user_id", "item_id", "label"], ["user_id", "item_id", "label"]])
def test_a_day_that_comes_again_is_recognised_and_not_counted_twice(columns, prepare):
    days = [steady(2000, number)[columns] for number in range(3)]
    data = prepare(days[1], extend=prepare(days[0], split="100/0/0"))
    again = prepare(days[0].sample(frac=1, random_state=0), extend=data)
    assert not kinds(data) and kinds(again) == {"repeated"}
    np.testing.assert_array_equal(again.encoder.counts("user_id"), data.encoder.counts("user_id"))
    overlapping = prepare(pd.concat([days[1][1000:], days[2]]), extend=data)
    assert any(finding.message.startswith(("3", "2")) for finding in overlapping.findings if finding.kind == "repeated")


def test_rows_that_are_equal_by_chance_are_no_repeat_and_an_older_day_is_warned_of(prepare):
    few_values = [steady(3000, number).drop(columns="time") % 10 for number in range(2)]
    assert not kinds(prepare(few_values[1], extend=prepare(few_values[0])))
    assert kinds(prepare(steady(500, 3), extend=prepare(steady(500, 4)))) == {"older"}


def test_calibrate_leaves_a_model_as_it_was_on_rows_that_it_has_learned(shop_run, today, tmp_path):
    result = dp.calibrate(shop_run, day(8000, 0)[:4000], tmp_path / "calibrated", quiet=True)
    assert result.exit_status == 3 and "NOT CALIBRATED" in repr(result)
    np.testing.assert_allclose(result.predict(today), shop_run.predict(today), atol=1e-6)


def test_cells_that_are_not_known_yet_lower_no_rate(shop_run, tmp_path):
    rows = day(20_000, 5)
    partly = rows.assign(bought=rows.bought.where(np.arange(len(rows)) % 2 == 0))
    whole, half = (dp.evaluate(shop_run, one, quiet=True).metrics["outcomes"]["bought"] for one in (rows, partly))
    assert half["click_rate"] == pytest.approx(whole["click_rate"], rel=0.05)
    assert half["logloss"] == pytest.approx(whole["logloss"], rel=0.05)
    in_parts = dp.evaluate(shop_run, [partly[:100], partly[100:]], quiet=True).metrics["outcomes"]["bought"]
    assert in_parts["logloss"] == pytest.approx(half["logloss"], rel=1e-6)
    calibrated = dp.calibrate(shop_run, partly, tmp_path / "calibrated", quiet=True)
    assert calibrated.predict_outcomes(rows)["bought"].mean() == pytest.approx(rows.bought.mean(), rel=0.05)
    assert dp.check(shop_run, partly, quiet=True).healthy and dp.check(shop_run, rows.drop(columns="bought")).healthy


def with_archive(rows):
    """A twentieth of the rows show one of a few items that last."""
    return rows.assign(item_id=np.where(np.arange(len(rows)) % 20, rows.item_id, 1000 + rows.user_id % 5))


def test_items_that_come_and_go_are_healthy_until_none_is_known(prepare, fit):
    rows = with_archive(news(30_000))
    days = [own for _, own in rows.groupby((rows.time - START) // 86400)]
    run = fit(prepare(days[:4]))
    for today in days[4:]:
        assert "item_id" not in dp.check(run, today, quiet=True).broken
    assert "item_id" in dp.check(run, days[5].assign(item_id="x" + days[5].item_id.astype(str)), quiet=True).broken


@pytest.fixture(scope="module")
def steady_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    data = dp.preprocess([steady(4000, number) for number in range(3)], folder / "data", split="100/0/0", quiet=True)
    return dp.train(data, folder / "run", **AUTO)


BROKEN_DAYS = {
    None: lambda rows: rows,
    "doubled": lambda rows: pd.concat([rows, rows]),
    "stuck": lambda rows: rows.assign(time=rows.time // 86400 * 86400),
    "date": lambda rows: rows.assign(time=rows.time - 365 * 86400),
    "hours": lambda rows: rows.assign(time=rows.time + 12 * 3600),
    "ranking": lambda rows: rows.assign(label=rows.label.to_numpy()[::-1]),
}


@pytest.mark.parametrize("kind", BROKEN_DAYS)
def test_check_catches_a_broken_clock_doubled_rows_and_labels_of_other_rows(kind, steady_run):
    problems = dp.check(steady_run, BROKEN_DAYS[kind](steady(6000, 4)), quiet=True).problems
    assert {problem["kind"] for problem in problems} == {kind} - {None}


def test_a_part_of_a_day_is_healthy_and_so_is_a_log_that_is_written_in_batches(steady_run, prepare, fit):
    for rows in (600, 4000):
        assert dp.check(steady_run, steady(6000, 4)[:rows], quiet=True).healthy
    batches = [steady(1500, day).assign(time=START + day * 86400 + np.arange(1500) // 500) for day in range(6)]
    assert "time" not in dp.check(fit(prepare(batches[:5])), batches[5], quiet=True).broken


def test_predict_warns_of_a_column_that_has_turned_all_zero(own_run):
    with pytest.warns(dp.PipelineWarning, match="Every number is 0 in price"):
        dp.load(own_run.path).predict(own_log(100, seed=1).assign(price=0))


def test_backtest_gives_what_the_loop_gives_by_hand(prepare, fit, tmp_path):
    days = [steady(1500, number) for number in range(4)]
    log = pd.concat(days)
    options = {name: value for name, value in SMALL.items() if name != "no_report"}
    result = dp.backtest(log, tmp_path / "backtest", every="1d", first_periods=2, **options)
    frozen = fit(prepare(days[:2], split="100/0/0"))
    updated = fit(prepare(days[2], extend=frozen), init_from=frozen, epochs=None)
    retrained = fit(prepare(days[:3], split="100/0/0"))
    last = pd.read_csv(result.path / "backtest.csv").query("period == '2025-01-04'").set_index("model").logloss
    for name, run in {"frozen": frozen, "updated": updated, "retrained": retrained}.items():
        assert last[name] == pytest.approx(log_loss(days[3].label, run.predict(days[3])), abs=1e-5)
    assert sorted(path.name for path in result.path.iterdir()) == ["backtest.csv", "backtest.json", "backtest.png"]
    assert [len(axes.lines) for axes in result.plot().axes] == [3, 3, 4] and len(result.periods) == 6


def test_backtest_keeps_counters_fresh_joins_tables_and_reads_a_decimal_comma(tmp_path):
    trending(6000, days=3).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    items = pd.DataFrame({"item_id": range(12), "brand": list("abc") * 4})
    options = {"join": {"item_id": items}, "event_delay": "10m", "history": "seen=item_id:2", "per": "user_id"}
    result = dp.backtest(tmp_path / "log.csv", tmp_path / "backtest", quiet=True, **options)
    assert (result.periods.auc > 0.68).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "30d"}, "leaves none to score"),
        ({"every": "1m"}, "longer --every"),
        ({"ignore": "time"}, "no time column"),
    ],
)
def test_backtest_explains_mistakes(options, message, tmp_path):
    with pytest.raises(dp.PipelineError, match=message):
        dp.backtest(steady(500, 0), tmp_path / "backtest", quiet=True, **options)
    assert not list(tmp_path.iterdir())
