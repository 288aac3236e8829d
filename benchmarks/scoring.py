"""Scoring raw rows, beside ONNX Runtime's bare call on ready-made arrays of the same model. Both get one thread.

python -m benchmarks.scoring                    # trains on generated rows
python -m benchmarks.scoring RUN ROWS.csv       # a run of yours, and a file with at least 500 rows for it
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dlrm_pipeline as dp
from benchmarks.measure import generated, in_turn, parser, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.columns.schema import CRITEO_CATEGORICAL, CRITEO_DENSE

CANDIDATES, REQUESTS = 500, 8
# Three numbers and seven categories, among them the three with the most values.
CRITEO_VARYING = "I1,I5,I9,C3,C4,C7,C12,C16,C21,C24"
_SECONDS_PER_TURN = 0.01


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Rows as JSON would give them: numbers, text and None."""
    layout = {} if path.suffix == ".csv" else {"sep": "\t", "names": ["label", *CRITEO_DENSE, *CRITEO_CATEGORICAL]}
    frame = pd.read_csv(path, nrows=CANDIDATES * REQUESTS, dtype=dict.fromkeys(CRITEO_CATEGORICAL, str), **layout)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def microseconds_per_call(calls: list[Callable[[], object]]) -> Callable[[], float]:
    """Each call of a turn takes the next request, so that no one request stays in the cache."""
    upcoming = cycle(calls)

    def turn() -> float:
        started, count = time.thread_time(), 0
        while count < 2 or time.thread_time() - started < _SECONDS_PER_TURN:
            next(upcoming)()
            count += 1
        return (time.thread_time() - started) / count * 1e6

    return turn


def compare(title: str, models: dict[str, Any], requests: dict[str, list[tuple[Any, Any]]], repeats: int) -> None:
    """`requests` has the same requests, as rows and a context, in each form."""
    session, first_form = models["export"].session, next(iter(requests.values()))
    arrays = [models["export"].encode(*request) for request in first_form]
    arrays = [one | {"sparse": one["sparse"].astype(np.int64)} for one in arrays]
    calls = {("ONNX Runtime", "arrays"): [partial(session.run, None, one) for one in arrays]}
    for name, model in models.items():
        for form, own in requests.items():
            calls[name, form] = [partial(model.predict, *request) for request in own]
    expected = np.concatenate([call()[0] for call in calls["ONNX Runtime", "arrays"]])
    times = in_turn({key: microseconds_per_call(own) for key, own in calls.items()}, repeats)
    rows = []
    for key, own in times.items():
        ratio = statistics.median(np.divide(own, times["ONNX Runtime", "arrays"]))
        error = np.abs(np.concatenate([np.atleast_2d(call())[0] for call in calls[key]]) - expected).max()
        rows.append([*key, f"{statistics.median(own):,.0f}", f"{ratio:.2f}", f"{error:.0e}"])
    print(format_table([title, "given", "microseconds", "ratio", "largest difference"], rows, 2), end="\n\n")


def measure(run: Path, rows: list[dict[str, Any]], varying: list[str], scratch: Path, repeats: int) -> None:
    paths = {"run": run, "export": dp.export(run, scratch / "export", quiet=True, overwrite=True).path}
    models = {name: dp.load(path, threads=1) for name, path in paths.items()}
    print(f"{run}: {len(models['run'].scoring_model.networks)} member(s)\n")
    columns = {column.name for column in models["run"].encoder.schema.inputs}
    rows = [{name: value for name, value in row.items() if name in columns} for row in rows]
    frame = pd.DataFrame(rows)
    single = {
        "a dict": [([row], None) for row in rows[:200]],
        "a DataFrame": [(frame[n : n + 1], None) for n in range(200)],
    }
    compare("one row", models, single, repeats)
    lists = []
    for start in range(0, len(rows) - CANDIDATES + 1, CANDIDATES):
        candidates = [{name: row[name] for name in varying} for row in rows[start : start + CANDIDATES]]
        lists.append((candidates, {name: value for name, value in rows[start].items() if name not in varying}))
    forms = {
        "dicts": lists,
        "columns": [({name: [row[name] for row in own] for name in varying}, context) for own, context in lists],
        "a DataFrame": [(pd.DataFrame(own), context) for own, context in lists],
        "dicts, no context": [([context | row for row in own], None) for own, context in lists],
    }
    compare(f"{CANDIDATES} candidates", models, forms, repeats)


def main() -> None:
    arguments = parser(__doc__, repeats=21)
    arguments.add_argument("run", nargs="?", type=Path)
    arguments.add_argument("rows", nargs="?", type=Path)
    arguments.add_argument("--varying", default=CRITEO_VARYING, help="the columns that differ between candidates")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        runs = [options.run]
        if options.run is None:
            data = dp.preprocess(generated(scratch, 140_000), scratch / "data", quiet=True)
            runs = [
                dp.train(data, scratch / f"trials-{trials}", trials=trials, quiet=True).path for trials in (1, None)
            ]
        rows = read_rows(options.rows or generated(scratch, CANDIDATES * REQUESTS, day=1))
        for run in runs:
            measure(run, rows, options.varying.split(","), scratch, options.repeats)


if __name__ == "__main__":
    main()
