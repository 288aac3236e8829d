"""`mlperf` at batch 65,536 with NVIDIA's table sizes, beside a plain DLRM with an EmbeddingBag for each table.

It also measures filling the tables, each kernel, validation, the feeds and a whole job.
"""

import dataclasses
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import dlrm_pipeline as dp
from benchmarks.feed import measure_gpu_feeds
from benchmarks.measure import generated, in_turn, parser, print_rates, seconds_of, workspace
from dlrm_pipeline.backends.cuda.device_metrics import HeldOutRowsOnDevice
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds
from dlrm_pipeline.backends.cuda.tuner import TunedStep
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.feed import Feed
from dlrm_pipeline.model.devices import choose_device, describe_device, tensor_float
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import free_device_memory
from dlrm_pipeline.model.tables import Placement
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.backend import choose_backend
from dlrm_pipeline.training.step import Step
from dlrm_pipeline.training.validation import HeldOutRows
from dlrm_pipeline.training.world import World

NVIDIA_TABLE_SIZES = (
    7912889, 33823, 17139, 7339, 20046, 4, 7105, 1382, 63, 5554114, 582469, 245828, 11, 2209, 10667, 104, 4, 968,
    15, 8165896, 2675940, 7156453, 302516, 12022, 97, 35,
)  # fmt: skip
_RATE, _SKEW = 0.01, 1.1
Runner = Callable[[Tensors], object]


class PlainDLRM(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(size, 128, mode="sum", sparse=True) for size in sizes)
        for table in self.tables.parameters():
            nn.init.uniform_(table, -0.01, 0.01)
        self.bottom, self.top = _mlp(13, 512, 256, 128), _mlp(479, 1024, 1024, 512, 256, 1)[:-1]
        self.pairs = torch.tril_indices(27, 27, -1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        bottom = self.bottom(dense.nan_to_num().clamp(min=0).log1p())
        found = [
            table(ids.unsqueeze(1)).to(bottom.dtype)
            for table, ids in zip(self.tables, sparse.long().t().contiguous(), strict=True)
        ]
        vectors = torch.stack([bottom, *found], 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def plain(sizes: Sequence[int], device: torch.device) -> Runner:
    with device:
        model = PlainDLRM(sizes)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)

    def step(batch: Tensors) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(batch["dense"], batch["sparse"])
        nn.functional.binary_cross_entropy_with_logits(logits.float(), batch["labels"]).backward()
        optimizer.step()

    return step


def mlperf_step(data: Data, sizes: Sequence[int], batch_size: int, device: torch.device) -> Step:
    """The plain step, with tables that are not yet filled."""
    architecture = dp.DLRM(data, preset="mlperf", min_count=1).architecture
    recipe = dataclasses.replace(architecture.recipe, batch_size=batch_size)
    model = Network(dataclasses.replace(architecture, recipe=recipe, id_counts=tuple(sizes)), Placement(device))
    assert [table.rows for table in model.architecture.tables] == list(sizes)
    step = Step(model, World(device), data, bf16=device.type != "cpu")
    step.full_batch = batch_size
    return step


def skewed_ids(rows: int, sizes: Sequence[int], device: torch.device) -> Tensor:
    limits = torch.tensor(sizes, device=device)
    draws = torch.rand(rows, len(sizes), device=device, dtype=torch.float64)
    return torch.minimum(((1 + draws * ((limits + 1) ** (1 - _SKEW) - 1)) ** (1 / (1 - _SKEW))).long(), limits) - 1


def on_device(device: torch.device, action: Callable[[], object]) -> float:
    """The seconds until the device has finished the action."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    return seconds_of(lambda: (action(), synchronize()))


def step_rates(runner: Runner, batches: Feed, device: torch.device, options: Namespace) -> list[float]:
    def take_steps() -> None:
        for _ in range(options.steps):
            runner(next(batches))

    return [options.steps * options.batch_size / on_device(device, take_steps) for _ in range(options.repeats + 1)][1:]


def measure_ours(
    data: Data, sizes: Sequence[int], batches: Feed, device: torch.device, options: Namespace
) -> list[float]:
    """Prints the cost of each part. Returns the rates of the step that training would take."""
    step, size = mlperf_step(data, sizes, options.batch_size, device), options.batch_size
    print(f"Filling the tables: {on_device(device, step.model.embeddings.initialize):.2f} s")
    started, runner = (
        time.perf_counter(),
        choose_backend(step.world).accelerate(step, next(batches), Console(quiet=True)),
    )
    print(f"Compiling, checking and timing the fast paths: {time.perf_counter() - started:.1f} s")
    if isinstance(runner, TunedStep):
        print(runner.describe(), end="\n\n")
        rates = {", ".join(kernels) or "none": [size / seconds] for kernels, seconds in runner.timings.items()}
        if rates:
            print_rates("kernels, as timed at start-up", rates, "none")
    ways = {"on the host": HeldOutRows(data, step.world), "on the device": HeldOutRowsOnDevice(data, step.world)}
    contenders = {
        name: partial(on_device, device, partial(rows.score, step.scorer, "val")) for name, rows in ways.items()
    }
    rounds = in_turn(contenders, options.repeats + 1)
    rates = {name: [data.rows["val"] / seconds for seconds in own[1:]] for name, own in rounds.items()}
    print_rates("validation, with its rows and metrics", rates, "on the host")
    step.set_rates(_RATE)
    return step_rates(runner, batches, device, options)


def measure_steps(data: Data, device: torch.device, options: Namespace) -> None:
    sizes, rows = [min(size, options.max_ids) for size in NVIDIA_TABLE_SIZES], 16 * options.batch_size
    arrays = data.splits["train"].take(np.arange(rows)) | {
        "sparse": skewed_ids(rows, sizes, device).int().cpu().numpy()
    }
    data = data.with_splits({"train": arrays, "val": arrays})
    with closing(DeviceFeeds(data.train, options.batch_size, 0).resident(device)) as batches, tensor_float(True):
        # Each holds 17 GB of tables, so they run one after the other and not in turn.
        rates = {"ours": measure_ours(data, sizes, batches, device, options)}
        free_device_memory(device)
        rates["plain"] = step_rates(plain(sizes, device), batches, device, options)
    print_rates(f"steps on {describe_device(device)}", rates, "plain")


def measure_job(data: Data, out: Path, device: torch.device, options: Namespace) -> None:
    recipe = {"preset": "mlperf", "batch_size": options.batch_size, "max_steps": 10 * options.steps, "trials": 1}
    recipe |= {"learning_rate": _RATE, "table_learning_rate": _RATE}
    speed = dp.train(data, out, gpu=device.type == "cuda", quiet=True, **recipe).metrics["train"]
    rates = {"its steps": [speed["rows_per_second"]], "the whole job": [speed["job_rows_per_second"]]}
    print_rates(f"train, {speed['rows']:,} rows, with the log's own tables", rates, "its steps")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batch-size", type=int, default=65_536)
    arguments.add_argument("--steps", type=int, default=50)
    arguments.add_argument("--max-ids", type=int, default=max(NVIDIA_TABLE_SIZES), help="for a GPU under 32 GB")
    arguments.add_argument("--cpu", action="store_true", help="check this benchmark where there is no GPU")
    options = arguments.parse_args()
    device = choose_device(not options.cpu)
    with workspace(options.work) as scratch:
        data = dp.preprocess(generated(scratch, 40 * options.batch_size), scratch / "data", quiet=True)
        measure_steps(data, device, options)
        free_device_memory(device)
        measure_gpu_feeds(data.path, device, options.repeats)
        measure_job(data, scratch / "run", device, options)


if __name__ == "__main__":
    main()
