"""`backtest`: train on a log's first periods, then score each later one before any model learns it."""

import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlrm_pipeline.backtesting.periods import Period, write_periods
from dlrm_pipeline.backtesting.result import BACKTEST, MODELS, Backtest, BacktestRecord, Measurement
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.durations import format_time, parse_duration
from dlrm_pipeline.errors import PipelineError, PipelineWarning
from dlrm_pipeline.evaluation.evaluate import evaluate
from dlrm_pipeline.jobs.preprocess import preprocess
from dlrm_pipeline.jobs.train import train
from dlrm_pipeline.metrics.definitions import describe_metrics
from dlrm_pipeline.options.backtesting import BacktestOptions
from dlrm_pipeline.options.config_file import with_config
from dlrm_pipeline.options.declaration import options_of, with_options
from dlrm_pipeline.options.preprocessing import ADDS_COLUMNS, ROLE, PreprocessOptions, ReadOptions
from dlrm_pipeline.preprocessing.job import Job, plan_job
from dlrm_pipeline.scoring.refresh import refresh
from dlrm_pipeline.scoring.run import Run
from dlrm_pipeline.storage import writing

_FIRST_SHARE = 0.3
_WRITING: dict[str, Any] = {"quiet": True, "overwrite": True}


@with_options(BacktestOptions)
def backtest(inputs: Any, out: files.PathLike, **keywords: Any) -> Backtest:
    """Replay a log period by period, for a frozen model, one that is updated and one that is trained anew.

    Args:
        inputs: A log with a time column, as `preprocess` takes it.
        out: The folder for the table and the chart.

    Returns:
        A result that displays itself, with the DataFrames `.periods` and `.overall`, and `.plot()`.

    Example:
        >>> dp.backtest("clicks.csv", "backtest", label="clicked", every="8h", quiet=True).overall.index.tolist()
        ['frozen', 'updated', 'retrained']
    """
    options, out = BacktestOptions.parse(keywords), files.as_path(out, "--out")
    first_keywords = {name: value for name, value in options.preprocessing.items() if name != "forget_after"}
    job, console = plan_job(inputs, None, None, PreprocessOptions.parse(first_keywords)), Console(options.quiet)
    if job.schema.label.is_computed:
        raise PipelineError("backtest measures predictions of an outcome, and a log of positives has none.")
    if not job.time:
        raise PipelineError("backtest cuts a log by its time, and this one has no time column. Name it with --time.")
    with files.locked(out):
        writing.check_target(BACKTEST, out, options.overwrite)
        console.say(f"{job.roles_table}\n")
        with writing.building(BACKTEST, out) as built:
            periods = write_periods(job, parse_duration(options.every, "--every"), built / "work")
            first = _first_periods(periods, options)
            console.say(
                f"The first model learns {first} of {len(periods)} periods, up to {format_time(periods[first].start)}."
            )
            measurements = list(_Replay(job, options, built / "work").run(periods, first, console))
            shutil.rmtree(built / "work")
            result = Backtest(out, record := BacktestRecord(options.every, measurements))
            result.save(built)
            writing.write_marker(BACKTEST, built, record, writing.record_files(built))
    console.say()
    return result


def _first_periods(periods: list[Period], options: BacktestOptions) -> int:
    if len(periods) <= (options.first_periods or 1):
        raise PipelineError(
            f"The log has {len(periods)} periods of {options.every}, which leaves none to score. Pass a shorter --every"
            f"{', or fewer --first-periods' if options.first_periods else ''}."
        )
    wanted, counts = _FIRST_SHARE * sum(period.rows for period in periods), range(1, max(len(periods) - 1, 2))
    enough = (count for count in counts if sum(period.rows for period in periods[:count]) >= wanted)
    return options.first_periods or next(enough, counts[-1])


class _Replay:
    """Runs the commands of the daily loop. Every dataset has the roles that the whole log gave."""

    def __init__(self, job: Job, options: BacktestOptions, work: Path) -> None:
        self.work = work
        (work / "schema.toml").write_text(job.schema.to_toml(), encoding="utf-8")
        settled = {*options_of(PreprocessOptions, ROLE), *options_of(PreprocessOptions, ADDS_COLUMNS)}
        settled |= options_of(ReadOptions).keys() - {"join", "encoding"}
        self.reading: dict[str, Any] = (
            {"decimal": "comma"} if any(one.source.decimal == "," for one in job.readers) else {}
        )
        self.preprocessing = {name: value for name, value in options.preprocessing.items() if name not in settled}
        self.preprocessing |= self.reading | _WRITING
        self.training: dict[str, Any] = {"trials": 1} | with_config(options.training) | _WRITING | {"no_report": True}

    def run(self, periods: list[Period], first: int, console: Console) -> Iterator[Measurement]:
        models = dict.fromkeys(MODELS, self._train_anew(periods[:first], "frozen"))
        with warnings.catch_warnings(action="ignore", category=PipelineWarning):  # The first model has given them.
            for number, period in enumerate(periods[first:], first):
                if number > first:
                    models["updated"] = self._update(models["updated"], periods[number - 1], f"updated-{number % 2}")
                    models["retrained"] = self._train_anew(periods[:number], "retrained")
                for name, model in models.items():
                    if model.encoder.latest_event is not None:  # A row reads only earlier events, as it would live.
                        fresh = self.work / f"fresh-{name}"
                        model = models[name] = refresh(model, period.path, fresh, **self.reading, **_WRITING)
                    metrics = evaluate(model, period.path, quiet=True, **self.reading).metrics
                    console.say(f"{format_time(period.start)}, {name}: {describe_metrics(metrics)}")
                    yield Measurement(period.start, name, metrics)

    def _train_anew(self, periods: list[Period], name: str) -> Run:
        needs_validation = self.training["trials"] != 1 or self.training.get("refit")
        keywords = {"split": "90/10/0" if needs_validation else "100/0/0"} | self.preprocessing | {"forget_after": None}
        paths = [period.path for period in periods]
        data = preprocess(paths, self.work / "data", schema=self.work / "schema.toml", **keywords)
        return train(data, self.work / name, **self.training)

    def _update(self, model: Run, period: Period, name: str) -> Run:
        keywords = self.preprocessing | {"split": "100/0/0", "split_by": None}
        data = preprocess(period.path, self.work / "data", extend=model, **keywords)
        once = dict.fromkeys(("trials", "members", "refit", "distill", "pretrained", "epochs", "patience"))
        return train(data, self.work / name, init_from=model, **self.training | once)
