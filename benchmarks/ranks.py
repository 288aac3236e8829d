"""What a rank reads and sends, for several counts of ranks. It needs Linux and no GPU.

Reading: each rank's feed runs alone for one epoch, with the data out of the page cache, as on a machine of its own.
Sending: gloo ranks take some steps, and count the bytes that they hand to other ranks.
"""

import argparse
import gc
import itertools
import json
import os
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, run_process, workspace
from benchmarks.torchrun import torchrun
from dlrm_pipeline.backends.distributed.exchanges import Ranks
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds, epoch_local_rows
from dlrm_pipeline.backends.distributed.ranks import RankStep
from dlrm_pipeline.base.console import format_table
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.model.placement import PlacementPlanner
from dlrm_pipeline.options.training import TrainOptions
from dlrm_pipeline.storage.split import row_bytes
from dlrm_pipeline.training.recipes import choose_recipe
from dlrm_pipeline.training.world import join_world

CPU, _STEPS = torch.device("cpu"), 2


def read_one_epoch(path: Path, batch_size: int, rank: int, ranks: int) -> tuple[int, int, float]:
    """The bytes gathered, the bytes read from the disk, and the CPU seconds that gathering takes from the cache."""
    gc.collect()  # Pages stay in the cache for as long as they are mapped.
    for name in path.glob("train/*.npy"):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    data, before = dp.open_data(path), psutil.Process().io_counters().read_bytes
    steps = -(-data.rows["train"] // batch_size)
    with closing(RankFeeds(data.train, batch_size, 0, 0, rank, ranks).fastest(CPU)) as batches:
        rows = sum(len(batch["labels"]) for batch in itertools.islice(batches, steps))
    from_disk, epoch = psutil.Process().io_counters().read_bytes - before, EpochOrder(data.rows["train"], 0, 0, True)
    shares, started = list(epoch_local_rows(data.train, epoch, batch_size, 0, rank, ranks)), time.process_time()
    for own, _ in shares:
        data.train.stored.take(own)
    return rows * row_bytes(data.schema), from_disk, time.process_time() - started


def print_reading(path: Path, batch_size: int, counts: list[int]) -> None:
    rows, size, lines = dp.open_data(path).rows["train"], dp.open_data(path).splits["train"].nbytes, []
    for ranks in counts:
        measured = [read_one_epoch(path, batch_size, rank, ranks) for rank in range(ranks)]
        gathered, from_disk, seconds = map(max, zip(*measured, strict=True))
        shares = (f"{part / 1e6:,.0f} MB, {part / size:.1%}" for part in (gathered, from_disk))
        lines.append([str(ranks), *shares, f"{seconds:.3f}"])
    header = ["ranks", "gathered", "from the disk", "CPU seconds to gather"]
    print(f"The most that a rank reads of {rows:,} rows, at batch {batch_size:,}:\n{format_table(header, lines)}\n")


class CountingWorld(Ranks):
    sent: Counter[str]

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        to_others = sum(sent_sizes) - sent_sizes[self.rank]
        self.sent["vectors" if sent.is_floating_point() else "ids"] += to_others * sent[:1].nbytes
        return super().all_to_all(sent, sent_sizes, received_sizes)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.sent["summed"] += tensor.nbytes
        return super().all_reduce(tensor)


def count_bytes_as_rank(path: Path, batch_size: int) -> None:
    """The first rank prints what each has sent, with the large tables whole and split."""
    data, results, large = dp.open_data(path), {}, TrainOptions().shard_above
    architecture = Architecture.of(choose_recipe(data, {"batch_size": batch_size, "min_count": 1}, None), data.encoder)
    with join_world(gpu=False) as joined:
        for name, split_above in (("whole", None), ("split", large)):
            world = CountingWorld(CPU, joined.rank, joined.size)
            world.sent, planner = Counter(), PlacementPlanner(architecture, CPU, training=True)
            model = Network(architecture, planner.plan(world.rank, world.size, large, split_above=split_above))
            step, feeds = RankStep(model, world, data), RankFeeds(data.train, batch_size, 0, 0, world.rank, world.size)
            for batch in itertools.islice(feeds.fastest(CPU), _STEPS):
                step(batch)
            results[name] = world.all_gather_object(world.sent)
        if joined.is_leader:
            sharded = (group for group in model.embeddings.groups if not group.place.is_replicated)
            widths = [group.width for group in sharded for _ in group.slot_list]
            print(json.dumps({"widths": widths, "sent": results}))


def print_sending(path: Path, batch_size: int, counts: list[int]) -> None:
    lines, rows, result = [], _STEPS * batch_size, {"widths": []}
    for ranks in counts:
        command = [*torchrun(ranks), "-m", "benchmarks.ranks", "--as-rank", "--data", path, "--batch-size", batch_size]
        result = json.loads(next(line for line in run_process(command).output.splitlines() if line.startswith("{")))
        lines += [[f"{ranks}, {name}", *_per_row(by_rank, rows)] for name, by_rank in result["sent"].items()]
    header = ["ranks, tables", "ids", "vectors and gradients", "of the busiest rank", "MB all-reduced a step"]
    tables = f"{len(result['widths'])} ids in large tables, and {sum(result['widths'])} float32 values for them"
    print(f"Bytes sent for each row, with {tables}:\n{format_table(header, lines)}")


def _per_row(by_rank: list[dict[str, Any]], rows: int) -> list[str]:
    ids, vectors = ([sent.get(kind, 0) / rows for sent in by_rank] for kind in ("ids", "vectors"))
    return [
        f"{sum(ids):.0f}",
        f"{sum(vectors):.0f}",
        f"{max(vectors):.0f}",
        f"{by_rank[0]['summed'] / _STEPS / 1e6:.1f}",
    ]


def main() -> None:
    arguments = parser(__doc__, repeats=1)
    arguments.add_argument("--data", type=Path, help="a dataset folder (default: generated rows)")
    arguments.add_argument("--rows", type=int, default=3_000_000, help="how many to generate")
    arguments.add_argument("--batch-size", type=int, default=65_536)
    arguments.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    arguments.add_argument("--only", choices=["reading", "sending"])
    arguments.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = arguments.parse_args()
    if options.as_rank:
        return count_bytes_as_rank(options.data, options.batch_size)
    with workspace(options.work) as scratch:
        if (path := options.data) is None:
            path = dp.preprocess(generated(scratch, options.rows), scratch / "data", split="98/1/1", quiet=True).path
        if options.only != "sending":
            print_reading(path, options.batch_size, options.ranks)
        if options.only != "reading":
            print_sending(path.resolve(), options.batch_size, [ranks for ranks in options.ranks if ranks > 1])


if __name__ == "__main__":
    main()
