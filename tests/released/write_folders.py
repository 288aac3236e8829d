"""Write the folders that pin a release: `python -m tests.released.write_folders OUT`, in a checkout of that release.

The rows are generated. `expected.json` holds the release's own scores for `rows.csv`.
"""

import contextlib
import io
import json
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch

import dlrm_pipeline as dp
from tests.support import own_log

SHAPE = {"embedding_dim": 4, "bottom_mlp": "8", "top_mlp": "8"}
TRAINING = SHAPE | {"batch_size": 50, "epochs": 2, "no_report": True}


class InterruptAfterOneEpoch(io.StringIO):
    def write(self, text):
        if text.startswith("epoch 1.00"):
            signal.raise_signal(signal.SIGINT)
        return len(text)


def make_data_path_relative(run, path):
    record = json.loads((run / "run.json").read_text())
    record["data"]["path"] = path
    (run / "run.json").write_text(json.dumps(record, indent=1) + "\n")


def main():
    own_log(1000).to_csv("log.csv", index=False)
    own_log(40, seed=1).assign(user_id=lambda frame: frame.user_id + 10).to_csv("rows.csv", index=False)
    roles = {"weight": "w", "list": "tags:3", "quiet": True}
    dp.preprocess("log.csv", "dataset-vocabulary", keep="site", **roles)
    dp.preprocess("log.csv", "dataset-hashed", hash_size=30, **roles)
    runs = {
        "run-default": ("dataset-vocabulary", {}),
        "run-cross": ("dataset-hashed", {"interaction": "cross", "cross_layers": 2, "cross_rank": 2, "max_ids": 20}),
        "run-quotient-remainder": ("dataset-vocabulary", {"qr_above": 20, "table_optimizer": "adam"}),
    }
    scores = {}
    for name, (data, options) in runs.items():
        scores[name] = dp.train(data, name, quiet=True, **TRAINING | options).predict("rows.csv")
        make_data_path_relative(Path(name), data)
    with contextlib.redirect_stdout(InterruptAfterOneEpoch()), contextlib.suppress(KeyboardInterrupt):
        dp.train("dataset-vocabulary", "run-interrupted", **TRAINING)
    make_data_path_relative(Path("run-interrupted"), "dataset-vocabulary")
    scores["run-interrupted"] = dp.predict("run-interrupted", "rows.csv")
    for name, int8 in (("export-float", False), ("export-int8", True)):
        scores[name] = dp.export("run-default", name, int8=int8, quiet=True).predict("rows.csv")
    safetensors.torch.save_file(dp.load("run-default").model.state_dict(), "state_dict.safetensors")

    log, rows = pd.read_csv("log.csv"), pd.read_csv("rows.csv")
    estimator = dp.DLRMClassifier(embedding_dim=4, epochs=2, train_options={"bottom_mlp": "8", "top_mlp": "8"})
    estimator.fit(log.drop(columns="clicked"), log.clicked.map({0: "no", 1: "yes"}))
    make_data_path_relative(estimator.run_.path, "data")
    Path("classifier.pickle").write_bytes(pickle.dumps(estimator))
    scores["classifier.pickle"] = estimator.predict_proba(rows.drop(columns="clicked"))[:, 1]
    lines = [f" {json.dumps(name)}: {np.round(own.astype(float), 8).tolist()}" for name, own in scores.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
