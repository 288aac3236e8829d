"""The commands: for each, the library function that it calls, its options and its other arguments."""

from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.options.backtesting import BacktestOptions
from dlrm_pipeline.options.declaration import Options
from dlrm_pipeline.options.preprocessing import DEFAULT_DATA, GenerateOptions, PreprocessOptions
from dlrm_pipeline.options.scoring import (
    CalibrateOptions,
    CheckOptions,
    CompareOptions,
    EmbeddingsOptions,
    EvaluateOptions,
    ExplainOptions,
    ExportOptions,
    ImportOptions,
    PredictOptions,
    RecommendOptions,
    RefreshOptions,
    ServeOptions,
)
from dlrm_pipeline.options.training import TrainOptions


@dataclass(frozen=True)
class Command:
    summary: str
    options: type[Options]
    arguments: dict[str, dict[str, Any]]
    """The function's own parameters, as argparse takes them. Names without dashes are passed by position."""
    prints_result: bool = False
    function: str = ""
    """What to call, as the registry would name it, if not the library's function of the command's name."""


_RUN = {"metavar": "RUN", "help": "a run folder or an export"}
_RUN_FOLDER = {"metavar": "RUN", "help": "a run folder"}
_RAW_ROWS = {"nargs": "+", "metavar": "INPUT", "help": "files, folders or globs, with or without labels"}
_FILES = {"nargs": "+", "action": "extend", "metavar": "FILE"}

COMMANDS = {
    "preprocess": Command(
        "Turn raw click logs into a dataset folder.",
        PreprocessOptions,
        {
            "inputs": {
                "nargs": "*",
                "metavar": "INPUT",
                "help": "files, folders or globs (default: data/raw, else generated rows)",
            },
            "--out": {"metavar": "DIR", "help": f"the dataset folder to write (default: {DEFAULT_DATA})"},
            "--val": {**_FILES, "help": "files that hold the validation rows"},
            "--test": {**_FILES, "help": "files that hold the test rows"},
        },
    ),
    "train": Command(
        "Train a DLRM on a dataset folder.",
        TrainOptions,
        {
            "--data": {"metavar": "DIR", "help": f"the dataset folder (default: {DEFAULT_DATA})"},
            "--out": {"metavar": "RUN", "help": "the run folder to write (default: runs/<time>)"},
        },
    ),
    "predict": Command(
        "Write one click probability for each raw row.",
        PredictOptions,
        {
            "run": _RUN,
            "inputs": _RAW_ROWS,
            "--out": {"required": True, "metavar": "FILE", "help": "the .csv or .parquet file to write"},
        },
    ),
    "recommend": Command(
        "Write the best items for each user, from a run on a log of positives.",
        RecommendOptions,
        {
            "run": _RUN_FOLDER,
            "users": {"metavar": "USERS", "help": "a file, folder or glob with the column of the users"},
            "--out": {"required": True, "metavar": "FILE", "help": "the .csv or .parquet file to write"},
            "--rerank": {"metavar": "RUN", "help": "a click model that orders the candidates, and gives the scores"},
        },
    ),
    "evaluate": Command(
        "Measure a model on held-out rows, or on new labelled files.",
        EvaluateOptions,
        {
            "run": _RUN,
            "inputs": {
                "nargs": "*",
                "metavar": "INPUT",
                "help": "labelled raw files (default: the dataset's test rows)",
            },
            "--data": {"metavar": "DIR", "help": "a dataset folder (default: the one that the run was trained on)"},
        },
        prints_result=True,
    ),
    "explain": Command(
        "Write each column's share of the logit of each raw row.",
        ExplainOptions,
        {
            "run": _RUN,
            "inputs": _RAW_ROWS,
            "--out": {"required": True, "metavar": "FILE", "help": "the .csv or .parquet file to write"},
            "--background": {**_FILES, "help": "typical raw rows to compare with (default: those that the run holds)"},
        },
    ),
    "compare": Command(
        "Show runs side by side, with a paired confidence interval on each difference.",
        CompareOptions,
        {
            "runs": {"nargs": "+", "metavar": "RUN", "help": "runs, or with --on exports; the first is the reference"},
            "--on": {**_FILES, "help": "labelled raw rows that no model was trained on (default: the held-out rows)"},
        },
        prints_result=True,
    ),
    "check": Command(
        "Compare new rows with the training rows. The exit status is 0 if they are healthy, and 3 if not.",
        CheckOptions,
        {"run": _RUN, "inputs": _RAW_ROWS},
        prints_result=True,
    ),
    "calibrate": Command(
        "Refit a run's probabilities on recent rows, into a new run.",
        CalibrateOptions,
        {
            "run": _RUN_FOLDER,
            "inputs": {"nargs": "+", "metavar": "INPUT", "help": "recent labelled raw files"},
            "--out": {"required": True, "metavar": "RUN", "help": "the run folder to write"},
        },
        prints_result=True,
    ),
    "refresh": Command(
        "Add new events to a model's counters and histories, without training.",
        RefreshOptions,
        {
            "run": _RUN,
            "events": {"nargs": "+", "metavar": "EVENTS", "help": "labelled raw files, folders or globs"},
            "--out": {"required": True, "metavar": "RUN", "help": "the folder to write, which may be RUN itself"},
        },
        function="scoring.refresh.write_refreshed",
    ),
    "backtest": Command(
        "Replay a log period by period, to see how often a model needs training.",
        BacktestOptions,
        {
            "inputs": {"nargs": "+", "metavar": "INPUT", "help": "files, folders or globs, with a time column"},
            "--out": {"required": True, "metavar": "DIR", "help": "the folder for the table and the chart"},
        },
        prints_result=True,
    ),
    "export": Command(
        "Write a run as ONNX, with its encoder, to score without torch.",
        ExportOptions,
        {"run": _RUN_FOLDER, "--out": {"required": True, "metavar": "DIR", "help": "the folder to write"}},
    ),
    "embeddings": Command(
        "Write a column's vectors to Parquet, beside its values.",
        EmbeddingsOptions,
        {
            "run": _RUN_FOLDER,
            "--column": {"required": True, "metavar": "COL", "help": "a column of categories, lists or words"},
            "--out": {"required": True, "metavar": "FILE", "help": "the .parquet file to write"},
            "--users": {"metavar": "FILE", "help": "for a two-tower run, the users (default: those of its training)"},
        },
    ),
    "serve": Command("Score requests over HTTP, by KServe's V1 protocol.", ServeOptions, {"run": _RUN}),
    "import_checkpoint": Command(
        "Turn a checkpoint of facebookresearch/dlrm into a run folder.",
        ImportOptions,
        {
            "checkpoint": {"metavar": "FILE", "help": "what the reference's --save-model wrote"},
            "--out": {"required": True, "metavar": "RUN", "help": "the run folder to write"},
        },
    ),
    "generate": Command(
        "Write generated rows with a planted signal: in Criteo's layout, or a shop's.",
        GenerateOptions,
        {"out": {"metavar": "OUT", "help": "the file to write, or with --shop the folder"}},
    ),
}
