"""The GPU path, as far as it can be checked on a CPU."""

import dataclasses
import platform
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.distributed import exchanges
from dlrm_pipeline.features.statistics.counting import fit_statistics
from dlrm_pipeline.loading.collate import to_device, to_tensors
from dlrm_pipeline.model import devices
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Place, Placement
from dlrm_pipeline.options.recipe import Recipe
from dlrm_pipeline.training import world
from dlrm_pipeline.training.backend import uses_bf16, uses_tf32
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.world import World
from tests.support import MODELS, accelerated, uses_fast_paths

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    "choices",
    [
        {},
        *({"preset": name} for name in ("mlperf", "mlperf-dcnv2", "bars")),
        *({"model": name} for name in MODELS),
        {"qr_above": 20, "max_ids": 30},
        {"click_statistics": 5, "min_count": 50, "dropout": 0.1, "batch_norm": True},
    ],
    ids=str,
)
def test_the_step_reads_nothing_back_and_has_no_stray_tensor(own_data, choices, fast):
    """On the meta device `.item()`, shapes that depend on values and CPU tensors all raise.

    The fast paths here are those of the layers. test_kernels.py covers the Triton kernels.
    """
    architecture = Architecture.of(choose_recipe(own_data, choices, None), own_data.encoder)
    step = Step(Network(architecture, Placement(META), None, [fit_statistics(own_data, 5)]), World(META), own_data)
    step.use_fast_paths(fast)
    step.set_rates(0.5)
    loss = step(to_device(to_tensors(own_data.train[:64].arrays, torch.int32), META))
    assert loss.is_meta and loss.shape == ()


def test_rows_past_32_bits_are_addressed_exactly(own_data):
    architecture = dp.DLRM(own_data, embedding_dim=1, numeric_buckets=0).architecture
    architecture = dataclasses.replace(architecture, id_counts=(2**31 - 1,) * len(architecture.id_counts))
    # This rank does not own the tables, so it has their offsets and allocates none of their rows.
    model = Network(architecture, Placement(places=dict.fromkeys(architecture.tables, Place(owner=1))))
    rows = model.embeddings.groups[0].rows(model.table_indices({"sparse": torch.full((1, 8), 2**31 - 2)}))
    assert rows[0, [0, 1, 4]].tolist() == [2**31 - 2, 2**32 - 3, 5 * 2**31 - 6]


@pytest.mark.parametrize(
    ("options", "bf16", "tf32"),
    [({}, True, True), ({"precision": "float32"}, False, False), ({"plain": True}, False, False)],
)
def test_float32_and_plain_are_exact_on_a_gpu(monkeypatch, options, bf16, tf32):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    settings = Recipe(**options), torch.device("cuda")
    assert (uses_bf16(*settings), uses_tf32(*settings)) == (bf16, tf32)


@pytest.fixture
def backends():
    yield torch.backends
    torch.backends.fp32_precision, torch.backends.cudnn.allow_tf32 = "none", True


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize(
    "set_as_a_user",
    [
        lambda backends: None,
        lambda backends: setattr(backends, "fp32_precision", "tf32"),
        lambda backends: setattr(backends, "fp32_precision", "ieee"),
        lambda backends: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda backends: setattr(backends.cudnn, "allow_tf32", False),
    ],
)
def test_tf32_is_set_and_put_back_whichever_interface_the_user_has_used(backends, set_as_a_user, allowed):
    def settings():
        matmul, cudnn = backends.cuda.matmul, backends.cudnn
        found = [operation.fp32_precision for operation in (matmul, cudnn.conv, cudnn.rnn)]
        for read in (lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision):
            with suppress(RuntimeError):  # The old interface raises when the new one disagrees with it.
                found.append(read())
        return found

    set_as_a_user(backends)
    before = settings()
    with devices.tensor_float(allowed):
        assert settings() == ["tf32" if allowed else "ieee"] * 3 + [allowed, allowed, "high" if allowed else "highest"]
    assert settings() == before
    for later in ("ieee", "tf32"):
        backends.fp32_precision = later
        assert backends.cuda.matmul.fp32_precision == later


def test_apple_silicon_gets_mps_with_the_plain_step_and_arm_gets_bf16(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = devices.choose_device(gpu=True)
    step = Step(dp.DLRM(data), World(device), data)
    assert device.type == "mps" and accelerated(step) is step and not uses_fast_paths(step.model)
    assert not uses_bf16(step.recipe, device)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    assert devices.supports_bf16(CPU)


@pytest.mark.parametrize(("on_every_rank", "destroyed"), [(False, 0), (True, 1)])
def test_an_error_on_one_rank_does_not_wait_for_the_nccl_group(monkeypatch, on_every_rank, destroyed):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(exchanges, "choose_device", lambda *_: CPU)
    monkeypatch.setattr(exchanges, "distributed", fake := mock.Mock(is_initialized=lambda: False))
    error = dp.PipelineError("out of memory")
    error.on_every_rank = on_every_rank
    with pytest.raises(dp.PipelineError), world.join_world(gpu=True):
        raise error
    assert fake.destroy_process_group.call_count == destroyed


@pytest.mark.parametrize("gpu", [False, True])
def test_ranks_wait_for_days_while_the_leader_works_alone(monkeypatch, gpu):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(exchanges, "choose_device", lambda *_: CPU)
    monkeypatch.setattr(exchanges, "distributed", fake := mock.Mock(get_world_size=lambda: 2, new_group=dict))
    with world.join_world(gpu) as joined:
        joined.run_on_leader(list)
        joined.run_on_all_ranks(list)
    for exchange in (fake.broadcast_object_list, fake.all_gather_object):
        assert exchange.call_args.kwargs["group"]["timeout"] > timedelta(days=1)
