"""Where tasks run: on this machine's threads or on a Dask cluster.

A task is a function that reads and writes files in the working folder and returns JSON. It may run twice.
Its result is saved beside its files, so that a job that was killed does not repeat it.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.options.data import PreprocessOptions

Task = Callable[[], Any]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_once(task: Task, result_path: Path) -> Any:
    with suppress(FileNotFoundError):
        return json.loads(result_path.read_bytes())
    text = json.dumps(task())
    partial = result_path.with_suffix(f".{uuid.uuid4().hex}")
    partial.write_text(text)
    partial.replace(result_path)
    return json.loads(text)


@dataclass(frozen=True)
class Executor:
    pool: Any
    """Anything with the `submit` of `concurrent.futures`."""
    work: Path
    console: Console

    def run(self, stage: str, tasks: Sequence[Task], after: Callable[[int], None] | None = None) -> list[Any]:
        """The results in order. Of several errors the first in that order is raised, whatever ran first.

        `after` is called with each task's number once its result is saved.
        """
        result_paths = [self.work / f"{stage}-{number}.done" for number in range(len(tasks))]
        futures = [self.pool.submit(_run_once, *pair) for pair in zip(tasks, result_paths, strict=True)]
        try:
            with self.console.progress(stage, len(tasks), "tasks") as progress:
                results = []
                for number, future in enumerate(futures):
                    results.append(future.result())
                    if after:
                        after(number)
                    progress.advance(1)
                return results
        finally:
            for future in futures:
                future.cancel()


@contextmanager
def open_executor(options: PreprocessOptions, work: Path, console: Console) -> Iterator[Executor]:
    if options.cluster is None:
        with ThreadPoolExecutor(options.threads or available_cores()) as pool:
            yield Executor(pool, work, console)
        return
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(options.cluster, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PipelineError(f"No Dask scheduler answers at {options.cluster}: {error}. Check the address.") from error
    with client:
        if cut_off := [worker for worker, sees in client.run(os.path.isdir, str(work)).items() if not sees]:
            raise PipelineError(f"The worker {cut_off[0]} cannot see {work.parent}. Put --out on shared storage.")
        try:
            yield Executor(client.get_executor(pure=False), work, console)
        except distributed.KilledWorker as error:
            raise ClusterFailure(
                "Workers died again and again on one task, most likely for lack of memory. Give them more, then "
                "run the same command: finished tasks are kept."
            ) from error


class ClusterFailure(PipelineError):
    """The cluster failed and the input did not, so finished tasks are kept."""
