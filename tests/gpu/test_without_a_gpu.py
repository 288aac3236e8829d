"""The GPU path, as far as it can be checked on a CPU."""

import dataclasses
import itertools
import os
import subprocess
import sys

import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.loading import feed
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.embeddings import Placement
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.options import presets
from dlrm_pipeline.training import acceleration
from dlrm_pipeline.training.distributed.world import World
from dlrm_pipeline.training.optim import rows_numba
from dlrm_pipeline.training.step import Step
from tests.support import ROOT

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    "choices",
    [{}, {"preset": "mlperf"}, {"preset": "mlperf-dcnv2"}, {"preset": "bars"}, {"qr_above": 20, "max_ids": 30}],
)
def test_the_step_reads_nothing_back_and_has_no_stray_tensor(own_data, choices, fast):
    """On the meta device `.item()`, shapes that depend on values and CPU tensors all raise."""
    architecture = Architecture.of(presets.resolve(choices, 1000, 10), own_data.encoder)
    step = Step(Network(architecture, Placement(META)), World(META), keep_negatives=0.5)
    step.use_fast_paths(fast)
    step.set_rates(0.5)
    loss = step(dp.collate(own_data.train[:64]).to(META))
    assert loss.is_meta and loss.shape == ()


def test_the_kernels_match_plain_torch_in_the_interpreter():
    pytest.importorskip("triton")
    code = "from tests.gpu.checks import check_kernels; check_kernels('cpu')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_with_64_bit_addresses(capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from dlrm_pipeline.training.optim import rows_triton

    constants = {"WIDTH": 128, "LANES": 128, "STRETCH": rows_triton.STRETCH}
    kernels = {
        rows_triton.add_runs: ["*fp32", "*i32", "*i64", "*bf16", "*fp32", "i32"],
        rows_triton.apply_adagrad: [
            "*fp32",
            "*fp32",
            "*i32",
            "*i32",
            "*i64",
            "*fp32",
            "*i32",
            "*fp32",
            "fp32",
            "fp32",
            "i32",
        ],
    }
    for kernel, types in kernels.items():
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * 3, strict=True))
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32)
        )
        products = [line for line in compiled.asm["ttir"].splitlines() if "arith.muli" in line]
        assert compiled.asm["cubin"] and products and all("i64" in line for line in products)


def test_every_feed_gives_the_same_batches(own_data):
    position = (own_data.train, 500, 3, 4)
    expected = [tuple(batch) for batch in itertools.islice(feed.host_feed(*position, workers=0), 9)]
    for other in (feed.resident_feed(*position, CPU), feed.pinned_feed(feed.host_feed(*position, workers=0), CPU)):
        torch.testing.assert_close(
            [tuple(batch) for batch in itertools.islice(other, 9)], expected, equal_nan=True, rtol=0, atol=0
        )


def fails(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("update", "capture", "message"),
    [
        (None, None, None),
        (fails, None, "fast kernels cannot be used here .RuntimeError: no kernel image"),
        (lambda *_: None, None, "fast kernels cannot be used here .its update differs"),
        (None, fails, "CUDA graph cannot be used here .RuntimeError"),
        (None, lambda *_: lambda batch: torch.zeros(()), "CUDA graph cannot be used here .its update differs"),
    ],
)
def test_the_check_at_the_start_leaves_the_weights_and_falls_back(data, monkeypatch, recwarn, update, capture, message):
    if update:
        monkeypatch.setattr(rows_numba.CompiledRowOptimizer, "update", update)
    (step, untouched), batch = ((Step(dp.DLRM(data), World(CPU)) for _ in range(2)), dp.collate(data.train[:128]))
    if message:
        with pytest.warns(dp.PipelineWarning, match=f"{message}.*plain torch"):
            runner = acceleration.checked(step, batch, capture)
    else:
        runner = acceleration.checked(step, batch, capture)
        assert not recwarn.list
    torch.testing.assert_close(step.model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)
    untouched.set_rates(1.0)
    torch.testing.assert_close(
        [runner(batch) for _ in range(3)], [untouched(batch) for _ in range(3)], atol=1e-4, rtol=0
    )


def test_the_targets_tables_pass_32_bit_addresses(data):
    from benchmarks.gpu import NVIDIA_TABLE_SIZES

    architecture = dataclasses.replace(dp.DLRM(data, preset="mlperf").architecture, id_counts=NVIDIA_TABLE_SIZES)
    (group,) = Network(architecture, Placement(META)).embeddings.groups
    assert group.weight.numel() > 4.1e9 and group.offsets.dtype == torch.int64
