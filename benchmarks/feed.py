"""What the trainer's feeds cost the host, in rows for each CPU-second of all its threads.

Without --gpu, the meta device stands in for one: the host does all its own work, and nothing is sent or gathered there.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

import dlrm_pipeline as dp
from benchmarks.measure import generated, in_turn, parser, workspace
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.loading.dataset import ClickDataset
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.model.devices import choose_device, using_threads

_LARGE, _SMALL = 65_536, 128
Source = Callable[[ClickDataset, int], Iterator[Any]]


def loader(dataset: ClickDataset, batch_size: int) -> Iterator[Any]:
    return dp.cycle(dp.make_loader(dataset, batch_size))


def two_epochs(path: Path, source: Source, batch_size: int, device: torch.device) -> list[float]:
    """Rows for each CPU-second in the first epoch and in the second, and rows for each second in the second.

    The first also allocates the buffers, maps the files' pages and checks their checksums.
    """
    dataset, rates = dp.open_data(path).train, []
    with closing(source(dataset, batch_size)) as batches:
        for _ in range(2):
            cpu, wall = time.process_time(), time.perf_counter()
            for _ in itertools.islice(batches, -(-len(dataset) // batch_size)):
                pass
            if device.type == "cuda":
                torch.cuda.synchronize()
            rates.append(len(dataset) / (time.process_time() - cpu))
        return [*rates, len(dataset) / (time.perf_counter() - wall)]


def measure_feeds(path: Path, device: torch.device, repeats: int) -> None:
    sources: dict[tuple[str, int], Source] = {
        ("make_loader", _LARGE): loader,
        ("GPU, shuffled by window", _LARGE): lambda *batches: Feeds(*batches, 0).by_window(device),
        ("GPU, gathered on the host", _LARGE): lambda *batches: Feeds(*batches, 0).gathered_on_host(device),
        ("GPU, resident", _LARGE): lambda *batches: Feeds(*batches, 0).resident(device),
        ("make_loader", _SMALL): loader,
        ("CPU", _SMALL): lambda *batches: Feeds(*batches, 0).on_host(),
    }
    contenders = {
        f"{name}, batch {size:,}": lambda source=source, size=size: two_epochs(path, source, size, device)
        for (name, size), source in sources.items()
    }
    with using_threads(1):  # Idle OpenMP threads spin, which would count as work.
        results = in_turn(contenders, repeats)
    rows = [
        [name, *(f"{statistics.median(rates) / 1e6:.1f}" for rates in zip(*rounds, strict=True))]
        for name, rounds in results.items()
    ]
    header = [f"M rows, to {device}", "a CPU-second, epoch 1", "epoch 2", "a second, epoch 2"]
    print(format_table(header, rows), end="\n\n", flush=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=4_000_000)
    arguments.add_argument("--gpu", action="store_true")
    options = arguments.parse_args()
    with workspace(options.work) as scratch:
        data = dp.preprocess(generated(scratch, options.rows), scratch / "data", split="100/0/0", quiet=True)
        measure_feeds(data.path, choose_device(True) if options.gpu else torch.device("meta"), options.repeats)


if __name__ == "__main__":
    main()
