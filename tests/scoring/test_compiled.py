"""The compiled forward pass, against torch."""

import copy
import pickle

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu.conversion import can_compile, compile_model
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.network import combine
from dlrm_pipeline.model.outputs import Calibration
from tests.support import own_log

PLAIN = {"embedding_dim": 8, "bottom_mlp": "16", "top_mlp": "20-7", "click_statistics": 0}


def random_model(data, **options):
    """Every weight is far from its first value, so that a term that is left out shows."""
    model, random = dp.DLRM(data, **PLAIN | options), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and not name.startswith(("numeric", "statistics", "outputs", "projections")):
                tensor += 0.2 * torch.rand(tensor.shape, generator=random) - (0 if "running_var" in name else 0.1)
    return model.eval()


def assert_compiled_agrees(model, data):
    """For single rows, for rows that share nothing, and for rows that share random sets of features."""
    compiled, random, specs = compile_model(model), np.random.default_rng(0), data.schema.arrays
    rows = next(data.splits["train"].blocks(700))
    batches = [{name: rows[name][:count] for name in ("dense", "sparse")} for count in (1, 5, 700)]
    for share in (0.2, 0.5, 0.5, 0.8, 0.8, 1.0):
        batches.append({name: rows[name][:27].copy() for name in ("dense", "sparse")})
        for name, array in batches[-1].items():
            for slots in specs[name].columns.values():
                array[:, slots] = array[random.integers(27), slots] if random.random() < share else array[:, slots]
    for batch in batches:
        expected = inference.predictions(model, batch)
        np.testing.assert_allclose(compiled.score_outcomes(batch), expected, rtol=5e-6, atol=1e-6)
    assert np.ptp(inference.predictions(model, batches[2])[:, 0]) > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"click_statistics": 6, "min_count": 60},
        {"interaction": "dot", "embedding_dim": 5, "numeric_values": 0},
        {"interaction": "concat", "batch_norm": True, "numeric_buckets": 0, "numeric_values": 0},
        {"interaction": "cross", "cross_rank": 3},
        {"qr_above": 20, "max_ids": 45},
        {"narrow": "user_id:2,tags:4"},
        {"preset": "dlrm-kaggle"},
    ],
    ids=str,
)
def test_each_kind_of_dlrm_scores_as_in_torch(own_data, options):
    assert_compiled_agrees(random_model(own_data, **options), own_data)


def test_an_ensemble_of_many_columns_scores_as_in_torch(data):
    members = [random_model(data, click_statistics=9), random_model(data, embedding_dim=20, interaction="dot")]
    assert_compiled_agrees(combine(members).eval(), data)


def test_vectors_and_hashed_ids_score_as_in_torch(prepare):
    frame = own_log(900).assign(
        image=lambda own: [[price, ad, 1.0] for price, ad in zip(own.price, own.ad_id, strict=True)]
    )
    data = prepare(frame, vector="image", hash_size=50)
    assert_compiled_agrees(random_model(data, max_ids=20, click_statistics=4), data)


def test_histories_outcomes_and_a_calibration_score_as_in_torch(shop_run):
    data = shop_run.training_data()
    model = combine([random_model(data), random_model(data, interaction="dot")]).eval()
    assert_compiled_agrees(model, data)
    model.calibration = Calibration([0.8, 0.5, 1.1], [-1.0, 0.5, 0.5], data.schema.outcomes)
    assert_compiled_agrees(model, data)


def test_other_bodies_and_layers_of_the_users_own_are_left_to_torch(own_data):
    changed = random_model(own_data)
    assert can_compile(changed)
    changed.body.top = torch.nn.Sequential(changed.body.top, torch.nn.Tanh())
    assert not can_compile(changed) and not can_compile(dp.DLRM(own_data, model="deepfm"))


@pytest.mark.parametrize("change", ["weight", "layer"])
def test_a_changed_model_is_scored_by_load_and_leaves_its_run_as_it_was(own_run, change):
    run, rows = dp.load(own_run.path), own_log(9)
    before = run.predict(rows)
    assert run.compiled_model() is not None
    if change == "layer":
        run.model.body.top.layers[-1] = torch.nn.Linear(32, 1)
    else:
        run.model.body.top.layers[-1].bias.data += 1
    assert np.abs(dp.load(run.model).predict(rows) - before).max() > 0.01
    np.testing.assert_array_equal(run.predict(rows), before)
    assert run.compiled_model() is not None


def test_a_copy_of_a_warm_model_has_no_address_of_the_original(own_run):
    run, rows = dp.load(own_run.path), own_log(9)
    expected = run.predict(rows)
    copies = [copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    run.model.embeddings.groups[0].weight.data.zero_()
    for one in copies:
        np.testing.assert_allclose(one.predict(rows), expected, atol=1e-6)
