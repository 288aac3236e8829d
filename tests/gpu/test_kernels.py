"""The Triton kernels and the choice among them, as far as a CPU can check them."""

import itertools
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dlrm_pipeline.backends.cuda.tuner import TuningMemory
from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds
from dlrm_pipeline.backends.distributed.ranks import RankStep
from dlrm_pipeline.loading.feed import Feeds

triton = pytest.importorskip("triton")
# ruff: noqa: E402

from triton.backends.compiler import GPUTarget

import dlrm_pipeline as dp
from benchmarks import traffic
from benchmarks.gpu import NVIDIA_TABLE_SIZES, mlperf_step
from dlrm_pipeline.backends.cuda import kernel_choice as kernels
from dlrm_pipeline.backends.cuda import tuner as choice
from dlrm_pipeline.backends.cuda.kernel_choice import DOT, GATHER, RELU, ROW_UPDATE
from dlrm_pipeline.backends.cuda.row_kernels import TritonRowOptimizer
from dlrm_pipeline.backends.cuda.tuner import Tuner
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.tables import Place, Placement
from tests.gpu.kernel_checks import make_step, recipe
from tests.support import ROOT

CPU, META = torch.device("cpu"), torch.device("meta")
TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32", torch.int64: "*i64"}


def test_the_kernels_match_plain_torch_in_the_interpreter(data, own_data):
    code = "import sys, tests.gpu.kernel_checks as checks; checks.check_all_in_the_interpreter(*sys.argv[1:])"
    done = subprocess.run(
        [sys.executable, "-c", code, data.path, own_data.path],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def compile_launch(launch, capability):
    """As the launch would be compiled on a GPU, where pointers and some integers are known to be multiples of 16."""
    signature, constants, aligned = {}, {}, {}
    for parameter in launch.kernel.params:
        name, value = parameter.name, launch.arguments[parameter.name]
        if parameter.is_constexpr:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            signature[name] = TYPES[value.dtype] if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                aligned[parameter.num,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": launch.warps})


def products_of_large_numbers(code):
    """The integer products that depend on a loaded number, or on a program's number along the batch."""
    large, products = set(), []
    for result, operation in re.findall(r"(%\w+) = (.*)", code):
        if operation.startswith(("tt.get_program_id x", "tt.load")) or large & set(re.findall(r"%\w+", operation)):
            large.add(result)
            products += [operation] if operation.startswith("arith.muli") else []
    return products


@pytest.fixture(scope="module")
def mlperf(data):
    """On the meta device, reading a value back and a stray CPU tensor both raise."""
    return mlperf_step(data, NVIDIA_TABLE_SIZES, 65_536, META), traffic.meta_batch(data, 65_536)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_as_they_are_launched_with_64_bit_addresses(mlperf, capability):
    step, batch = mlperf
    with traffic.recording_launches() as launches:
        optimizer = TritonRowOptimizer(torch.empty(99, 128, device=META), recipe("adagrad"))
        optimizer.update(torch.empty(40, dtype=torch.int64, device=META), torch.empty(40, 128, device=META))
    for names in ([DOT, RELU], [GATHER, ROW_UPDATE]):
        kernels.use_kernels(step, names)
        launches += traffic.trace(step, batch)[1]
    by_name = {launch.kernel.__name__: launch for launch in launches}
    assert len(by_name) == 6
    for name, launch in by_name.items():
        compiled = compile_launch(launch, capability)
        products = products_of_large_numbers(compiled.asm["ttir"])
        assert products and all("i64" in line for line in products)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 48 << 10
        assert ("mma.sync" in compiled.asm["ptx"]) == name.startswith("dot")


def test_an_mlperf_step_moves_at_most_6_gb_outside_its_matrix_products(mlperf):
    step, batch = mlperf
    kernels.use_kernels(step, [ROW_UPDATE, DOT, RELU])
    moved = traffic.bytes_moved(step, batch)
    rows = 65_536 * 26 * 128 * 4
    assert moved["dot_forward (Triton)"] > rows and moved["dot_backward (Triton)"] > 1.5 * rows
    assert traffic.outside_products(moved) <= 6e9


def test_a_gather_for_another_body_leaves_no_copy_of_the_vectors(mlperf):
    step, batch = mlperf
    kernels.use_kernels(step, [ROW_UPDATE, GATHER])
    moved = traffic.trace(step, batch)[0]
    assert sum(moved[name] for name in ("cat", "clone", "_to_copy", "slice_backward")) < 65_536 * 26 * 128 * 2


@pytest.mark.parametrize(
    ("kind", "rows", "index_type"),
    [("sgd", 2**31 - 1, torch.int32), ("sgd", 2**31, torch.int64), ("adagrad", 2**31, torch.int64)],
)
def test_the_row_update_reads_nothing_back_and_keeps_large_row_numbers(kind, rows, index_type):
    optimizer = TritonRowOptimizer(torch.empty(rows, 8, device=META), recipe(kind))
    with traffic.recording_launches() as launches:
        optimizer.update(torch.empty(40, dtype=torch.int64, device=META), torch.empty(40, 8, device=META))
    assert all(value.is_meta for launch in launches for value in launch.arguments.values() if torch.is_tensor(value))
    assert launches[-1].arguments["rows" if kind == "adagrad" else "targets"].dtype == index_type


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"table_optimizer": "adam", "batch_norm": True}, [GATHER, DOT, RELU]),
        ({"embedding_dim": 256}, [ROW_UPDATE, GATHER, RELU]),
        ({"model": "deepfm"}, [ROW_UPDATE, GATHER, RELU]),
        ({"host_tables": 26}, [DOT, RELU]),
    ],
)
def test_only_kernels_that_suit_a_model_are_tried(data, options, expected):
    assert kernels.candidates(make_step(data, CPU, **options)) == expected


class StandIns:
    """Kernels that are the plain step, at made-up times, unless they are told to fail or to be wrong."""

    def __init__(self, monkeypatch, seconds, broken=None, wrong=None):
        self.in_use, self.broken, self.wrong, self.clock, self.seconds = [], broken, wrong, 0.0, seconds
        monkeypatch.setattr(kernels, "use_kernels", self.use)
        monkeypatch.setattr(choice, "start_triton", lambda _: None)
        monkeypatch.setattr(choice, "time", mock.Mock(perf_counter=lambda: self.clock))

    def use(self, step, names):
        self.in_use = list(names)

    def logits(self, model, batch, lookup):
        self.clock += 10 + sum(self.seconds.get(name, 0) for name in self.in_use)
        if self.broken in self.in_use:
            raise RuntimeError("no kernel image is available")
        return model.logits(batch, lookup) * (2 if self.wrong in self.in_use else 1)

    def tune(self, step, data, capture=None, memory=None):
        step.logits = self.logits
        feeds = RankFeeds(data.train, 32, 0, ranks=2) if step.world.size > 1 else Feeds(data.train, 16, 0)
        return Tuner(step, feeds.example(CPU), capture, memory).fastest()


def test_each_kernel_is_kept_only_if_it_makes_the_step_faster_and_nothing_is_learned(data, monkeypatch):
    stand_ins = StandIns(monkeypatch, {ROW_UPDATE: -1, GATHER: -2, DOT: -3, RELU: 1})
    step, untouched = (make_step(data, CPU, table_optimizer="adagrad", batch_norm=True, dropout=0.1) for _ in range(2))
    generator = torch.get_rng_state()
    tuned = stand_ins.tune(step, data)
    assert tuned.kernels == stand_ins.in_use == [ROW_UPDATE, DOT] and torch.equal(torch.get_rng_state(), generator)
    assert tuned.describe() == (
        "Using row update, fused dot, with no CUDA graph: 6000.00 ms a step, and 10000.00 without those kernels."
    )
    states = [
        (one.model.state_dict(), [(it.state, it.steps) for it in one.tables.values()]) for one in (step, untouched)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("fault", "reason"), [("broken", "RuntimeError: no kernel"), ("wrong", "its update differs")])
def test_a_kernel_that_fails_or_is_wrong_is_dropped_with_a_warning(data, monkeypatch, fault, reason):
    stand_ins = StandIns(monkeypatch, {GATHER: -1, DOT: -5, RELU: -1}, **{fault: DOT})
    with pytest.warns(dp.PipelineWarning, match=rf"The fused dot kernel cannot be used here \({reason}"):
        assert stand_ins.tune(make_step(data, CPU), data).kernels == stand_ins.in_use == [GATHER, RELU]


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(mock.Mock(side_effect=RuntimeError), "RuntimeError"), (lambda *_: lambda _: torch.zeros(()), "its update")],
)
def test_a_graph_that_fails_is_tried_once_and_the_kernels_run_without(data, monkeypatch, capture, reason):
    with pytest.warns(dp.PipelineWarning, match=rf"A CUDA graph cannot be used here \({reason}") as warnings:
        tuned = StandIns(monkeypatch, {RELU: -1}).tune(make_step(data, CPU), data, capture)
    assert len(warnings) == 1 and tuned.kernels == [RELU] and not tuned.is_graphed


def test_kernels_are_timed_in_a_graph_and_the_last_graph_has_the_chosen_ones(data, monkeypatch):
    stand_ins = StandIns(monkeypatch, {GATHER: 1, RELU: 1})

    def capture(step, _):
        def replay(batch):
            stand_ins.clock -= 3 * (GATHER in replay.kernels)
            return step(batch)

        replay.kernels = stand_ins.in_use
        return replay

    tuned = stand_ins.tune(make_step(data, CPU), data, capture)
    assert tuned.is_graphed and tuned.kernels == tuned.function.kernels == [GATHER]


def test_a_job_times_each_shape_of_step_once_and_still_checks_the_kernels(data, monkeypatch):
    stand_ins, job = StandIns(monkeypatch, {ROW_UPDATE: -1, RELU: -1}), TuningMemory()

    def tune(**options):
        stand_ins.in_use = []
        return stand_ins.tune(make_step(data, CPU, **options), data, memory=job)

    assert tune().timings and tune(top_mlp=(20,)).timings and tune(batch_size=7).timings
    again = tune(learning_rate=0.3)
    assert not again.timings and again.kernels == stand_ins.in_use == [ROW_UPDATE, RELU]
    assert again.describe() == "Using row update, fused ReLU, with no CUDA graph."
    stand_ins.wrong = RELU
    with pytest.warns(dp.PipelineWarning, match="its update differs"):
        assert tune().kernels == stand_ins.in_use == [ROW_UPDATE]


@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        ("Triton", "ModuleNotFoundError"),
        ("a recent GPU", "it needs a GPU of compute capability 7.0"),
        ("a compiler", "it needs a C compiler"),
        ("a build that works", "the C compiler cannot build .* Python's headers"),
    ],
)
def test_a_job_says_once_what_triton_lacks(data, monkeypatch, tmp_path, missing, reason):
    """Where nothing else is missing, Triton itself runs `false` as its compiler."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1) if missing == "a recent GPU" else (7, 0))
    monkeypatch.setenv("CC", str(tmp_path / "cc") if missing == "a compiler" else "false")
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())  # It keeps a driver that has started.
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if missing == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    step, batch, job = make_step(data, CPU), to_tensors(data.train[:16].arrays), TuningMemory()
    with pytest.warns(dp.PipelineWarning, match=rf"^Triton cannot be used here \({reason}") as warnings:
        assert not any(Tuner(step, batch, None, job).fastest().kernels for _ in range(2))
    assert len(warnings) == 1


def test_the_pinned_triton_is_the_one_that_the_pinned_torch_brings():
    """The CPU build of torch requires none, so the pair is noted here."""
    pins = dict(re.findall(r"^(torch|triton)==(.*)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert pins == {"torch": "2.13.0", "triton": "3.7.1"}


def test_ranks_follow_the_slowest_and_none_exchanges_with_a_kernel_that_failed_on_another(data, monkeypatch):
    stand_ins, exchanged_with = StandIns(monkeypatch, {ROW_UPDATE: -1, GATHER: -1, DOT: -5, RELU: -1}), set()

    def with_the_other_rank(values, own, group):
        if isinstance(own, float):
            values[1] = own * (2 if RELU in stand_ins.in_use else 1)
        elif DOT in stand_ins.in_use:
            values[1] = "RuntimeError: out of memory"

    def exchange(tensor, *_):
        exchanged_with.update(stand_ins.in_use)

    fake = mock.Mock(all_gather_object=with_the_other_rank, all_reduce=exchange)
    fake.all_to_all_single = lambda received, *_: exchange(received.zero_())
    monkeypatch.setattr("dlrm_pipeline.backends.distributed.exchanges.distributed", fake)
    architecture = make_step(data, CPU).model.architecture
    places = dict(zip(architecture.tables, itertools.cycle([Place(owner=0), Place(owner=1), Place()])))
    (model := Network(architecture, Placement(CPU, places))).initialize(data)
    with pytest.warns(dp.PipelineWarning, match="fused dot kernel .* out of memory"):
        assert stand_ins.tune(RankStep(model, Ranks(CPU, 0, 2), data), data).kernels == [ROW_UPDATE, GATHER]
    assert exchanged_with == {ROW_UPDATE, GATHER, RELU}
