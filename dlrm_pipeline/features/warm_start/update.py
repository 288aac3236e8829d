"""The recipe of an update: a model that has learned many rows goes on with fewer new ones."""

from typing import Any

from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.run_records import RunRecord

# Up to so many times the rows that a model has learned are an update. More are a log of their own.
_UPDATE_FACTOR = 3
# An update of fewer steps never reaches the full rates, so that the noise of a few rows moves the model little.
_WARMUP_STEPS = 20


def update_choices(old: Recipe, earlier: RunRecord, data: Data) -> dict[str, Any]:
    """What replaces the first guess, which would treat the new rows as a small log of their own.

    That would mean several epochs, which memorise them, and penalties so strong that they erase what was learned.
    """
    learned_rows, is_same_data = earlier.learned_rows, earlier.data and earlier.data.fingerprint == data.fingerprint
    if old.preset != "auto" or is_same_data or data.rows["train"] > _UPDATE_FACTOR * learned_rows:
        return {}
    # The penalties are fixed amounts for all the rows that a model learns, so they fade as the days add up.
    fading = learned_rows / (learned_rows + data.rows["train"])
    choices: dict[str, Any] = {
        "epochs": 1,
        "warmup_steps": _WARMUP_STEPS,
        "batch_size": old.batch_size,
        "weight_decay": float(f"{old.weight_decay * fading:.3g}"),
        "table_l2": float(f"{old.table_l2 * fading:.3g}"),
    }
    if old.new_ids and data.folds.is_timed:
        # One day shows little of how ids come and go. The model is used until the next update, which may be late.
        choices |= {"new_ids": old.new_ids, "new_id_hours": max(old.new_id_hours, round(2 * data.folds.hours, 1))}
    return choices
