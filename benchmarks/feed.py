"""What the trainer's feeds cost the host, in rows for each CPU-second.

Without --gpu, the meta device stands in for one. The prefetching thread then does all its usual work. The stepping
thread calls the same torch operations, but sends nothing and launches no kernel.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dlrm_pipeline as dp
from benchmarks.measure import generated, in_turn, parser, print_rates, workspace
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.loading.feed import Feed, Feeds
from dlrm_pipeline.model.devices import choose_device, using_threads

_LARGE, _SMALL, _SMALL_BATCHES = 65_536, 128, 4096


class RememberedShapes(TorchDispatchMode):
    """On the meta device, Python code works out each result's shape, at many times the cost of launching a kernel.

    Within this mode it runs once for each operation and set of shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[Any, Any] = {}

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation.is_view or operation is torch.ops.aten.empty.memory_format:
            return operation(*arguments, **keywords or {})
        values = [item for value in arguments for item in (value if isinstance(value, list) else [value])]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        key = operation, tuple((tensor.shape, tensor.dtype) for tensor in tensors) or arguments
        if key not in self.results:
            self.results[key] = operation(*arguments, **keywords or {})
        return self.results[key]


def skip(batches: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(batches, count):
        pass
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def rates_of(batches: Iterator[Any], count: int, rows: int) -> list[float]:
    """Rows for each CPU-second of all threads, for each of the threads that do not step, and for each second."""
    stepping, whole, wall = time.thread_time(), time.process_time(), time.perf_counter()
    skip(batches, count)
    stepping, whole, wall = time.thread_time() - stepping, time.process_time() - whole, time.perf_counter() - wall
    return [rows / whole, rows / (whole - stepping) if whole > 1.05 * stepping else math.nan, rows / wall]


def two_epochs(path: Path, feed: Callable[[DeviceFeeds], Feed]) -> list[list[float]]:
    """The first also maps the files' pages and checks their checksums.

    The middle of each is timed. That leaves out allocating the buffers, and what is prefetched for another epoch.
    """
    dataset, rates = dp.open_data(path).train, []
    count = -(-len(dataset) // _LARGE)
    margin, timed = count // 4, count - count // 4 * 2
    with closing(feed(DeviceFeeds(dataset, _LARGE, 0))) as batches:
        for _ in range(2):
            skip(batches, margin)
            rates.append(rates_of(batches, timed, min(timed * _LARGE, len(dataset))))
            skip(batches, margin)
    return rates


def measure_gpu_feeds(path: Path, device: torch.device, repeats: int) -> None:
    feeds = {"by window": DeviceFeeds.by_window, "gathered on the host": DeviceFeeds.gathered_on_host}
    feeds |= {"resident": DeviceFeeds.resident} if device.type == "cuda" else {}
    contenders = {name: partial(two_epochs, path, partial(feed, device=device)) for name, feed in feeds.items()}
    # Idle OpenMP threads spin, which would count as work.
    with using_threads(1), RememberedShapes() if device.type == "meta" else nullcontext():
        results = in_turn(contenders, repeats)
    rows = [
        [f"{name}, epoch {epoch}", *("-" if math.isnan(rate) else f"{rate / 1e6:.1f}" for rate in rates)]
        for name, rounds in results.items()
        for epoch, rates in enumerate(np.median(rounds, axis=0), 1)
    ]
    header = [f"M rows to {device}, batch {_LARGE:,}", "a CPU-second", "the prefetching thread's", "a second"]
    print(format_table(header, rows), end="\n\n", flush=True)


def measure_cpu_feed(path: Path, repeats: int) -> None:
    dataset = dp.open_data(path).train
    dataset.stored.verify()
    sources = {
        "make_loader": dp.cycle(dp.make_loader(dataset, _SMALL)),
        "the trainer's": Feeds(dataset, _SMALL, 0).on_host(),
    }
    contenders = {
        name: partial(rates_of, own, _SMALL_BATCHES, _SMALL_BATCHES * _SMALL) for name, own in sources.items()
    }
    with using_threads(1):
        rates = {name: [own[0] for own in rounds] for name, rounds in in_turn(contenders, repeats).items()}
    print_rates(f"on a CPU, batch {_SMALL}, in CPU time", rates, "make_loader")


def main() -> None:
    arguments = parser(__doc__, repeats=5)
    arguments.add_argument("--rows", type=int, default=4_000_000)
    arguments.add_argument("--gpu", action="store_true")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        data = dp.preprocess(generated(scratch, options.rows), scratch / "data", split="100/0/0", quiet=True)
        measure_gpu_feeds(data.path, choose_device(True) if options.gpu else torch.device("meta"), options.repeats)
        measure_cpu_feed(data.path, options.repeats)


if __name__ == "__main__":
    main()
