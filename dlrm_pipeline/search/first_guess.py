"""The `auto` preset's first guess at a recipe, from measurements of the dataset.

docs/reference/accuracy.md has the evidence.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from dlrm_pipeline.base.durations import HOUR
from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.features.statistics.selection import select_statistics
from dlrm_pipeline.model.numeric import even_sample, frequent_value_keys
from dlrm_pipeline.options.preprocessing import USUAL_MIN_COUNT
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.storage.split import Split


@dataclass(frozen=True)
class DataProfile:
    """What the first guess knows of a dataset."""

    rows: int
    validation_rows: int
    vectors: int
    frequent_values: int = 0
    """Numbers that repeat often enough to learn a row for."""
    rare_share: float = 0.0
    """In the column where it is largest, the share of rows whose id is rare."""
    single_gain: float = 0.0
    """The share of the log loss that the click rates of single columns remove."""
    pair_gain: float = 0.0
    """The share of the rest that those of pairs of columns remove."""
    useful_statistics: int = 0
    has_history: bool = False
    has_counters: bool = False
    is_timed: bool = False
    columns_with_turnover: tuple[str, ...] = ()
    """Those whose ids come and go, with time or with the groups of rows."""
    hours_in_use: float = 0.0


# Below so many rows: epochs, the tables' rate, their L2 times the rows, and the top MLP. Few rows need more
# passes to take enough steps, and so a lower rate and a higher penalty.
_BY_SIZE = (
    (30_000, 6, 0.05, 200, (64,)),
    (300_000, 3, 0.05, 100, (64,)),
    (20_000_000, 2, 0.1, 40, (256,)),
    (math.inf, 1, 0.1, 40, (512, 256)),
)
_MAX_VECTORS_FOR_DOT = 128
_FEW_VECTORS = 16
_MAX_FREQUENT_VALUES = 4096
_STRONG_SIGNAL, USEFUL_GAIN, _MANY_RARE_IDS = 0.2, 0.02, 0.01
_MAX_ROWS_FOR_STATISTICS = 5_000_000
_MIN_ROWS_FOR_DRIFT, _ROWS_FOR_ONE_EPOCH, _ROWS_FOR_TWO_EPOCHS = 30_000, 300_000, 1_000_000


def first_guess(dataset: Data, hidden_columns: tuple[str, ...]) -> Recipe:
    data = measure_data(dataset, hidden_columns)
    rows = data.rows
    _, epochs, table_rate, table_penalty, top_mlp = next(stage for stage in _BY_SIZE if rows < stage[0])
    batch_size = 2 ** min(max(round(math.log2(1.3 * math.sqrt(rows))), 5), 16)
    # Statistics of earlier rows also tell how an id's rate holds up over time, which an embedding cannot.
    can_learn_drift = data.is_timed and rows >= _MIN_ROWS_FOR_DRIFT
    gain = data.single_gain if can_learn_drift or (data.is_timed and data.columns_with_turnover) else 0.0
    uses_statistics = max(gain, data.pair_gain) > USEFUL_GAIN and rows <= _MAX_ROWS_FOR_STATISTICS
    recipe = Recipe(
        preset="auto",
        bottom_mlp=(64,),
        top_mlp=top_mlp,
        batch_size=batch_size,
        interaction="dot+concat" if data.vectors <= _MAX_VECTORS_FOR_DOT else "concat",
        numeric="standard",
        numeric_buckets=32,
        numeric_values=min(data.frequent_values, _MAX_FREQUENT_VALUES),
        click_statistics=data.useful_statistics if uses_statistics else 0,
        min_count=USUAL_MIN_COUNT if data.rare_share > _MANY_RARE_IDS else 1,
        init="small",
        unseen_ids="mean",
        new_ids=data.columns_with_turnover,
        new_id_hours=data.hours_in_use,
        epochs=epochs,
        optimizer="adamw",
        learning_rate=4e-3,
        table_optimizer="adagrad",
        table_learning_rate=table_rate,
        schedule="linear",
        # Validating takes no more than about a sixth of the time.
        validations_per_epoch=min(max(round(rows / max(2 * data.validation_rows, 1)), 1), 4),
        # Both penalties are fixed amounts for a whole run, so that they fade as the data grows.
        weight_decay=two_digits(min(700 / (epochs * math.ceil(rows / batch_size)), 2)),
        table_l2=two_digits(table_penalty / rows),
    )
    if data.single_gain > _STRONG_SIGNAL:
        recipe = _for_strong_signal(recipe, data)
    if can_learn_drift:
        recipe = _for_drift(recipe, data)
    if data.has_counters:
        recipe = _for_counters(recipe, data, epochs)
    return _for_history(recipe, data) if data.has_history and data.vectors <= _FEW_VECTORS else recipe


def _for_strong_signal(recipe: Recipe, data: DataProfile) -> Recipe:
    """Where labels are predictable there is less noise to guard against, and more detail to fit."""
    return dataclasses.replace(
        recipe,
        embedding_dim=32 if data.vectors <= _FEW_VECTORS and not recipe.click_statistics else 16,
        top_mlp=(64,) if data.rows < _MAX_ROWS_FOR_STATISTICS else recipe.top_mlp,
        epochs=min(recipe.epochs or 1, 4 if data.rows < 100_000 else 2),
        batch_size=min(2 * recipe.batch_size, 1 << 16),
        learning_rate=8e-3,
        table_learning_rate=0.2 if data.rows >= 300_000 else 0.1,
        weight_decay=two_digits(recipe.weight_decay / 20),
    )


def _for_drift(recipe: Recipe, data: DataProfile) -> Recipe:
    """For rows that are cut by time."""
    if data.columns_with_turnover and data.rows >= _ROWS_FOR_ONE_EPOCH:
        # A second pass would mostly memorise ids that are gone when the model is used.
        recipe = dataclasses.replace(recipe, epochs=1)
    if not recipe.click_statistics:
        return recipe
    # The statistics hold each id's own rate. Its embedding need only follow what many of its rows show beyond that.
    rate = min(2 * recipe.table_learning_rate, 0.2)
    return dataclasses.replace(recipe, table_learning_rate=rate, table_l2=two_digits(3 * recipe.table_l2))


def _for_counters(recipe: Recipe, data: DataProfile, usual_epochs: int) -> Recipe:
    """Most of the signal is then in the numbers. The MLPs need more steps to learn it, and memorise little."""
    epochs = max(usual_epochs, 3) if data.rows < _ROWS_FOR_TWO_EPOCHS else usual_epochs
    return dataclasses.replace(recipe, epochs=epochs, weight_decay=two_digits(recipe.weight_decay / 4))


def _for_history(recipe: Recipe, data: DataProfile) -> Recipe:
    """Beside few other columns, most of what can be learned is which items go together, and the tables hold that."""
    return dataclasses.replace(
        recipe,
        embedding_dim=64 if data.vectors <= _FEW_VECTORS // 2 and data.rows < _MAX_ROWS_FOR_STATISTICS else 32,
        top_mlp=(64,) if data.rows < _MAX_ROWS_FOR_STATISTICS else recipe.top_mlp,
        epochs=min(recipe.epochs or 1, 4 if data.rows < 100_000 else 2),
        table_learning_rate=0.3,
        table_l2=two_digits(15 / data.rows),
        min_count=1,
    )


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


# Of a column's values, the share that must be new: in all, or beyond what their rarity explains. Hiding new ids costs
# each id its first rows, which does not pay where few are new.
_MANY_NEW, _MIN_TURNOVER = 0.1, 0.03
_SAMPLE_ROWS = 100_000


def columns_with_turnover(data: Data) -> tuple[str, ...]:
    """The columns whose ids come and go with time or with the groups, the one with the most new ids first."""
    if PLACES not in data.record.arrays or data.encoder.hash_size:
        return ()
    shares = data.folds.new_id_shares(data.schema, data.splits["train"])
    names = [name for name, (new, by_rarity) in shares.items() if new > _MANY_NEW or new - by_rarity > _MIN_TURNOVER]
    return tuple(sorted(names, key=lambda name: -shares[name][0]))


def hours_in_use(data: Data) -> float:
    """How long after its last training row a model is used: twice as long as the validation rows go on.

    Their last tenth may hold stray times. With no such rows, it is what the default split would give.
    """
    if not data.folds.is_timed:
        return 0.0
    if not data.rows["val"]:
        return two_digits(data.folds.hours / 4)
    train, val = (Split({PLACES: data.arrays[name][PLACES]}).sample(_SAMPLE_ROWS)[PLACES] for name in ("train", "val"))
    hours = float(np.quantile(val, 0.9) - np.quantile(train, 0.999)) / HOUR
    return two_digits(min(max(2 * hours, 0), data.folds.hours / 2))


def measure_data(data: Data, hidden_columns: tuple[str, ...]) -> DataProfile:
    """Measure the training rows. Of the validation rows only the times are read, and of the test rows nothing."""
    schema, encoder, selection = data.schema, data.encoder, select_statistics(data, hidden_columns)
    hidden = schema.with_dependents(hidden_columns)
    roles = {column.role for column in schema.inputs if column.name not in hidden}
    numbers = even_sample(data.splits["train"], len(schema.scalars))
    pooled = [feature for feature in schema.features if not feature.is_borrowing]
    counts = (
        [] if encoder.hash_size else [encoder.counts(name)[FIRST_ID:] for name in encoder.vocabularies.keys() - hidden]
    )
    rare_shares = [column[column < USUAL_MIN_COUNT].sum() / max(column.sum(), 1) for column in counts]
    return DataProfile(
        rows=data.rows["train"],
        validation_rows=data.rows["val"],
        vectors=1
        + len(schema.having("vector"))
        + len(pooled)
        + len(schema.scalars)
        + 2 * len(schema.having("history")),
        frequent_values=len(frequent_value_keys(numbers[:, [name not in hidden for name in schema.scalars]])),
        rare_share=0.0 if encoder.min_count else float(max(rare_shares, default=0)),
        single_gain=selection.single_gain,
        pair_gain=selection.pair_gain,
        useful_statistics=selection.useful,
        has_history="history" in roles,
        has_counters="counter" in roles,
        is_timed=data.folds.is_timed,
        columns_with_turnover=tuple(name for name in columns_with_turnover(data) if name not in hidden),
        hours_in_use=hours_in_use(data),
    )
