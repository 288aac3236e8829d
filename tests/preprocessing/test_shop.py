import pandas as pd
import pytest

import dlrm_pipeline as dp
from tests.support import files_of


def test_a_shops_days_share_their_users_and_add_items(tmp_path):
    days = [dp.generate(tmp_path / str(day), shop=True, rows=3000, day=day, seed=day, quiet=True) for day in (0, 1)]
    users, items, events = ([pd.read_csv(day / f"{name}.csv") for day in days] for name in ("users", "items", "events"))
    assert users[0].equals(users[1]) and items[0].equals(items[1][:-10]) and events[0].time.max() < events[1].time.min()
    joined = events[1].merge(users[1], validate="many_to_one").merge(items[1], validate="many_to_one")
    assert len(joined) == 3000 and 0 < joined.purchase.sum() < joined.click.sum()
    assert (joined.purchase <= joined.click).all() and ((joined.watch_time > 0) == joined.click).all()


def test_a_shop_replaces_files_only_when_told_to(tmp_path):
    (tmp_path / "items.csv").write_text("mine")
    with pytest.raises(dp.PipelineError, match="--overwrite"):
        dp.generate(tmp_path, shop=True, rows=10)
    assert files_of(tmp_path) == {"items.csv": b"mine"}
    assert len(files_of(dp.generate(tmp_path, shop=True, rows=10, overwrite=True, quiet=True))) == 3


def test_a_model_of_one_day_stays_calibrated_on_the_next_weekday(prepare, fit, tmp_path):
    monday, tuesday = (dp.generate(tmp_path / f"d{n}", shop=True, rows=12_000, day=n, quiet=True) for n in (0, 1))
    data = prepare(monday / "events.csv", label="click", ignore="purchase,watch_time", split_by="random")
    run, rows = fit(data, click_statistics=5), pd.read_csv(tuesday / "events.csv")[::4]
    as_monday = rows.assign(time=rows.time.str.replace("01-07", "01-06"))
    assert run.predict(rows).mean() == pytest.approx(run.predict(as_monday).mean(), rel=0.02)
