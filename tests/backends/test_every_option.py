"""Each option of a model gives the same result in the kernels as in torch, or is left to torch."""

import dataclasses

import pytest
import torch

from dlrm_pipeline.backends.cpu.conversion import compile_model
from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.options.declaration import option, options_of
from dlrm_pipeline.options.recipe import MODEL, Recipe
from tests.backends.test_fused import make_step
from tests.scoring.test_compiled import assert_compiled_agrees, random_model
from tests.support import accelerated

# For each option that has no list of choices, a value that changes the model, with any option that it needs.
VALUES = {
    "seed": {"seed": 3},
    "embedding_dim": {"embedding_dim": 5},
    "bottom_mlp": {"bottom_mlp": "9-4"},
    "top_mlp": {"top_mlp": "11"},
    "cross_layers": {"cross_layers": 1, "interaction": "cross"},
    "cross_rank": {"cross_rank": 3, "interaction": "cross"},
    "experts": {"experts": 2, "model": "mmoe"},
    "numeric_buckets": {"numeric_buckets": 3},
    "numeric_values": {"numeric_values": 4},
    "click_statistics": {"click_statistics": 5},
    "min_count": {"min_count": 40},
    "dropout": {"dropout": 0.3},
    "batch_norm": {"batch_norm": True},
    "leave_out": {"leave_out": "price,site"},
    "monotone": {"monotone": "price:+"},
    "max_ids": {"max_ids": 12},
    "qr_above": {"qr_above": 20},
    "qr_collisions": {"qr_collisions": 3, "qr_above": 20},
    "mixed_widths": {"mixed_widths": True},
    "narrow": {"narrow": "user_id:2"},
}
OPTIONS = options_of(Recipe, MODEL)
CHOICES = [{name: choice} for name, declared in OPTIONS.items() for choice in declared.choices]
CHOICES.remove({"model": "two-tower"})
# These have no use for the helpers' small layers.
OWN_SHAPE = [{"model": "dcnv3"}, {"model": "autoint"}, {"init": "regression"}]
UNSET = dict.fromkeys(("embedding_dim", "bottom_mlp", "top_mlp", "click_statistics"))
CASES = [*VALUES.values(), *(UNSET | choice if choice in OWN_SHAPE else choice for choice in CHOICES)]


def test_every_option_of_a_model_has_a_case():
    assert VALUES.keys() == {name for name, declared in OPTIONS.items() if not declared.choices}


@pytest.mark.parametrize("options", CASES, ids=str)
def test_training_gives_torchs_result(own_data, options):
    """The kernels draw other dropout masks, so test_fused.py covers those."""
    plain, fast = (make_step(own_data, **{"embedding_dim": 8} | options | {"dropout": None}) for _ in range(2))
    take_step = accelerated(fast)
    for rows in (slice(300), slice(200, 431)):
        batch = to_tensors(own_data.train[rows].arrays)
        torch.testing.assert_close(take_step(batch), plain(batch), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(fast.model.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", CASES, ids=str)
def test_scoring_gives_torchs_result(own_data, options):
    model = random_model(own_data, **options)
    if model.architecture.recipe.model == "dlrm" and "monotone" not in options:
        assert_compiled_agrees(model, own_data)
    else:
        assert compile_model(model) is None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterRecipe(Recipe):
    temperature: float = option(1.0, "an option that nobody has ported")


@pytest.mark.parametrize(("temperature", "uses_kernels"), [(1.0, True), (2.0, False)])
def test_a_new_option_is_left_to_torch_once_it_is_set(own_data, temperature, uses_kernels):
    step = make_step(own_data)
    recipe = LaterRecipe(**dataclasses.asdict(step.recipe), temperature=temperature)
    step.model.architecture = dataclasses.replace(step.model.architecture, recipe=recipe)
    assert isinstance(accelerated(step), FusedStep) == uses_kernels
    assert (compile_model(step.model) is not None) == uses_kernels
