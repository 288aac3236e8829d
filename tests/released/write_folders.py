"""Write the folders that pin a release: `python -m tests.released.write_folders OUT`, in a checkout of that release.

This writes `version_2`. The rows are generated. `expected.json` holds the release's own scores for `rows.csv`.
"""

import contextlib
import io
import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch

import dlrm_pipeline as dp
from dlrm_pipeline.storage.folder import marker_checksum

SHAPE = {"embedding_dim": 4, "bottom_mlp": "8", "top_mlp": "8"}
# Large starting weights and little decay make the scores differ from row to row, so that a misread weight shows.
TRAINING = SHAPE | {
    "batch_size": 20, "epochs": 2, "init": "reference", "learning_rate": 0.02, "weight_decay": 0.01, "table_l2": 0.001,
    "numeric_buckets": 4, "validations_per_epoch": 1, "trials": 1, "no_report": True,
}  # fmt: skip
# A run with one validation has one snapshot, which keeps it small.
BRIEF = TRAINING | {"epochs": 1}
STATISTICS = TRAINING | {"click_statistics": 5, "numeric_values": 3}
SEARCH = STATISTICS | {"trials": 3, "members": 2}


class InterruptAfterOneEpoch(io.StringIO):
    line = "epoch 1.00"

    def write(self, text):
        if text.startswith(self.line):
            signal.raise_signal(signal.SIGINT)
        return len(text)


class InterruptAfterTwoTrials(InterruptAfterOneEpoch):
    line = "trial 2:"


def events(rows, day):
    """Each day three users and three items give way to new ones, and a few users come only once."""
    random = np.random.default_rng(day)
    user, item = random.integers(0, 20, rows) + 3 * day, random.integers(0, 12, rows) + 3 * day
    user = np.where(random.random(rows) < 0.05, random.integers(100, 1000, rows), user)
    bid = random.choice([0, 0, 0.5, 1, 2.5, 4, 12], rows)
    rate = 0.15 + 0.4 * ((user + item) % 2) + 0.2 * (item % 3 == 0) + 0.01 * bid
    click, impressions = random.random(rows) < rate, random.integers(3, 9, rows)
    seconds = day * 86400 + np.sort(random.integers(0, 86400, rows))
    return pd.DataFrame(
        {
            "time": (pd.Timestamp("2024-03-04") + pd.to_timedelta(seconds, "s")).astype(str),
            "user_id": user,
            "item_id": [f"article-{number:02}" for number in item],
            "device": random.choice(["phone", "télé", "?"], rows),
            "bid": np.where(random.random(rows) < 0.1, np.nan, bid),
            "click": click.astype(int),
            "purchase": np.where(random.random(rows) < 0.05, np.nan, click & (random.random(rows) < 0.4)),
            "watch_time": (click * random.lognormal(1, 0.8, rows)).round(1),
            "clicks": random.binomial(impressions, rate),
            "impressions": impressions,
        }
    )


def write_inputs():
    random, counted = np.random.default_rng(0), ["clicks", "impressions"]
    items = {
        "item_id": [f"article-{number:02}" for number in range(20)],
        "tags": random.choice(["eco|sale", "sale", "gift|eco", ""], 20),
        "title": random.choice(["Red Hat", "red shoes", "Hat, blue"], 20),
        "price": [f"${price:.2f}" for price in random.lognormal(2, 1, 20)],
        "picture": [str(vector) for vector in random.normal(size=(20, 2)).round(2).tolist()],
    }
    pd.DataFrame(items).to_csv("items.csv", index=False)
    for day, rows in enumerate((160, 80, 100)):
        events(rows, day).drop(columns=counted).to_csv(f"day-{day}.csv", index=False)
    for day, rows in enumerate((200, 50)):
        events(rows, day)[["user_id", "item_id", "device", "bid", *counted]].to_csv(f"counts-{day}.csv", index=False)
    # Every second row brings its own history, and the others get the saved one.
    rows = events(24, 1).drop(columns=["click", "purchase", "watch_time", *counted])
    rows.assign(seen=["article-04|article-99|article-07", ""] * 12).to_csv("rows.csv", index=False)


def write_datasets():
    dp.preprocess(
        "day-0.csv", "dataset-shop", label="click,purchase", given="purchase=click", target="watch_time",
        join="items.csv:item_id", history="seen=item_id:3", per="user_id", time="time", list="tags:2", text="title:2",
        vector="picture", dense="bid,price", missing="device=?", keep="device", min_count=2, split_by="time",
        quiet=True,
    )  # fmt: skip
    dp.preprocess(
        "day-1.csv", "dataset-extended", extend="dataset-shop", forget_after=1, min_count=2, split_by="time", quiet=True
    )
    dp.preprocess(
        "counts-0.csv", "dataset-counts", label="clicks", impressions="impressions", split="60/20/20", split_by="order",
        min_count=2, quiet=True,
    )  # fmt: skip


def write_runs():
    runs = {
        "run-unbroken": ("dataset-counts", STATISTICS),
        "run-search": ("dataset-counts", SEARCH),
        "run-shop": ("dataset-shop", STATISTICS | {"task_weights": "1,2,0.5", "narrow": "user_id:2"}),
        "run-continued": ("dataset-extended", BRIEF | {"init_from": "run-shop"}),
        "run-mmoe": ("dataset-extended", BRIEF | {"model": "mmoe", "experts": 2, "click_statistics": 0}),
    }
    for name, (data, options) in runs.items():
        dp.train(data, name, quiet=True, **options)
    dp.calibrate("run-continued", "day-2.csv", out="run-calibrated", quiet=True)
    for name, output, options in (
        ("run-interrupted", InterruptAfterOneEpoch(), STATISTICS),
        ("run-search-interrupted", InterruptAfterTwoTrials(), SEARCH),
    ):
        with contextlib.redirect_stdout(output), contextlib.suppress(KeyboardInterrupt):
            dp.train("dataset-counts", name, **options)
        assert not dp.load(name).metrics
    dp.export("run-calibrated", "export-calibrated", quiet=True)
    dp.export("run-search", "export-search-int8", int8=True, quiet=True)
    safetensors.torch.save_file(dp.load("run-shop").model.state_dict(), "state_dict.safetensors")


def make_paths_relative(marker, folder):
    record = json.loads(marker.read_text().replace(f"{folder.resolve()}/", ""))
    marker.write_text(json.dumps(record | {"checksum": marker_checksum(record)}, indent=1) + "\n")


def write_estimator():
    log, rows = pd.read_csv("day-0.csv"), pd.read_csv("rows.csv")
    columns, options = ["user_id", "item_id", "bid"], BRIEF | {"click_statistics": 4}
    estimator = dp.DLRMClassifier(trials=1, train_options=options)
    estimator.fit(log[columns], log.click.map({0: "no", 1: "yes"}))
    make_paths_relative(estimator.run_.path / "run.json", estimator.run_.path.parent)
    Path("classifier.pickle").write_bytes(pickle.dumps(estimator))
    return {"probability": estimator.predict_proba(rows[columns])[:, 1]}


def main():
    write_inputs()
    write_datasets()
    write_runs()
    for marker in Path().rglob("run.json"):
        make_paths_relative(marker, Path())
    models = sorted([*Path().glob("run-*"), *Path().glob("export-*")])
    scores = {path.name: dp.load(path).predict_outcomes("rows.csv") for path in models}
    # Their scores are enough: run-calibrated has the weights of one, and run-interrupted leads to those of the other.
    shutil.rmtree("run-continued")
    shutil.rmtree("run-unbroken")
    scores["classifier.pickle"] = write_estimator()
    lines = [
        f" {json.dumps(name)}: {json.dumps(found, default=lambda own: own.astype(float).round(8).tolist())}"
        for name, found in scores.items()
    ]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
