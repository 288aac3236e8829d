"""What turns the vectors into logits: the base class of the models."""

from typing import ClassVar

from torch import Tensor, nn

from dlrm_pipeline import registry
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.options.user_code import CUSTOM


class Body(nn.Module):
    """Maps vectors [B, F, D] to a head for each outcome: [B] for one, and [B, K] for several.

    With numeric columns, vector 0 is the bottom MLP's output.
    To run on a GPU and to export, `forward` must not read values back to the host or branch on them.
    """

    options: ClassVar[tuple[str, ...]] = ()
    """The options tagged BODY that this body reads. Giving any other is an error."""
    is_light: ClassVar[bool] = False
    """Whether it takes far less time than the lookup of its vectors, which a back end should then speed up."""

    @classmethod
    def narrowed(cls, encoder: Encoder) -> Encoder:
        """The encoder of the columns that a network with this body reads. Raises if the data does not suit it."""
        return encoder

    def __init__(self, count: int, recipe: Recipe, outcomes: int) -> None:
        """`count` is F, `recipe.embedding_dim` is D, and `outcomes` is K."""
        super().__init__()

    @property
    def output_bias(self) -> Tensor:
        """The parameter [K] that is added to the heads last. Training starts it at each outcome's mean."""
        raise NotImplementedError


def body_class(model: str) -> type[Body]:
    """A user's model reads no options, so the base class stands for it."""
    body: type[Body] = Body if model.startswith(CUSTOM) else registry.find(registry.MODELS[model])
    return body
