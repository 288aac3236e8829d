import numpy as np
import pytest

import dlrm_pipeline as dp
from tests.support import SMALL, own_log

OUTCOMES = {"label": "clicked,bought", "target": "seconds", "given": "bought=clicked"}


def day(rows, seed):
    """`own_log` with more kinds of column, and with a purchase and an amount as further outcomes."""
    frame, random = own_log(rows, seed).drop(columns="w"), np.random.default_rng(seed + 1000)
    return frame.assign(
        age=random.integers(18, 70, rows),
        refunds=np.where(random.random(rows) < 0.9, 0, random.lognormal(2, 1, rows).round(2)),
        mobile=np.where(random.random(rows) < 0.6, "True", "False"),
        is_holiday=np.where(random.random(rows) < 0.2, "yes", "no"),
        weekday=random.choice(["Mon", "Tue", "Wed"], rows),
        bought=frame.clicked * (random.random(rows) < np.where(frame.ad_id < 10, 0.7, 0.2)),
        seconds=(20 + 10 * (frame.ad_id % 3) + random.normal(0, 4, rows)).round(1),
    )


@pytest.fixture(scope="session")
def shop_data(shared):
    return dp.preprocess(day(8000, 0), shared / "gate-data", list="tags:3", quiet=True, **OUTCOMES)


@pytest.fixture(scope="session")
def shop_run(shared, shop_data):
    return dp.train(shop_data, shared / "gate-run", **SMALL | {"epochs": 3})


@pytest.fixture(scope="session")
def today():
    return day(2000, 1)
