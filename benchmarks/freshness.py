"""What counters and daily updates are worth, on a log with a time.

The set is a folder with train.csv, val.csv and test.csv, in time order, whose time column is in ISO form.
"""

import statistics
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import dlrm_pipeline as dp
from benchmarks.measure import in_turn, parser, seconds_of, workspace
from benchmarks.peer_learners import SPLITS, lightgbm, read_splits

WRITING: dict[str, Any] = {"quiet": True, "overwrite": True}


def say(title: str, labels: Any, scores: Any) -> None:
    print(f"{title:58} {roc_auc_score(labels, scores):.4f} / {log_loss(labels, scores):.4f}", flush=True)


def with_trees(folder: Path, scratch: Path, delay: str) -> None:
    train, val, test = (folder / f"{split}.csv" for split in SPLITS)
    data = dp.preprocess(train, scratch / "rows", val=val, test=test, event_delay=delay, randomize="none", **WRITING)
    schema, scalars = data.schema, len(data.schema.scalars)
    splits = read_splits(folder, schema.label.name, schema.event_time, schema.scalars)
    say("LightGBM", splits[2][1], lightgbm(splits, schema.scalars))
    names = [f"counter_{number}" for number in range(len(schema.dense) - scalars)]
    counters = [pd.DataFrame(data.arrays[split]["dense"][:, scalars:], columns=names) for split in SPLITS]
    splits = [(rows.join(own), labels) for (rows, labels), own in zip(splits, counters, strict=True)]
    say("LightGBM with our counters", splits[2][1], lightgbm(splits, [*schema.scalars, *names]))


def with_ours(folder: Path, scratch: Path, delay: str, trials: int | None) -> None:
    """The models see no test row until `refresh` gives it to them."""
    plain, counted = (
        dp.train(
            dp.preprocess(folder / "train.csv", scratch / name, val=folder / "val.csv", event_delay=own, **WRITING),
            scratch / f"{name}-run",
            trials=trials,
            no_report=True,
            **WRITING,
        )
        for name, own in (("plain", None), ("counted", delay))
    )
    schema, rows = counted.encoder.schema, pd.read_csv(folder / "test.csv", dtype=str, keep_default_na=False)
    labels, times = rows[schema.label.name].astype(int), pd.to_datetime(rows[schema.event_time])
    say("ours", labels, plain.predict(rows))
    fresh = dp.refresh(counted, rows, scratch / "fresh", **WRITING)
    say(f"ours, with {len(schema.having('counter'))} counters", labels, fresh.predict(rows))
    say("the same, never refreshed", labels, counted.predict(rows))

    model, scores, seconds = counted, np.empty(len(rows)), []
    for _, hour in rows.groupby(times.dt.floor("h")):
        scores[hour.index] = model.predict(hour)
        seconds.append(seconds_of(partial(dp.refresh, model, hour, scratch / "hourly", **WRITING)))
        model = dp.load(scratch / "hourly")
    say("the same, refreshed after each hour", labels, scores)
    print(f"A refresh of an hour takes {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s.")


def time_requests(folder: Path, scratch: Path) -> None:
    """One model each, since the searches keep ensembles of different sizes."""
    requests = pd.read_csv(folder / "test.csv", dtype=str, keep_default_na=False).sample(2000, random_state=0)
    records, contenders = requests.to_dict("records"), {}
    for name in ("plain", "counted"):
        run = dp.train(scratch / name, scratch / f"{name}-single", trials=1, no_report=True, **WRITING)
        run = dp.refresh(run, folder / "test.csv", run.path, **WRITING) if name == "counted" else run
        run.warm()
        contenders[name] = partial(seconds_of, lambda run=run: [run.score_request([row]) for row in records])
    plain, counted = (statistics.median(own) / len(records) for own in in_turn(contenders, 7).values())
    print(f"One row takes {1e6 * counted:.0f} us with counters: {counted / plain:.2f} times as long as without.")


def with_updates(folder: Path, scratch: Path) -> None:
    paths = [folder / f"{split}.csv" for split in SPLITS]
    periods = dp.backtest(paths, scratch / "backtest", every="1d", **WRITING).periods
    whole_days = periods[periods.rows > periods.rows.median() * 0.8]
    print("The last whole day of a backtest without counters:")
    print(whole_days[whole_days.period == whole_days.period.max()].to_string(index=False, float_format="%.4f"))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("set", type=Path)
    arguments.add_argument("--delay", default="10m")
    arguments.add_argument("--trials", type=int, help="as for train")
    parts = ("trees", "ours", "updates")
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = arguments.parse_args()
    warnings.simplefilter("ignore", dp.PipelineWarning)
    with workspace(options.work) as scratch:
        if "trees" in options.only:
            with_trees(options.set, scratch, options.delay)
        if "ours" in options.only:
            with_ours(options.set, scratch, options.delay, options.trials)
            time_requests(options.set, scratch)
        if "updates" in options.only:
            with_updates(options.set, scratch)


if __name__ == "__main__":
    main()
