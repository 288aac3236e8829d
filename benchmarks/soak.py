"""Kill preprocessing, training, the search and export at random moments, and compare the results bit for bit.

Each job first runs unbroken. It is then started again and again, and killed with SIGKILL a few times before it may
finish. A kill counts only if the process's exit status shows that it was alive. Jobs are forked from a process that has
already imported and compiled everything, so that kills fall in the work and not in the start-up. Needs the extras
`dask` and `onnx`.
"""

import asyncio
import hashlib
import importlib
import logging
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, workspace
from dlrm_pipeline.base.console import format_table

_MOST_KILLS_IN_A_ROUND = 10
_HUNG_SECONDS = 600
_TRAINING = {"resume": True, "quiet": True, "no_report": True, "threads": 1, "embedding_dim": 8, "batch_size": 128}


def fork(function: Callable[[], object]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def kill(process: BaseProcess) -> bool:
    """Whether the signal is what ended the process."""
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Job:
    name: str
    share: int
    """Its percentage of the kills."""
    run: Callable[[Path], object]
    compared: tuple[str, ...] = ("",)
    """The endings of the files to compare. A run's JSON files hold times."""

    def start(self, out: Path) -> list[BaseProcess]:
        return [fork(partial(self.run, out))]

    def interrupt(self, processes: list[BaseProcess], chance: random.Random) -> bool:
        """Kill one process, and then the rest, as torchrun does. Returns whether the first was alive."""
        was_alive = kill(chance.choice(processes))
        for process in processes:
            kill(process)
        return was_alive

    def digests(self, out: Path) -> dict[str, str]:
        paths = (path for path in sorted(out.rglob("*")) if path.is_file() and path.name.endswith(self.compared))
        return {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


class OnRanks(Job):
    def start(self, out: Path) -> list[BaseProcess]:
        def as_rank(rank: int, port: int) -> None:
            numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
            os.environ |= {name: str(value) for name, value in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
            self.run(out)

        port = free_port()
        return [fork(partial(as_rank, rank, port)) for rank in range(2)]


class Cluster:
    """A Dask scheduler and two workers on loopback."""

    def __init__(self, scratch: Path) -> None:
        self.port, self.scratch = free_port(), scratch
        self.address = f"tcp://127.0.0.1:{self.port}"

    @contextmanager
    def running(self) -> Iterator[None]:
        scheduler = self._start("Scheduler", port=self.port, dashboard_address="127.0.0.1:0", allowed_failures=99)
        self.workers = [self._start_worker(), self._start_worker()]
        try:
            yield
        finally:
            for process in (*self.workers, scheduler):
                kill(process)

    def _start(self, kind: str, *arguments: Any, **keywords: Any) -> BaseProcess:
        async def serve() -> None:
            logging.disable(logging.CRITICAL)
            server_class = getattr(importlib.import_module("distributed"), kind)
            async with server_class(*arguments, host="127.0.0.1", dashboard=False, **keywords) as server:
                await server.finished()

        return fork(lambda: asyncio.run(serve()))

    def _start_worker(self) -> BaseProcess:
        settings = {"nthreads": 1, "local_directory": self.scratch / "dask", "dashboard_address": "127.0.0.1:0"}
        return self._start("Worker", self.address, **settings)

    def replace_a_worker(self, chance: random.Random) -> bool:
        was_alive = kill(self.workers.pop(chance.randrange(2)))
        self.workers.append(self._start_worker())
        return was_alive


@dataclass(kw_only=True)
class OnCluster(Job):
    cluster: Cluster

    def interrupt(self, processes: list[BaseProcess], chance: random.Random) -> bool:
        """Mostly a worker is killed, and the job has to go on by itself."""
        if chance.random() < 0.25:
            return super().interrupt(processes, chance)
        return self.cluster.replace_a_worker(chance) and processes[0].is_alive()


def jobs(scratch: Path, cluster: Cluster) -> list[Job]:
    """Makes the inputs, and runs each kind of work once in this process."""
    log, small_log = generated(scratch, 60_000), generated(scratch, 12_000)
    shop = dp.generate(scratch / "shop", shop=True, rows=12_000, quiet=True)
    plain = partial(dp.preprocess, log, chunk_size=1_000_000, work_memory=0, keep="C1", quiet=True)
    of_shop = partial(
        dp.preprocess,
        shop / "events.csv",
        join=[f"{shop}/users.csv:user_id", f"{shop}/items.csv:item_id"],
        history="clicked=item_id:8",
        per="user_id",
        label="click,purchase",
        target="watch_time",
        chunk_size=100_000,
        work_memory=0,
        quiet=True,
    )
    data, shop_data = dp.preprocess(small_log, scratch / "data", quiet=True).path, of_shop(scratch / "shop-data").path
    train = partial(dp.train, data, trials=1, epochs=3, checkpoint_every=20, **_TRAINING)
    train_shop = partial(dp.train, shop_data, trials=1, epochs=2, checkpoint_every=10, **_TRAINING)
    search = partial(dp.train, data, trials=3, members=2, checkpoint_every=40, **_TRAINING)
    plain(scratch / "warm"), train_shop(scratch / "warm-shop"), search(scratch / "warm-search")
    export = partial(dp.export, train(scratch / "run").path, overwrite=True, quiet=True)
    for module in ("distributed", "onnxscript.optimizer", "torch.onnx", "torch._dynamo"):
        importlib.import_module(module)
    split = partial(train, epochs=1, checkpoint_every=10, shard_above=100, split_rows_above=300)
    of_runs = (".safetensors", ".npy")
    return [
        Job("preprocess", 22, plain),
        Job("preprocess, in memory", 8, partial(plain, work_memory=None)),
        Job("preprocess, joins and histories", 14, of_shop),
        OnCluster("preprocess on Dask", 10, partial(plain, cluster=cluster.address, work_memory=None), cluster=cluster),
        Job("train", 18, train, of_runs),
        Job("train, histories and outcomes", 5, train_shop, of_runs),
        OnRanks("train on 2 ranks", 10, split, of_runs),
        Job("search", 10, search, of_runs),
        Job("export", 3, export),
    ]


def finish(job: Job, processes: list[BaseProcess]) -> None:
    for process in processes:
        process.join(_HUNG_SECONDS)
    if any(statuses := [kill(process) or process.exitcode for process in processes]):
        sys.exit(f"{job.name} failed or hung by itself: {statuses}")


def soak(job: Job, kills: int, out: Path, chance: random.Random) -> Counter[str]:
    started = time.monotonic()
    finish(job, job.start(out))
    seconds, expected, counts = time.monotonic() - started, job.digests(out), Counter[str]()
    while counts["kills"] < kills:
        shutil.rmtree(out)
        processes = job.start(out)
        for _ in range(min(chance.randint(1, _MOST_KILLS_IN_A_ROUND), kills - counts["kills"])):
            # Short waits are likelier, since a resumed job has less left to do. Any moment of a whole job can be hit.
            if wait([process.sentinel for process in processes], seconds * chance.random() ** 2):
                break
            counts["kills" if job.interrupt(processes, chance) else "too late"] += 1
            if not any(process.is_alive() for process in processes):
                processes = job.start(out)
        finish(job, processes)
        found = job.digests(out)
        if differing := sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name)):
            print(f"{job.name}: {', '.join(differing)} differ", flush=True)
        counts.update({"results": 1, "different": bool(differing)})
    shutil.rmtree(out)
    return counts + Counter(files=len(expected), seconds=round(time.monotonic() - started))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--kills", type=int, default=1000)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--only", default="", help="run only the jobs with this in their name")
    options, results = arguments.parse_args(), {}
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.
    warnings.simplefilter("ignore", dp.PipelineWarning)
    with workspace(options.work) as scratch:
        cluster = Cluster(scratch)
        chosen = [job for job in jobs(scratch, cluster) if options.only in job.name]
        with cluster.running():
            for job in chosen:
                kills = -(-options.kills * job.share // sum(one.share for one in chosen))
                results[job.name] = soak(job, kills, scratch / "out", random.Random(f"{options.seed} {job.name}"))
                print(job.name, dict(results[job.name]), flush=True)
    results["all"] = total = sum(results.values(), Counter())
    columns = ("kills", "too late", "results", "files", "different", "seconds")
    print(
        "\n"
        + format_table(["job", *columns], [[name, *(own[one] for one in columns)] for name, own in results.items()])
    )
    sys.exit(bool(total["different"]))


if __name__ == "__main__":
    main()
