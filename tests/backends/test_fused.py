"""The fused CPU step against autograd."""

import dataclasses
import threading
from unittest import mock

import numpy as np
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cpu import backend
from dlrm_pipeline.backends.cpu.backend import CpuBackend
from dlrm_pipeline.backends.cpu.fused_step import FusedStep
from dlrm_pipeline.backends.cpu.team import Team
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model import devices
from dlrm_pipeline.model.devices import CPU, using_threads
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training.backend import uses_bf16
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.support import SMALL, accelerated, assert_same_weights, own_log, uses_fast_paths, wait_until

# SGD shows a wrong gradient at its true size. Adam would hide a wrong scale.
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0.01, "batch_size": 300}


def make_step(data, training=None, **shape):
    model = dp.DLRM(data, **{"init": "reference", "bottom_mlp": "19", "top_mlp": "37-5"} | shape)
    recipe = dataclasses.replace(model.architecture.recipe, **SGD | (training or {}))
    model.architecture = dataclasses.replace(model.architecture, recipe=recipe)
    step = Step(model, World(CPU), data)
    step.set_rates(1.0)
    return step


def state_of(step):
    (tables,) = step.tables.values()
    return step.model.state_dict(), step.dense_optimizer_state(), tables.state, tables.steps


def assert_steps_agree(data, threads=1, training=None, **shape):
    plain, fused = (make_step(data, training, **shape) for _ in range(2))
    with using_threads(threads):
        take_step = accelerated(fused)
    assert isinstance(take_step, FusedStep)
    for rows in (slice(300), slice(200, 500), slice(7, 138), slice(5, 6)):
        batch = to_tensors(data.train[rows].arrays)
        torch.testing.assert_close(take_step(batch), plain(batch), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(state_of(fused), state_of(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("interaction", ["dot", "dot+concat", "concat", "cross"])
@pytest.mark.parametrize(("width", "threads"), [(1, 1), (16, 2), (21, 3)])
def test_each_interaction_with_lists_and_weights(own_data, interaction, width, threads):
    assert_steps_agree(own_data, threads, interaction=interaction, embedding_dim=width)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"numeric": "log", "numeric_buckets": 0, "top_mlp": "300", "bottom_mlp": "270-3"},
        {"numeric_buckets": 5, "numeric_values": 0, "max_ids": 20},
        {"click_statistics": 30, "min_count": 3},
    ],
)
def test_each_kind_of_input(data, shape):
    assert_steps_agree(data, 2, **shape)


@pytest.mark.parametrize(
    "training",
    [
        {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.5},
        {"optimizer": "adagrad", "learning_rate": 1e-3},
        {"table_optimizer": "sgd", "table_l2": 0},
        {"table_optimizer": "adam", "table_learning_rate": 1e-3},
    ],
)
def test_each_optimizer(own_data, training):
    assert_steps_agree(own_data, 2, training)


def test_hashed_ids_down_sampling_extreme_numbers_and_no_numbers(prepare):
    rows = own_log(1500)
    assert_steps_agree(prepare(rows.drop(columns=["price", "w"]), hash_size=40, keep_negatives=0.5), max_ids=17)
    rows["price"] = np.resize([-3e38, -2.5, -1e-20, 0, 1e-7, 0.1, 7, 2.0**40, 3e38, np.nan], len(rows))
    assert_steps_agree(prepare(rows, dense="price"), click_statistics=12)


def test_an_extended_vocabulary_with_rare_ids_among_its_frequent_ones(prepare):
    first = prepare(own_log(100), ignore="w")
    data = prepare(own_log(800, seed=1), extend=first)
    assert make_step(data, min_count=14).model.embeddings.has_row is not None
    assert_steps_agree(data, min_count=14)


def test_dropout_equals_autograd_with_the_same_masks(own_data, monkeypatch):
    plain, fused = (make_step(own_data, dropout=0.3) for _ in range(2))
    batch, layers, masks = to_tensors(own_data.train[:300].arrays), iter((2, 3)), []
    torch.manual_seed(1)
    seed = int(torch.randint(2**62, ()))

    def dropout(values, rate, _):
        hashes = mix_array(np.arange(values.numel()) + seed + (next(layers) << 48))
        masks.append(torch.from_numpy(hashes >= rate * 2.0**64).view(values.shape))
        return values * masks[-1] / (1 - rate)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    torch.manual_seed(1)
    torch.testing.assert_close(FusedStep(fused)(batch), plain(batch))
    torch.testing.assert_close(state_of(fused), state_of(plain), atol=1e-5, rtol=1e-4)
    assert masks[0].float().mean() == pytest.approx(0.7, abs=0.02)


def test_resuming_on_several_threads_with_dropout_changes_no_bit(own_data, fit, tmp_path, monkeypatch):
    options, steps, original = (
        {"threads": 3, "dropout": 0.2, "checkpoint_every": 5},
        iter(range(12)),
        FusedStep.__call__,
    )
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(FusedStep, "__call__", lambda *arguments: (next(steps), original(*arguments))[1])
        dp.train(own_data, tmp_path / "run", **SMALL | options)
    assert_same_weights(dp.train(own_data, tmp_path / "run", resume=True, **SMALL | options), fit(own_data, **options))


@pytest.mark.parametrize("shape", [{"batch_norm": True}, {"qr_above": 20}, {"model": "deepfm"}])
def test_other_models_are_left_to_torch(own_data, shape):
    step = make_step(own_data, **shape)
    assert accelerated(step) is step and uses_fast_paths(step.model)


def test_vector_columns_are_left_to_torch(prepare):
    rows = own_log(300)
    step = make_step(prepare(rows.assign(image=[[0.5, n / 7] for n in range(300)]), vector="image"))
    assert accelerated(step) is step


def test_bf16_is_the_default_for_large_products_on_a_processor_that_has_it(own_data, fit, monkeypatch):
    def dtype(**options):
        fit(own_data, **{"max_steps": 1, "top_mlp": "700-700", "batch_size": 1024} | options)
        return dtypes.pop()

    dtypes = []
    monkeypatch.setattr(
        CpuBackend, "accelerate", lambda _, step, *__: dtypes.append(step.dtype) or (lambda _: torch.ones(()))
    )
    monkeypatch.setattr(devices, "supports_bf16", lambda _: True)
    assert dtype() == torch.bfloat16 and not uses_bf16(Recipe(plain=True, batch_size=1024), CPU, 10**6)
    for change in ({"top_mlp": "64"}, {"batch_size": 512}, {"precision": "float32"}):
        assert dtype(**change) == torch.float32
    monkeypatch.setattr(devices, "supports_bf16", lambda _: False)
    assert dtype() == torch.float32


def test_threads_that_never_get_a_core_hold_up_nothing_and_change_no_bit(own_data, fit, monkeypatch):
    together = fit(own_data, threads=3, dropout=0.2)
    monkeypatch.setattr(Team, "_help", lambda *_: None)
    assert_same_weights(fit(own_data, threads=3, dropout=0.2), together)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"max_steps": 20}, False),
        ({"max_steps": 21}, True),
        ({"max_steps": 20, "epochs": 20, "batch_size": 4096}, True),
        ({"max_steps": 20, "members": 2}, True),
    ],
    ids=["brief", "many steps", "many rows", "several models"],
)
def test_a_brief_job_does_not_wait_for_the_compiler(data, fit, monkeypatch, options, is_fused):
    monkeypatch.setattr(backend, "MAX_UNCOMPILED_STEPS", 20)
    with mock.patch.object(CpuBackend, "accelerate", autospec=True, side_effect=CpuBackend.accelerate) as accelerate:
        fit(data, **options)
    assert accelerate.called == is_fused


def test_a_brief_job_learns_what_the_fused_step_would_and_resumes_bit_for_bit(own_data, fit, tmp_path, monkeypatch):
    options, steps, original = {"max_steps": 20, "checkpoint_every": 5}, iter(range(12)), Step.__call__
    fused = fit(own_data, **options)
    monkeypatch.setattr(backend, "MAX_UNCOMPILED_STEPS", 20)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Step, "__call__", lambda *arguments: (next(steps), original(*arguments))[1])
        dp.train(own_data, tmp_path / "run", **SMALL | options)
    resumed = dp.train(own_data, tmp_path / "run", resume=True, **SMALL | options)
    assert_same_weights(resumed, fit(own_data, **options))
    np.testing.assert_allclose(resumed.predict(own_log(50)), fused.predict(own_log(50)), atol=1e-5)


def test_its_threads_end_with_it(own_data):
    before = set(threading.enumerate())
    with using_threads(3):
        take_step = FusedStep(make_step(own_data))
    take_step(to_tensors(own_data.train[:300].arrays))
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del take_step
    wait_until(lambda: not any(helper.is_alive() for helper in helpers))
