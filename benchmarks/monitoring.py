"""False alarms and catches of `check`, of `predict`'s warnings and of `compare --fail-if-worse`, on real data sets.

Each set is a folder with train.csv, val.csv and test.csv. A model is trained on the first two, and days are drawn from
the third. Any further CSV file whose first column alone is in train.csv is joined as a side table.
"""

import itertools
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import dlrm_pipeline as dp
from benchmarks.measure import parser, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.checks.drift import ValueCounts
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.evaluation import compare as verdicts
from dlrm_pipeline.evaluation.candidates import TaskResult
from dlrm_pipeline.metrics.definitions import Predictions, measure
from dlrm_pipeline.metrics.scores import tasks_of
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.options.scoring import CompareOptions

DAY_ROWS = (20, 100, 1_000, 5_000)
HEALTHY_DAYS, COMPARED_DAYS, COLUMNS_PER_FAULT, TRAINING_ROWS = 10, 100, 4, 120_000
MIN_SHARE_CHANGED = 0.05
Frame = pd.DataFrame
Tally = defaultdict[tuple[str, int], list[bool]]


class Fault(NamedTuple):
    name: str
    columns: tuple[str, ...]
    """It is caught if `check` fails and names one of these, as broken or as a suspect."""
    apply: Callable[[Frame], Frame]


def read_text(path: Path) -> Frame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def side_tables(folder: Path) -> dict[Path, list[str]]:
    """Each with its columns, the key first."""
    headers = {path: list(pd.read_csv(path, nrows=0)) for path in sorted(folder.glob("*.csv"))}
    events = set(headers[folder / "train.csv"])
    return {path: names for path, names in headers.items() if len(names) > 1 and events & set(names) == {names[0]}}


def train_models(folder: Path, scratch: Path) -> list[Any]:
    """Two seeds, and a model of a tenth of the rows. Those that are already in `scratch` are used again."""
    train, runs = read_text(folder / "train.csv"), []
    rows = train.sample(min(TRAINING_ROWS, len(train)), random_state=0)
    joins = [f"{path}:{names[0]}" for path, names in side_tables(folder).items()]
    options: dict[str, Any] = {"val": folder / "val.csv", "quiet": True} | ({"join": joins} if joins else {})
    for name, count, seed in (("first", len(rows), 0), ("second", len(rows), 1), ("tenth", len(rows) // 10, 0)):
        if not (out := scratch / f"{folder.name}-{name}").exists():
            data = dp.preprocess(rows[:count], scratch / f"{folder.name}-{count}", **options)
            dp.train(data, out, trials=1, seed=seed, no_report=True, quiet=True)
        runs.append(dp.load(out))
    return runs


def scaled(cells: pd.Series, factor: float) -> pd.Series:
    """Whole numbers stay whole."""
    numbers = pd.to_numeric(cells, errors="coerce")
    digits = 6 if (numbers % 1 > 0).any() else 0
    return cells.mask(numbers.abs() > 0, (numbers * factor).round(digits).astype(str))


def drifted_day(rows: Frame, size: int, run: Any, random: np.random.Generator) -> Frame:
    """One weekday, amounts 10% higher, a tenth of the rarer class lost, and new ids in a fifth of each id column."""
    schema, label = run.encoder.schema, run.encoder.schema.label.name
    kept = (rows[label] == rows[label].mode()[0]) | (random.random(len(rows)) > 0.1)
    day = draw(rows[kept & (rows.weekday == random.choice(rows.weekday)) if "weekday" in rows else kept], size, random)
    numbers = rows[:2000].filter(schema.scalars).apply(pd.to_numeric, errors="coerce")
    # A code or a year is no amount.
    amounts = [name for name, one in numbers.items() if one.nunique() > 20 and one.std() > abs(one.mean()) / 4]
    changes = {name: scaled(day[name], 1.1) for name in amounts}
    for feature, ids in zip(schema.features, run.encoder.table_sizes, strict=True):
        if ids > 100 and feature.length == 1 and feature.name in day:
            cells = day[feature.name]
            changes[feature.name] = cells.mask((cells != "") & (random.random(len(day)) < 0.2), "99" + cells + "000")
    return day.assign(**changes)


def faults_of(rows: Frame, run: Any, tables: dict[Path, list[str]], random: np.random.Generator) -> Iterator[Fault]:
    """A few columns for each kind of fault, drawn from those where it changes at least 5% of the rows."""
    schema, label = run.encoder.schema, run.encoder.schema.label.name
    inputs = [column.name for column in schema.inputs if column.name in rows]
    numbers, others = ([name for name in inputs if (name in schema.scalars) == wanted] for wanted in (True, False))
    flags = [name for name in others if rows[name].nunique() == 2]
    commonest = {name: rows[name][rows[name] != ""].mode().get(0, "") for name in inputs}

    def in_one_column(fault: str, names: list[str], change: Callable[[pd.Series], Any]) -> list[Fault]:
        return [Fault(fault, (name,), lambda day, name=name: day.assign(**{name: change(day[name])})) for name in names]  # type: ignore[misc]

    def swap(first: str, second: str) -> Fault:
        return Fault(
            "swapped columns", (first, second), lambda day: day.assign(**{first: day[second], second: day[first]})
        )

    def absent(name: str) -> Fault:
        return Fault("absent column", (name,), lambda day: day.drop(columns=name))

    kinds = [
        in_one_column("empty column", inputs, lambda cells: ""),
        in_one_column("days for years", numbers, lambda cells: scaled(cells, 365)),
        in_one_column("cents for dollars", numbers, lambda cells: scaled(cells, 100)),
        [swap(*pair) for names in (numbers, others) for pair in itertools.pairwise(names)],
        in_one_column("two values as 0/1", flags, lambda cells: np.where(cells == commonest[cells.name], "1", "0")),
        in_one_column("changed case", others, lambda cells: cells.str.swapcase()),
        in_one_column("constant default", inputs, lambda cells: commonest[cells.name]),
        [*map(absent, inputs)],
    ]
    for faults in kinds:
        changing = [one for one in faults if share_changed(rows[:2000], one) >= MIN_SHARE_CHANGED]
        yield from (changing[index] for index in random.permutation(len(changing))[:COLUMNS_PER_FAULT])
    yield from in_one_column("shuffled labels", [label], lambda cells: random.permutation(cells))
    yield from in_one_column(
        "half the clicks lost", [label], lambda cells: cells.mask(random.random(len(cells)) < 0.5, "0")
    )
    for key, *attributes in tables.values():
        (fault,) = in_one_column("side table unmatched", [key], lambda cells: "id-" + cells)
        yield fault._replace(columns=tuple(attributes))


def share_changed(rows: Frame, fault: Fault) -> float:
    name = fault.columns[0]
    return float((fault.apply(rows).get(name) != rows[name]).mean())


def predict_names(run: Any, day: Frame) -> set[str]:
    """The columns that `predict` would warn of, or stop at."""
    counts = ValueCounts(run.encoder)
    try:
        reader = RowEncoder(run.encoder, labelled=False)
        for block in reader.encode(reader.open(day, ReadOptions())):
            counts.add(block.arrays)
    except dp.PipelineError:
        return {column.name for column in run.encoder.schema.columns}
    return {column for drift in counts.drifts() for column in drift.columns}


def draw(rows: Frame, size: int, random: np.random.Generator) -> Frame:
    return rows.sample(min(size, len(rows)), random_state=random)


def measure_check(folder: Path, run: Any, rows: Frame, tallies: dict[str, Tally]) -> None:
    """What goes wrong on a day of 1,000 rows or more is printed."""
    random = np.random.default_rng(0)
    faults = list(faults_of(rows, run, side_tables(folder), random))
    for size in DAY_ROWS:
        for _ in range(HEALTHY_DAYS):
            days = {"healthy": draw(rows, size, random), "healthy, with drift": drifted_day(rows, size, run, random)}
            for case, day in days.items():
                problems = dp.check(run, day, quiet=True).problems
                tallies["check"][case, size].append(bool(problems))
                tallies["predict"][case, size].append(bool(predict_names(run, day)))
                if problems and size >= 1_000:
                    print(f"{folder.name}, {size:,} rows, {case}: {problems[0]['message']}", flush=True)
        for fault in faults:
            day, columns = fault.apply(draw(rows, size, random)), set(fault.columns)
            result = dp.check(run, day, quiet=True)
            tallies["check"][fault.name, size].append(caught := bool(columns & {*result.broken, *result.suspects}))
            tallies["predict"][fault.name, size].append(bool(columns & predict_names(run, day)))
            if not caught and size >= 1_000:
                print(f"{folder.name}, {size:,} rows, {fault.name}: missed {', '.join(fault.columns)}", flush=True)


def measure_compare(runs: list[Any], rows: Frame, tally: Tally) -> None:
    """Two models that are equal in truth are made by exchanging the two seeds' scores in a random half of the rows."""
    random, outcomes = np.random.default_rng(0), runs[0].encoder.schema.outcomes
    first, second, tenth = (run.predict(rows) for run in runs)
    labels = rows[outcomes[0].name].to_numpy(np.float32)

    def is_worse(before: np.ndarray, after: np.ndarray, day: np.ndarray) -> bool:
        samples = [Predictions.of(scores[day], labels[day]) for scores in (before, after)]
        pair = [TaskResult(tasks_of(outcomes)[0], measure(sample), sample) for sample in samples]
        return verdicts.judge(pair[0], verdicts.changes(*pair), CompareOptions.tolerance)[0] == verdicts.WORSE

    for size, _ in itertools.product(DAY_ROWS, range(COMPARED_DAYS)):
        day, exchanged = random.permutation(len(rows))[:size], random.random(len(rows)) < 0.5
        equals = np.where(exchanged, first, second), np.where(exchanged, second, first)
        tally["an equal model", size].append(is_worse(*equals, day))
        tally["another seed", size].append(is_worse(*((first, second) if exchanged[0] else (second, first)), day))
        tally["a tenth of the rows", size].append(is_worse(first, tenth, day))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("sets", type=Path, nargs="+", help="sets, or folders of sets")
    options, started = arguments.parse_args(), time.process_time()
    tallies: dict[str, Tally] = defaultdict(lambda: defaultdict(list))
    with workspace(options.work) as scratch, warnings.catch_warnings(action="ignore", category=dp.PipelineWarning):
        for folder in sorted(path.parent for given in options.sets for path in given.resolve().rglob("train.csv")):
            runs, rows = train_models(folder, scratch.parent), read_text(folder / "test.csv")
            measure_check(folder, runs[0], rows, tallies)
            measure_compare(runs, rows, tallies["compare"])
    for table, tally in tallies.items():
        cases = dict.fromkeys(case for case, _ in tally)
        lines = [[case, *(f"{sum(tally[case, size])}/{len(tally[case, size])}" for size in DAY_ROWS)] for case in cases]
        print("\n" + format_table([f"alarms of {table}", *(f"{size:,} rows" for size in DAY_ROWS)], lines))
    print(f"\n{time.process_time() - started:.0f} CPU seconds.")


if __name__ == "__main__":
    main()
