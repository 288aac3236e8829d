"""Where the core finds the parts that only some jobs need. Each is imported when it is first used.

A new role, model or feature is a class in a file of its own, and one line here.
"""

from collections.abc import Collection
from importlib import import_module
from typing import Any, NamedTuple

# Subclasses of `Column`. A column whose role is not given gets the first of these that recognises its values.
ROLES = {
    "time": "columns.time.Time",
    "vector": "features.vectors.column.Vector",
    "list": "columns.lists.List",
    "dense": "columns.number.Number",
    "categorical": "columns.category.Category",
    "text": "columns.lists.Text",
    "history": "features.histories.column.History",
    "counter": "features.counters.column.Counter",
    "position": "features.position.column.Position",
    "clock": "columns.time.Clock",
    "label": "columns.outcomes.Label",
    "target": "columns.outcomes.Target",
    "implicit": "features.retrieval.column.Implicit",
    "weight": "columns.outcomes.Weight",
    "ignore": "columns.column.Ignored",
}

# Subclasses of `Body`, by the value of --model.
MODELS = {
    "dlrm": "model.bodies.dlrm.DLRMBody",
    "deepfm": "model.bodies.deepfm.DeepFM",
    "dcnv3": "model.bodies.dcnv3.DCNv3",
    "finalmlp": "model.bodies.finalmlp.FinalMLP",
    "autoint": "model.bodies.autoint.AutoInt",
    "masknet": "model.bodies.masknet.MaskNet",
    "mmoe": "model.bodies.mmoe.MMoE",
    "ple": "model.bodies.ple.PLE",
    "two-tower": "features.retrieval.towers.TwoTowers",
}


class Task(NamedTuple):
    """The parts of a job that depend on what is to be learned."""

    first_guess: str
    plan_search: str
    finish: str
    """Trains a job's models, measures the result and saves it."""
    run: str
    """The class of an open run."""


_PREDICTION = Task(
    "search.first_guess.first_guess", "search.budget.plan_search", "jobs.finish.train_and_finish", "scoring.run.Run"
)
# By the role of the first outcome.
TASKS = {
    "label": _PREDICTION,
    "target": _PREDICTION,
    "implicit": Task(
        "features.retrieval.training.first_guess",
        "features.retrieval.training.refuse_search",
        "features.retrieval.finish.train_and_finish",
        "features.retrieval.run.RetrievalRun",
    ),
}

# In the four tables below, a key is an option or a role. A job gets the class if it sets that option, or if a column
# has that role. The classes are applied in the order of their table.

# Subclasses of `PreprocessingFeature`.
PREPROCESSING_FEATURES = {
    "impressions": "features.ad_reports.totals.TotalsPreprocessing",
    "weight": "features.ad_reports.totals.TotalsPreprocessing",
    "slate": "features.slates.slates.SlatePreprocessing",
    "clicks": "features.click_tables.click_tables.ClickTablePreprocessing",
    "join": "features.joins.joins.JoinPreprocessing",
    "implicit": "features.retrieval.preprocessing.ImplicitPreprocessing",
    "history": "features.histories.building.HistoryPreprocessing",
    "per": "features.histories.building.HistoryPreprocessing",
    "event_delay": "features.counters.building.CounterPreprocessing",
    "counters": "features.counters.building.CounterPreprocessing",
    "counter": "features.counters.building.CounterPreprocessing",
}

# Subclasses of `Enricher`. An encoder also gets one if it holds files whose names begin with the key.
ENRICHERS = {
    "weight": "features.ad_reports.totals.Totals",
    "slate": "features.slates.slates.SavedSlate",
    "clicks": "features.click_tables.click_tables.ClickTables",
    "join": "features.joins.joins.Joins",
    "implicit": "features.retrieval.positives.Positives",
    "history": "features.histories.events.SavedHistories",
    "counter": "features.counters.state.SavedCounters",
    "position": "features.position.absent.AbsentPositions",
}

# Subclasses of `NetworkPart`.
NETWORK_PARTS = {
    "vector": "features.vectors.projection.Projections",
    "narrow": "features.small_tables.mixed_widths.Widening",
    "factored": "features.small_tables.quotients.QuotientRemainder",
    "history": "features.histories.attention.Histories",
    "click_statistics": "features.statistics.layer.ClickStatistics",
    "position": "features.position.effects.SlotEffects",
    "monotone": "features.monotone.ramps.Ramps",
    "hidden_columns": "features.ignoring.blanking.Blanking",
}

# Subclasses of `TrainingFeature`.
TRAINING_FEATURES = {
    "implicit": "features.retrieval.training.RetrievalTraining",
    "mixed_widths": "features.small_tables.mixed_widths.MixedWidths",
    "narrow": "features.small_tables.mixed_widths.MixedWidths",
    "click_statistics": "features.statistics.counting.StatisticsTraining",
    "fits_regression": "features.regression.fitting.RegressionTraining",
    "pretrained": "features.pretrained.tables.Pretrained",
    "freeze": "features.pretrained.tables.Freezing",
    "new_ids": "features.recency.new_ids.NewIds",
    "follows_time": "features.recency.weighting.Recency",
    "counter": "features.counters.dropout.CounterDropout",
    "position": "features.position.estimate.SlotEstimate",
    "monotone": "features.monotone.ramps.MonotoneTraining",
    "hidden_columns": "features.ignoring.blanking.Ignoring",
    "loss": "features.user_code.losses.UserLossTraining",
}

# Subclasses of `Backend`, by the type of the device. Any other device gets the plain one.
BACKENDS = {"cpu": "backends.cpu.backend.CpuBackend", "cuda": "backends.cuda.backend.CudaBackend"}

# Functions that take the `Roles` of a log whose label is not found, and say if its clicks seem to be somewhere else.
LABEL_ADVICE = {
    "impressions": "features.ad_reports.advice.advice",
    "slate": "features.slates.layout.advice",
    "clicks": "features.click_tables.click_tables.advice",
}

# Single functions and classes that only some jobs call.
SEARCH = "search.search.Search"
LOAD, LOAD_SCORER = "scoring.load.load", "scoring.load.load_scorer"
OPEN_ARRAYS = "features.peer_arrays.source.open_arrays"
OPEN_OBJECTS = "features.objects.objects.with_keys_as_columns"
COMPILE_MODEL = "backends.cpu.conversion.compile_model"
USER_BODY = "features.user_code.modules.build_user_body"
NAME_USER_MODULE = "features.user_code.modules.with_module_name"
WARM_START = "features.warm_start.restoring.start_from"
UPDATE_CHOICES = "features.warm_start.update.update_choices"
RANKS = "backends.distributed.exchanges.join_ranks"
RANKS_BACKEND = "backends.distributed.ranks.RanksBackend"
TORCH_DATASET = "loading.dataset.ClickDataset"
"""Opening a dataset does not import torch, and `data.train` does."""


def find(path: str) -> Any:
    """Import what an entry above names."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{__package__}.{module}"), name)


def find_wanted(table: dict[str, str], options: object, present: Collection[str] = ()) -> list[Any]:
    """The classes of a table whose key is an attribute that `options` has set, or is among `present`."""
    paths = (path for key, path in table.items() if getattr(options, key, None) or key in present)
    return [find(path) for path in dict.fromkeys(paths)]
