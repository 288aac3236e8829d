"""Small seeded jobs whose arrays, loss curves and scores are pinned in expected.json.

A change that is meant to alter results writes that file anew: `python -m tests.golden.jobs`.
"""

import json
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

import dlrm_pipeline as dp
from tests.support import criteo_frame, news

EXPECTED = Path(__file__).with_name("expected.json")
_SCORED_ROWS = 12
_ONE_MODEL = {"trials": 1, "epochs": 2}


def _criteo(folder):
    log = dp.generate(folder / "log.txt", rows=4000, quiet=True)
    return log, {}, criteo_frame(log)


def _news(folder):
    rows = news(4000)
    return rows, {}, rows


def _shop(folder, **options):
    shop = dp.generate(folder / "shop", rows=4000, shop=True, quiet=True)
    tables = {"join": {"user_id": shop / "users.csv", "item_id": shop / "items.csv"}}
    return shop / "events.csv", tables | options, pd.read_csv(shop / "events.csv")


def _join(folder):
    return _shop(folder, label="click", ignore="purchase,watch_time")


def _history(folder):
    return _shop(folder, label="click", ignore="purchase,watch_time", history="clicked=item_id:5", per="user_id")


def _outcomes(folder):
    return _shop(folder, label="click,purchase", target="watch_time", given="purchase=click")


JOBS = {
    "preset": (_criteo, {"preset": "dlrm-kaggle"}),
    "default": (_criteo, {}),
    "default in time": (_news, {}),
    "small tables": (_criteo, _ONE_MODEL | {"qr_above": 600, "narrow": "C1:2", "click_statistics": 4}),
    "join": (_join, _ONE_MODEL),
    "history": (_history, _ONE_MODEL),
    "outcomes": (_outcomes, _ONE_MODEL),
}


def results_of(name, folder):
    make_log, training = JOBS[name]
    log, preprocessing, rows = make_log(folder)
    with warnings.catch_warnings(action="ignore", category=dp.PipelineWarning):
        data = dp.preprocess(log, folder / "data", quiet=True, **preprocessing)
        run = dp.train(data, folder / "run", threads=1, no_report=True, quiet=True, **training)
        requested = run.predict_outcomes(rows.tail(_SCORED_ROWS))
    stored = {key: array[:_SCORED_ROWS] for key, array in data.arrays["test"].items()}
    return {
        "arrays": {
            f"{split}/{key}": zlib.crc32(array.tobytes())
            for split, arrays in data.arrays.items()
            for key, array in arrays.items()
        },
        "training loss": _rounded(run.history.train_loss),
        "validation loss": _rounded(run.history.val_loss),
        "scores of stored rows": _rounded(run.score_outcomes(stored)),
        "scores of a request": _rounded(list(requested.values())),
    }


def _rounded(values):
    return [float(f"{value:.7g}") for value in np.ravel(values)]


if __name__ == "__main__":
    results = {}
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            results[job] = results_of(job, Path(scratch))
    EXPECTED.write_text(json.dumps(results, indent=1) + "\n")
