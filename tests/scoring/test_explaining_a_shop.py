"""explain and importance with side tables, a history and several outcomes."""

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp


@pytest.fixture(scope="module")
def events(shop_files):
    return pd.read_csv(shop_files / "events.csv").tail(300)


def test_joined_columns_and_the_history_have_shares_in_a_run_and_its_export(shop_run, shop_export, shop_files, events):
    rows = events.tail(40)
    shares, exported = (dp.explain(model, rows, background=rows, samples=2) for model in (shop_run, shop_export))
    joined = {name for table in ("users", "items") for name in pd.read_csv(shop_files / f"{table}.csv")}
    assert joined | {"seen"} <= set(shares) and not [name for name in shares if "." in name]
    assert shares.seen.abs().max() > 1e-4
    np.testing.assert_allclose(exported, shares, atol=1e-4)
    assert [name for name in shop_run.importance().index if name.startswith("seen")] == ["seen"]


@pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
def test_the_shares_of_a_calibrated_run_sum_to_its_own_logit(shop_run, events, tmp_path):
    dp.calibrate(shop_run, pd.concat([events, events[events.click == 1]]), tmp_path / "calibrated", quiet=True)
    calibrated, rows = dp.load(tmp_path / "calibrated"), events.tail(5)
    total = dp.explain(calibrated, rows, samples=2).iloc[:, 1:].sum(axis=1)
    np.testing.assert_allclose(1 / (1 + np.exp(-total)), calibrated.predict(rows), atol=1e-5)
    assert np.abs(calibrated.predict(rows) - shop_run.predict(rows)).min() > 0.01
