"""Options of the model and of training. Where one is None, the preset decides."""

from dataclasses import dataclass

from dlrm_pipeline.options.base import Options, option
from dlrm_pipeline.options.data import LARGEST_SEED

Sizes = tuple[int, ...]
PRESET_NAMES = ("auto", "dlrm-kaggle", "dlrm-terabyte", "mlperf", "mlperf-dcnv2", "bars")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    preset: str | None = option(None, "the recipe that fills in other options (default: auto)", choices=PRESET_NAMES)
    seed: int | None = option(None, "seeds the weights and the order of rows (default: 0)", least=0, most=LARGEST_SEED)

    embedding_dim: int | None = option(None, "width of each embedding", "model", least=1)
    bottom_mlp: Sizes | None = option(
        None,
        "hidden layers over the numbers; a last one of --embedding-dim follows",
        "model",
        least=1,
        metavar="512-256",
    )
    top_mlp: Sizes | None = option(
        None, "hidden layers after the interaction; the logit follows", "model", least=1, metavar="512-256"
    )
    interaction: str | None = option(
        None, "how the vectors meet; cross is DCNv2", "model", choices=("dot", "concat", "dot+concat", "cross")
    )
    cross_layers: int | None = option(None, "layers of the cross network", "model", least=1)
    cross_rank: int | None = option(None, "rank of each cross layer", "model", least=1)
    numeric: str | None = option(
        None,
        "log: log(1 + x), missing and negative as 0; standard: asinh, standardised",
        "model",
        choices=("log", "standard"),
    )
    numeric_buckets: int | None = option(
        None, "also embed each number by this many quantile buckets; 0 for none", "model", least=0, most=1024
    )
    init: str | None = option(None, "how weights start", "model", choices=("small", "reference"))

    max_ids: int | None = option(None, "cap on rows per table; rarer values share the rare id", "large tables", least=3)
    qr_above: int | None = option(
        None,
        "store tables of more rows than this as quotient and remainder tables",
        "large tables",
        least=1,
        metavar="ROWS",
    )
    qr_collisions: int | None = option(None, "ids that share a quotient row (default: 4)", "large tables", least=2)


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(ModelOptions):
    """All that decides the result of a run."""

    epochs: int | None = option(None, "passes over the training rows", least=1)
    max_steps: int | None = option(None, "steps to train, across epochs; with --epochs, the fewer", least=1)
    batch_size: int | None = option(None, "rows per step, over all ranks", least=1)

    optimizer: str | None = option(None, "for the MLPs", "optimization", choices=("sgd", "adamw", "adagrad"))
    learning_rate: float | None = option(None, "for the MLPs", "optimization", above=0)
    weight_decay: float | None = option(None, "for the MLPs", "optimization", least=0)
    table_optimizer: str | None = option(
        None,
        "sgd and row-wise adagrad touch the rows used; adam touches all",
        "optimization",
        choices=("sgd", "adagrad", "adam"),
    )
    table_learning_rate: float | None = option(None, "for the tables", "optimization", above=0)
    table_l2: float | None = option(
        None, "L2 penalty on every table row; adagrad charges it when a row is next used", "optimization", least=0
    )
    schedule: str | None = option(
        None,
        "linear: down to 0; plateau: a tenth after each validation with no gain",
        "optimization",
        choices=("constant", "linear", "plateau"),
    )
    warmup_steps: int | None = option(None, "steps over which the rates rise from 0", "optimization", least=0)
    validations_per_epoch: int | None = option(None, "how often to validate", "optimization", least=1)
    patience: int | None = option(
        None, "stop after this many validations with no gain; 0 never stops early", "optimization", least=0
    )
    precision: str | None = option(
        None,
        "of the MLPs while training (default: bf16 on a GPU that has it, else float32)",
        "optimization",
        choices=("float32", "bf16"),
    )
    plain: bool = option(False, "use plain torch operations in place of the fast paths", "resources")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RecipeOptions):
    gpu: bool = option(False, "train on CUDA")
    resume: bool = option(False, "go on from the last checkpoint in --out, or start if there is none")
    overwrite: bool = option(False, "replace the run in --out")
    init_from: str | None = option(None, "start from this run's weights and optimizer state", metavar="RUN")

    host_tables_above: int | None = option(
        None,
        "keep tables of more rows than this in host memory (default: those that do not fit the GPU)",
        "large tables",
        least=0,
        metavar="ROWS",
    )
    shard_above: int = option(
        4096,
        "under torchrun, a table of more rows than this lives on one rank",
        "large tables",
        least=0,
        metavar="ROWS",
    )

    checkpoint_every: int | None = option(
        None, "steps between checkpoints (default: every 10 minutes)", "resources", least=1, metavar="STEPS"
    )
    cache_dir: str | None = option(None, "copy the dataset to this local folder first", "resources", metavar="DIR")
    num_workers: int = option(0, "loader processes", "resources", least=0)
    threads: int | None = option(None, "CPU threads (default: torch's choice)", "resources", least=1)

    no_report: bool = option(False, "do not write report.html", "output")
    tensorboard: bool = option(False, "also log to RUN/tensorboard", "output")
