import numpy as np
import pytest

import dlrm_pipeline as dp
from tests.support import SMALL, own_log


def funnel_log(rows, seed=0):
    """A purchase follows a click and depends on the site. The seconds depend on the price, and some are unknown."""
    frame, random = own_log(rows, seed), np.random.default_rng(seed + 1)
    bought = frame.clicked * (random.random(rows) < np.where(frame.site == "news", 0.8, 0.1))
    seconds = 30 + 10 * np.log1p(frame.price.fillna(1)) + random.normal(0, 2, rows)
    return frame.assign(bought=bought, seconds=seconds.where(random.random(rows) < 0.9).round(1))


@pytest.fixture(scope="session")
def funnel_rows():
    return funnel_log(400, seed=5)


@pytest.fixture(scope="session")
def funnel_run(shared):
    roles = {"label": "clicked,bought", "target": "seconds", "given": "bought=clicked", "weight": "w", "list": "tags:3"}
    data = dp.preprocess(funnel_log(4000), shared / "funnel", **roles, keep="user_id", quiet=True)
    return dp.train(
        data,
        shared / "funnel-run",
        **SMALL | {"no_report": False, "epochs": 3, "weight_decay": 0, "table_l2": 0.003, "learning_rate": 0.02},
    )
