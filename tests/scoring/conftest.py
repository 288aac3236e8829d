import warnings

import pytest

import dlrm_pipeline as dp
from tests.support import SMALL


@pytest.fixture(scope="session")
def shop_files(shared):
    return dp.generate(shared / "serving-shop", shop=True, rows=3000, quiet=True)


@pytest.fixture(scope="session")
def shop_run(shared, shop_files):
    """Side tables, a history that is built from earlier rows, two labels and an amount."""
    with warnings.catch_warnings(action="ignore", category=dp.PipelineWarning):
        data = dp.preprocess(
            shop_files / "events.csv",
            shared / "serving-shop-data",
            join={"user_id": shop_files / "users.csv", "item_id": shop_files / "items.csv"},
            label="click,purchase",
            target="watch_time",
            given="purchase=click",
            history="seen=item_id:4",
            per="user_id",
            split_by="time",
            min_count=1,
            quiet=True,
        )
    return dp.train(data, shared / "serving-shop-run", **SMALL | {"epochs": 1})


@pytest.fixture(scope="session")
def shop_export(shared, shop_run):
    return dp.export(shop_run, shared / "serving-shop-export", quiet=True)
