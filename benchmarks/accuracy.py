"""Test AUC and log loss with no tuning by hand, beside LightGBM and CatBoost, on a folder of data sets.

Each set is a folder with train.csv, val.csv and test.csv, whose label column `preprocess` can find by its name.
"""

import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import dlrm_pipeline as dp
from benchmarks.measure import parser, run_process, script, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.preprocessing.executor import available_cores
from dlrm_pipeline.schema import Schema

SPLITS = ("train", "val", "test")
CONTENDERS = ("default", "first-guess", "lightgbm", "catboost")
_PATIENCE = 50


class Result(NamedTuple):
    auc: float
    logloss: float
    seconds: float
    cpu_seconds: float


def timed(job: Callable[[], tuple[float, float]]) -> Result:
    def cpu_seconds() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    started, cpu_started = time.perf_counter(), cpu_seconds()
    return Result(*job(), time.perf_counter() - started, cpu_seconds() - cpu_started)


def preprocess(folder: Path, scratch: Path) -> None:
    held_out = "--val", folder / "val.csv", "--test", folder / "test.csv"
    run_process(script("preprocess", folder / "train.csv", *held_out, "--out", scratch / "data", "--overwrite"))


def ours(folder: Path, scratch: Path, *flags: object) -> tuple[float, float]:
    """The whole job, as two processes."""
    preprocess(folder, scratch)
    run_process(script("train", "--data", scratch / "data", "--out", scratch / "run", "--overwrite", *flags))
    test = dp.load(scratch / "run").metrics["test"]
    return test["auc"], test["logloss"]


def frames(folder: Path, schema: Schema, numeric: list[str]) -> list[tuple[pd.DataFrame, pd.Series]]:
    """Every column that is not numeric is a category, a list as a whole."""
    names = [column.name for column in schema.inputs]
    text = {name: str for name in names if name not in numeric}
    blanks = {name: [""] for name in numeric}
    tables = [
        pd.read_csv(folder / f"{split}.csv", dtype=text, keep_default_na=False, na_values=blanks) for split in SPLITS
    ]
    return [(table[names], table[schema.label.name]) for table in tables]


def lightgbm(folder: Path, schema: Schema, numeric: list[str]) -> tuple[float, float]:
    import lightgbm

    splits = frames(folder, schema, numeric)
    categories = {name: splits[0][0][name].astype("category").dtype for name in splits[0][0] if name not in numeric}
    train, val, test = (
        (
            rows.assign(
                **{
                    name: rows[name].astype("category").cat.set_categories(kind.categories)
                    for name, kind in categories.items()
                }
            ),
            labels,
        )
        for rows, labels in splits
    )
    settings, stop = {"objective": "binary", "verbose": -1}, lightgbm.early_stopping(_PATIENCE, verbose=False)
    training = lightgbm.Dataset(*train)
    model = lightgbm.train(settings, training, 3000, [lightgbm.Dataset(*val, reference=training)], callbacks=[stop])
    return scores(test[1], model.predict(test[0]))


def catboost(folder: Path, schema: Schema, numeric: list[str]) -> tuple[float, float]:
    from catboost import CatBoostClassifier

    train, val, test = frames(folder, schema, numeric)
    model = CatBoostClassifier(verbose=False, allow_writing_files=False, thread_count=available_cores())
    categories = [name for name in train[0] if name not in numeric]
    model.fit(*train, cat_features=categories, eval_set=val, early_stopping_rounds=_PATIENCE)
    return scores(test[1], model.predict_proba(test[0])[:, 1])


def scores(labels: Any, probabilities: Any) -> tuple[float, float]:
    return roc_auc_score(labels, probabilities), log_loss(labels, probabilities)


def measure_set(folder: Path, scratch: Path, contender: str, seeds: int) -> list[Result]:
    if contender in ("default", "first-guess"):
        flags = ("--trials", 1) if contender == "first-guess" else ()
        return [timed(partial(ours, folder, scratch, "--seed", seed, *flags)) for seed in range(seeds)]
    preprocess(folder, scratch)
    schema, listed = dp.open_data(scratch / "data").schema, folder / "numeric.txt"
    numeric = listed.read_text().split() if listed.exists() else list(schema.dense)
    return [timed(partial(lightgbm if contender == "lightgbm" else catboost, folder, schema, numeric))]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "sets",
        type=Path,
        help="a set, or a folder of sets. The trees take the columns in a set's numeric.txt as numbers and all others "
        "as categories; with no such file they get our roles",
    )
    arguments.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = arguments.parse_args()
    folders = sorted(path.parent for path in options.sets.resolve().rglob("train.csv"))
    rows = []
    with workspace(options.work) as scratch:
        for folder, contender in ((folder, contender) for folder in folders for contender in options.only):
            results = measure_set(folder, scratch, contender, options.repeats)
            mean = Result(*map(statistics.mean, zip(*results, strict=True)))
            by_seed = " ".join(f"{result.auc:.4f}/{result.logloss:.4f}" for result in results)
            times = mean.seconds, max(result.seconds for result in results), mean.cpu_seconds
            rows.append([folder.name, contender, f"{mean.auc:.4f}", f"{mean.logloss:.4f}", *map(round, times), by_seed])
            print(*rows[-1], flush=True)
    header = ["set", "model", "AUC", "log loss", "seconds", "longest", "CPU seconds", "each seed"]
    print("\n" + format_table(header, rows, text_columns=2))


if __name__ == "__main__":
    main()
