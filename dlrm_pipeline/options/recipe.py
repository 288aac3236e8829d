"""The recipe: every option that decides the result of a run."""

from dataclasses import dataclass

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.declaration import option
from dlrm_pipeline.options.user_code import CUSTOM, MODULE_OPTIONS
from dlrm_pipeline.registry import MODELS

Sizes = tuple[int, ...]
PRESET_NAMES = ("auto", "dlrm-kaggle", "dlrm-terabyte", "mlperf", "mlperf-dcnv2", "bars")

# The tags of the options below.
MODEL = "model"
"""`DLRM(...)` takes it too."""
FIXED = "fixed"
"""The weights depend on it, so --init-from keeps it and refuses another value."""
INHERITED = "inherited"
"""--init-from keeps it unless another value is given."""
BODY = "body"
"""Only the bodies that list it in their `options` read it."""

_SHAPE = (MODEL, FIXED)
_MAX_WIDTH = 1 << 20
_SIGNS = {"+": 1, "1": 1, "+1": 1, "-": -1, "-1": -1}
_NEEDS_CROSS = ("--interaction cross", lambda recipe: recipe.interaction == "cross" or recipe.model != "dlrm")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults here are those of facebookresearch/dlrm on Kaggle's data. A preset replaces some of them.

    Runs that were saved before an option existed get its default, so that must be the value that turns it off.
    """

    preset: str = option(
        "dlrm-kaggle", "the recipe that fills in other options (default: auto)", choices=PRESET_NAMES, tags=_SHAPE
    )
    model: str = option("dlrm", "the architecture (default: dlrm)", choices=tuple(MODELS), tags=_SHAPE)
    seed: int = option(0, "seeds the weights and the order of rows (default: 0)", least=0, tags=(MODEL,))
    epochs: int | None = option(1, "passes over the training rows", least=1)
    max_steps: int | None = option(None, "steps to train, across epochs; with --epochs, the fewer", least=1)
    batch_size: int = option(128, "rows per step, over all ranks", least=1)

    ignore: tuple[str, ...] = option(
        (),
        "columns of the dataset to leave out; scoring then does not ask for them",
        "columns",
        metavar="COL,..",
        tags=(FIXED,),
    )
    monotone: tuple[str, ...] = option(
        (),
        "numeric columns with which every score must rise (+) or fall (-)",
        "columns",
        metavar="COL:+,COL:-",
        tags=_SHAPE,
    )

    embedding_dim: int = option(16, "width of each embedding", "model", least=1, most=_MAX_WIDTH, tags=_SHAPE)
    bottom_mlp: Sizes = option(
        (512, 256, 64),
        "hidden layers over the numbers; a last one of --embedding-dim follows",
        "model",
        metavar="512-256",
        least=1,
        most=_MAX_WIDTH,
        tags=_SHAPE,
    )
    top_mlp: Sizes = option(
        (512, 256),
        "hidden layers after the interaction; the logit follows",
        "model",
        metavar="512-256",
        least=1,
        most=_MAX_WIDTH,
        tags=(*_SHAPE, BODY),
    )
    interaction: str = option(
        "dot",
        "how the DLRM combines the embeddings; cross is DCNv2",
        "model",
        choices=("dot", "concat", "dot+concat", "cross"),
        tags=(*_SHAPE, BODY),
    )
    cross_layers: int = option(
        3,
        "layers of the cross network, or of attention",
        "model",
        least=1,
        most=1000,
        tags=(*_SHAPE, BODY),
        needs=_NEEDS_CROSS,
    )
    cross_rank: int = option(
        64, "rank of each cross layer", "model", least=1, most=_MAX_WIDTH, tags=(*_SHAPE, BODY), needs=_NEEDS_CROSS
    )
    experts: int = option(
        4,
        "experts that all outcomes share, in mmoe and ple (default: 4)",
        "model",
        least=1,
        most=1000,
        tags=(*_SHAPE, BODY),
    )
    numeric: str = option(
        "log",
        "log: log(1 + x), missing and negative as 0; standard: asinh, standardised",
        "model",
        choices=("log", "standard"),
        tags=_SHAPE,
    )
    numeric_buckets: int = option(
        0, "also embed each number by this many quantile buckets; 0 for none", "model", least=0, most=1024, tags=_SHAPE
    )
    numeric_values: int = option(
        0,
        "give this many of the most frequent numbers a row of their own, in place of their bucket's",
        "model",
        least=0,
        most=1 << 24,
        tags=_SHAPE,
        needs=("--numeric-buckets", lambda recipe: recipe.numeric_buckets or not recipe.numeric_values),
    )
    click_statistics: int = option(
        0,
        "add the count and click rate of this many columns and pairs of columns as inputs; 0 for none",
        "model",
        least=0,
        tags=_SHAPE,
    )
    min_count: int = option(
        1, "training rows that an id needs to get an embedding; rarer ids share one", "model", least=1, tags=_SHAPE
    )
    dropout: float = option(
        0.0,
        "share of the body's hidden units to drop in training",
        "model",
        least=0,
        most=0.99,
        tags=(MODEL, INHERITED, BODY),
    )
    batch_norm: bool = option(False, "normalise the body's hidden layers by batch", "model", tags=(*_SHAPE, BODY))
    init: str = option(
        "reference",
        "how weights are initialised; regression fits a linear model exactly, in place of training a network",
        "model",
        choices=("small", "reference", "regression"),
        tags=_SHAPE,
    )
    regression_l2: float = option(
        1.0,
        "the regression's penalty on the weights of ids, which scikit-learn calls 1/C (default: 1)",
        "model",
        above=0,
        needs=("--init regression", lambda recipe: recipe.init == "regression"),
    )
    unseen_ids: str = option(
        "initial",
        "the embedding of unseen ids, in a column where no training row reads it: its initial one, or the others' mean",
        "model",
        choices=("initial", "mean"),
        tags=(INHERITED,),
    )
    pretrained: tuple[str, ...] = option(
        (),
        "start a column's table from the vectors in a file: Parquet, CSV, or the text of word2vec or GloVe",
        "model",
        metavar="COL=FILE",
        repeatable=True,
    )
    freeze: tuple[str, ...] = option(
        (),
        "columns whose tables keep what --pretrained or --init-from gave",
        "model",
        metavar="COL,..",
        tags=(INHERITED,),
    )

    new_ids: tuple[str, ...] = option(
        (),
        "columns whose ids count as unseen in training until earlier rows, or other groups, have shown them",
        "drift",
        metavar="COL,..",
    )
    new_id_hours: float = option(
        0.0, "the most by which those rows must be earlier: how long a model is used", "drift", least=0
    )
    half_life_hours: float = option(
        0.0, "a row has half the weight of one that is so much later; 0 for equal weights", "drift", least=0
    )
    counter_dropout: float = option(
        0.2,
        "share of training rows that get no counters, so that the model can do without stale ones (default: 0.2)",
        "drift",
        least=0,
        most=1,
        tags=(INHERITED,),
    )
    row_order: str = option(
        "stored",
        "time takes the training rows from the earliest to the latest, and holds them in memory",
        "drift",
        choices=("stored", "time"),
    )
    leave_out: tuple[str, ...] = option(
        (),
        "columns that get no embeddings, and whose numbers are not read; an id keeps its click statistics",
        "drift",
        metavar="COL,..",
        tags=_SHAPE,
    )

    max_ids: int | None = option(
        None, "cap on rows per table; rarer values share the rare id", "large tables", least=3, tags=(MODEL, INHERITED)
    )
    qr_above: int | None = option(
        None,
        "store tables of more rows than this as quotient and remainder tables",
        "large tables",
        metavar="ROWS",
        least=1,
        tags=_SHAPE,
    )
    qr_collisions: int = option(
        4,
        "ids that share a quotient row (default: 4)",
        "large tables",
        least=2,
        most=2**31,
        tags=_SHAPE,
        needs=("--qr-above", lambda recipe: recipe.qr_above is not None),
    )
    mixed_widths: bool = option(
        False, "give larger tables narrower rows, which are projected to --embedding-dim", "large tables", tags=_SHAPE
    )
    narrow: tuple[str, ...] = option(
        (),
        "in place of --mixed-widths, the columns whose rows are --embedding-dim divided by N",
        "large tables",
        metavar="COL:N,..",
        tags=_SHAPE,
    )

    replica: int = option(
        0, "another random draw under the same --seed; trials and members each have one", "optimization", least=0
    )
    task_weights: tuple[float, ...] = option(
        (),
        "with several outcomes, the weight of each one's loss: labels, then targets (default: all 1)",
        "optimization",
        metavar="X,..",
        least=0,
        tags=(INHERITED,),
    )
    optimizer: str = option(
        "sgd", "for the MLPs", "optimization", choices=("sgd", "adamw", "adagrad"), tags=(INHERITED,)
    )
    learning_rate: float = option(0.1, "for the MLPs", "optimization", above=0, tags=(INHERITED,))
    weight_decay: float = option(0.0, "for the MLPs", "optimization", least=0)
    table_optimizer: str = option(
        "sgd",
        "sgd and row-wise adagrad update the rows in the batch; adam updates all",
        "optimization",
        choices=("sgd", "adagrad", "adam"),
        tags=(INHERITED,),
    )
    table_learning_rate: float = option(0.1, "for the tables", "optimization", above=0, tags=(INHERITED,))
    table_l2: float = option(
        0.0,
        "L2 penalty on every table row; adagrad applies it lazily, when a row is next used",
        "optimization",
        least=0,
        needs=(
            "--table-optimizer adagrad or adam",
            lambda recipe: recipe.table_optimizer != "sgd" or not recipe.table_l2,
        ),
    )
    schedule: str = option(
        "constant",
        "linear: down to 0; plateau: a tenth after each validation with no gain; frozen: always 0",
        "optimization",
        choices=("constant", "linear", "plateau", "frozen"),
    )
    warmup_steps: int = option(0, "steps over which the rates rise from 0", "optimization", least=0)
    validations_per_epoch: int = option(4, "how often to validate", "optimization", least=1)
    patience: int = option(
        0, "stop after this many validations with no gain; 0 never stops early", "optimization", least=0
    )
    precision: str | None = option(
        None,
        "of the MLPs while training (default: bf16 on a GPU that has it, and for large MLPs on a CPU that has it)",
        "optimization",
        choices=("float32", "bf16"),
    )
    plain: bool = option(False, "use plain float32 torch operations in place of the fast paths", "resources")
    loss: str | None = None
    """The name of the user's own. It takes Python, so it has no flag."""

    @property
    def user_module(self) -> dict[str, str]:
        """The option that the user gave a module for, if any, with its recorded value."""
        return {name: value for name in MODULE_OPTIONS if (value := getattr(self, name)).startswith(CUSTOM)}

    @property
    def stream_seed(self) -> int:
        """What seeds the weights, the order of rows and dropout."""
        return (self.seed + self.replica * 0x9E3779B97F4A7C15) % 2**63

    @property
    def fits_regression(self) -> bool:
        return self.init == "regression"

    @property
    def follows_time(self) -> bool:
        """Whether it needs rows that are cut by time."""
        return bool(self.half_life_hours or self.new_id_hours or self.row_order == "time")

    @property
    def width_divisors(self) -> dict[str, int]:
        divisors = {}
        for entry in self.narrow:
            name, _, divisor = entry.rpartition(":")
            if not (name and divisor.isdecimal() and int(divisor)):
                raise PipelineError(f"--narrow takes columns with whole numbers above 0, as in user:4, not {entry!r}.")
            divisors[name] = int(divisor)
        return divisors

    @property
    def monotone_signs(self) -> dict[str, int]:
        signs: dict[str, int] = {}
        for entry in self.monotone:
            name, _, sign = entry.rpartition(":")
            if not name or sign not in _SIGNS or name in signs:
                raise PipelineError(f"--monotone takes each column once, as in bid:+,price:-, and not {entry!r}.")
            signs[name] = _SIGNS[sign]
        return signs

    @property
    def hidden_columns(self) -> tuple[str, ...]:
        """Those that the embeddings, the bottom MLP and the click statistics must not read."""
        return (*self.ignore, *self.monotone_signs)

    def total_steps(self, rows: int) -> int:
        """The length of a run on this many training rows, unless it stops early."""
        limits = (self.epochs and self.epochs * -(-rows // self.batch_size), self.max_steps)
        return min(limit for limit in limits if limit)
