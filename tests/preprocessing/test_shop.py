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
