"""On generated days that drift: going on from yesterday's model, beside that model and the new day alone."""

from collections import defaultdict

import numpy as np

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, workspace
from dlrm_pipeline.base.console import format_table


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=300_000, help="rows a day")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        logs = [generated(scratch, options.rows, day) for day in (0, 1)]
        first = dp.preprocess(logs[0], scratch / "first", quiet=True)
        extended = dp.preprocess(logs[1], scratch / "extended", extend=first, quiet=True)
        alone = dp.preprocess(logs[1], scratch / "alone", quiet=True)
        thinned = dp.preprocess(logs[1], scratch / "thinned", keep_negatives=0.1, quiet=True)
        results = defaultdict(list)
        for seed in range(options.repeats):
            common = {"seed": seed, "trials": 1, "overwrite": True, "quiet": True, "no_report": True}
            yesterday = dp.train(first, scratch / "yesterday", **common)
            results["yesterday's model"].append(dp.evaluate(yesterday, data=extended, quiet=True).metrics)
            for name, data, start in (
                ("the new day alone", alone, None),
                ("--init-from", extended, yesterday),
                ("the new day alone, --keep-negatives 0.1", thinned, None),
            ):
                results[name].append(dp.train(data, scratch / "today", init_from=start, **common).metrics["test"])
        rows = [
            [
                name,
                *(f"{np.mean([found[metric] for found in own]):.4f}" for metric in ("auc", "logloss", "calibration")),
            ]
            for name, own in results.items()
        ]
        print(format_table(["the new day's test rows", "AUC", "log loss", "predicted / observed"], rows))


if __name__ == "__main__":
    main()
