"""`DLRM`: the model for a training loop of the user's own."""

from typing import Any

from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.features.statistics.counting import fit_statistics
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.training import ModelOptions
from dlrm_pipeline.options.user_code import pop_user_code
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.storage.folds import PLACES
from dlrm_pipeline.training.feature import TrainingFeatures
from dlrm_pipeline.training.recipes import choose_recipe


class DLRM(Network):
    """An ordinary `nn.Module` that gives logits. It is sized for the dataset `data`, and takes train's model options.

    Example:
        >>> dp.DLRM(data, embedding_dim=8)(dp.collate(data.train[:5])).shape
        torch.Size([5])
    """

    @with_options(ModelOptions)
    def __init__(self, data: Data, **keywords: Any) -> None:
        """`model` and `interaction` may also be modules or classes of your own, as for `train`."""
        if not isinstance(data, Data):
            raise PipelineError(f"DLRM takes the dataset that open_data gives, not a {type(data).__name__}.")
        if data.schema.label.is_computed:
            raise PipelineError("A DLRM needs an outcome to predict, and this log has none. Pass it to train.")
        if "loss" in (code := pop_user_code(keywords)):
            raise PipelineError("DLRM takes no loss: apply it in your loop, or pass it to train.")
        choices = ModelOptions.parse(keywords).choices
        # A `Batch` does not say where its rows stand in time or in their groups, which click statistics must know.
        has_places = PLACES in data.record.arrays
        recipe = choose_recipe(data, {"click_statistics": 0} | choices if has_places else choices, code)
        if has_places and recipe.click_statistics:
            warn(
                "In your own loop, click statistics let a row read the labels of later rows and of its own group. "
                "Leave out click_statistics, or use train."
            )
        count, hidden = recipe.click_statistics, recipe.hidden_columns
        shared = [fit_statistics(data, count, by_hash=True, hidden=hidden)] if count else []
        super().__init__(Architecture.of(recipe, data.encoder), Placement(), code, shared)
        self.data_reference = data.reference
        self.initialize(data)
        for feature in TrainingFeatures(data.schema).of(recipe):
            feature.start(self, data, is_continued=False)
