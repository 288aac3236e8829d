"""The default recipe beside logistic regression and LightGBM, each tuned on the validation rows."""

import itertools
import time
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.evaluation.baseline import LogisticBaseline
from dlrm_pipeline.metrics.held_out import ScoreFunction, score_split
from dlrm_pipeline.metrics.intervals import margins
from dlrm_pipeline.storage.dataset import Data


def tuned_lightgbm(data: Data) -> ScoreFunction:
    """The best of a grid of leaves, category smoothing and sampled columns, each stopped early."""
    numbers = len(data.schema.dense)
    categories = list(range(numbers, numbers + data.schema.slot_count))

    def table(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        return np.hstack([dense, sparse], dtype=np.float32)

    boosters = []
    for leaves, smoothing, columns in itertools.product((15, 63), (50, 500), (0.4, 0.8)):
        train, val = (
            lightgbm.Dataset(table(arrays["dense"], arrays["sparse"]), arrays["labels"], categorical_feature=categories)
            for arrays in (data.arrays["train"], data.arrays["val"])
        )
        settings = {
            "objective": "binary",
            "verbose": -1,
            "learning_rate": 0.04 if data.rows["train"] < 500_000 else 0.1,
        }
        settings |= {"num_leaves": leaves, "cat_smooth": smoothing, "cat_l2": smoothing, "feature_fraction": columns}
        boosters.append(
            lightgbm.train(settings, train, 3000, [val], callbacks=[lightgbm.early_stopping(30, verbose=False)])
        )
    best = min(boosters, key=lambda booster: booster.best_score["valid_0"]["binary_logloss"])
    return lambda rows: np.asarray(best.predict(table(rows["dense"], rows["sparse"])))


def row(name: str, results: list[dict[str, Any]], seconds: float) -> list[str]:
    means = [f"{np.mean([result[metric] for result in results]):.4f}" for metric in ("auc", "logloss", "calibration")]
    return [name, *means, " ".join(f"{result['auc']:.4f}" for result in results), f"{seconds:.0f}"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--log", type=Path, help="any log that preprocess reads unaided (default: generated rows)")
    arguments.add_argument("--rows", type=int, default=1_000_000, help="how many to generate")
    arguments.add_argument("--split")
    arguments.add_argument("--preset")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        data = dp.preprocess(
            options.log or generated(scratch, options.rows), scratch / "data", split=options.split, quiet=True
        )
        started = time.perf_counter()
        runs = [
            dp.train(data, scratch / f"run-{seed}", seed=seed, preset=options.preset, quiet=True)
            for seed in range(options.repeats)
        ]
        rows = [row("ours", [run.metrics["test"] for run in runs], (time.perf_counter() - started) / len(runs))]
        ours, notes = score_split(runs[0].score_arrays, data, "test")[1], []
        for name, fit in (("logistic regression", LogisticBaseline), ("LightGBM", tuned_lightgbm)):
            started = time.perf_counter()
            metrics, scored = score_split(fit(data), data, "test")
            rows.append(row(name, [metrics], time.perf_counter() - started))
            noise = margins(ours, metrics["rows"], scored)
            notes.append(
                f"95% noise of a difference from {name}: AUC {noise['auc']:.4f}, log loss {noise['logloss']:.4f}"
            )
        header = [
            f"{data.rows['test']:,} test rows",
            "AUC",
            "log loss",
            "predicted / observed",
            "AUC by seed",
            "seconds",
        ]
        print(format_table(header, rows), *notes, sep="\n")


if __name__ == "__main__":
    main()
