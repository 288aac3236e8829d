"""LightGBM, CatBoost and Vowpal Wabbit with their default settings, on a folder of train.csv, val.csv and test.csv.

As a script it takes a learner, the folder, the label, the time column or "", and the numeric columns. It prints its
progress and its result in the words that train.py uses.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

SPLITS = ("train", "val", "test")
_PATIENCE = 50
Split = tuple[pd.DataFrame, pd.Series]


def read_splits(folder: Path, label: str, time: str, numeric: Sequence[str]) -> list[Split]:
    """Every column that is not numeric is a category, a list as a whole. A time gives its hour and weekday, as ours."""
    names = [name for name in pd.read_csv(folder / "train.csv", nrows=0) if name != label]
    text, blanks = {name: str for name in names if name not in numeric}, {name: [""] for name in numeric}
    tables = [
        pd.read_csv(folder / f"{split}.csv", dtype=text, keep_default_na=False, na_values=blanks) for split in SPLITS
    ]
    for table in tables if time else ():
        moments = pd.to_datetime(table.pop(time)).dt
        table[f"{time}.hour"], table[f"{time}.weekday"] = moments.hour.astype(str), moments.weekday.astype(str)
    return [(table.drop(columns=label), table[label]) for table in tables]


def _say_validation(auc: float) -> None:
    print(f"validation AUC {auc:.4f}", flush=True)


def lightgbm(splits: list[Split], numeric: Sequence[str]) -> Any:
    import lightgbm

    known = {name: splits[0][0][name].astype("category").cat.categories for name in splits[0][0] if name not in numeric}
    train, val, test = (
        (rows.assign(**{name: rows[name].astype("category").cat.set_categories(known[name]) for name in known}), labels)
        for rows, labels in splits
    )
    settings, stop = {"objective": "binary", "verbose": -1}, lightgbm.early_stopping(_PATIENCE, verbose=False)
    training = lightgbm.Dataset(*train)
    model = lightgbm.train(settings, training, 3000, [lightgbm.Dataset(*val, reference=training)], callbacks=[stop])
    _say_validation(roc_auc_score(val[1], model.predict(val[0])))
    return model.predict(test[0])


def catboost(splits: list[Split], numeric: Sequence[str]) -> Any:
    from catboost import CatBoostClassifier

    class Progress:
        def after_iteration(self, progress: Any) -> bool:
            _say_validation(progress.metrics["validation"]["AUC"][-1])
            return True

    train, val, test = splits
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else -1
    model = CatBoostClassifier(verbose=False, allow_writing_files=False, thread_count=cores, custom_metric="AUC")
    categories = [name for name in train[0] if name not in numeric]
    model.fit(*train, cat_features=categories, eval_set=val, early_stopping_rounds=_PATIENCE, callbacks=[Progress()])
    return model.predict_proba(test[0])[:, 1]


def vowpal_wabbit(splits: list[Split], numeric: Sequence[str]) -> Any:
    """One pass of logistic regression on 2**24 weights, with the asinh of each number."""
    import vowpalwabbit

    def run(split: Split, folder: str, *flags: str) -> None:
        rows, lines = split[0], (2 * split[1] - 1).astype(str) + " |"
        for number, name in enumerate(rows):
            if name in numeric:
                lines += f" n{number}:" + np.arcsinh(rows[name].fillna(0)).round(4).astype(str)
            else:
                lines += f" c{number}=" + rows[name].str.replace(r"[\s:|]", "_", regex=True)
        Path(folder, "rows").write_text("\n".join(lines) + "\n")
        arguments = ["--quiet", "--loss_function", "logistic", "--data", f"{folder}/rows", *flags]
        vowpalwabbit.Workspace(arg_list=arguments).finish()

    def predict(split: Split, folder: str) -> Any:
        run(split, folder, "--testonly", "-i", f"{folder}/model", "--predictions", f"{folder}/scores")
        return np.loadtxt(f"{folder}/scores")

    train, val, test = splits
    with tempfile.TemporaryDirectory() as folder:
        run(train, folder, "--link", "logistic", "-b", "24", "-f", f"{folder}/model")
        _say_validation(roc_auc_score(val[1], predict(val, folder)))
        return predict(test, folder)


LEARNERS = {"lightgbm": lightgbm, "catboost": catboost, "vowpal-wabbit": vowpal_wabbit}

if __name__ == "__main__":
    learner, folder, label, time, *numeric = sys.argv[1:]
    splits = read_splits(Path(folder), label, time, numeric)
    labels, scores = splits[2][1], LEARNERS[learner](splits, numeric)
    print(
        f"Test, {len(labels):,} rows: AUC {roc_auc_score(labels, scores):.4f}, log loss {log_loss(labels, scores):.4f}"
    )
