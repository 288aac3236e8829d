"""Daily retraining on generated days with churn: the size and AUC with --forget-after, beside never forgetting."""

import shutil
import warnings
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, workspace
from dlrm_pipeline.base.console import format_table


class Day(NamedTuple):
    ids: int
    candidates: int
    auc: float
    """Of the day's model, on all of the next day's rows."""


def retrain(logs: list[Path], folder: Path, min_count: int, forget_after: int | None, seed: int) -> list[Day]:
    days, data, run = [], None, None
    for number, (log, next_log) in enumerate(pairwise(logs)):
        earlier = {"extend": data, "forget_after": forget_after} if data else {"min_count": min_count}
        data = dp.preprocess(log, folder / f"{number}/data", split="100/0/0", quiet=True, **earlier)
        run = dp.train(data, folder / f"{number}/run", init_from=run, seed=seed, trials=1, quiet=True, no_report=True)
        shutil.rmtree(folder / str(number - 1), ignore_errors=True)
        encoder = data.encoder
        candidates = sum(len(encoder.array(name)) for name in encoder.archive if name.startswith("candidates"))
        days.append(Day(sum(encoder.table_sizes), candidates, dp.evaluate(run, next_log, quiet=True)["auc"]))
    shutil.rmtree(folder)
    return days


def main() -> None:
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--rows", type=int, default=20_000, help="rows a day")
    arguments.add_argument("--days", type=int, default=30)
    arguments.add_argument("--forget-after", type=int, default=7)
    arguments.add_argument("--min-count", type=int, default=5)
    options = arguments.parse_args()
    warnings.simplefilter("ignore", dp.PipelineWarning)  # The churn is on purpose.
    with workspace(options.work) as scratch:
        logs = [generated(scratch, options.rows, day) for day in range(options.days + 1)]
        never, forgetting = (
            np.mean(
                [retrain(logs, scratch / "days", options.min_count, days, seed) for seed in range(options.repeats)], 0
            )
            for days in (None, options.forget_after)
        )
    rows = [
        [f"{day + 1}", *(f"{arm[day, column]:,.0f}" for column in (0, 1) for arm in (never, forgetting))]
        + [f"{arm[day, 2]:.4f}" for arm in (never, forgetting)]
        for day in sorted({0, *range(4, options.days, 5), options.days - 1})
    ]
    names = [f"{what}, {arm}" for what in ("ids", "candidates", "AUC") for arm in ("never", "forgetting")]
    print(format_table(["day", *names], rows))
    gaps = (forgetting - never)[options.forget_after :, 2]
    if len(gaps):
        print(f"\nAUC with forgetting, less that without: mean {gaps.mean():+.4f}. By day:")
        print(" ".join(f"{gap:+.4f}" for gap in gaps))


if __name__ == "__main__":
    main()
