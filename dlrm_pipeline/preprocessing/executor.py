"""Where tasks run: on this machine's threads or on a Dask cluster.

A task is a function that reads and writes working files and returns JSON. It may run twice. Where those files are
on the disk, its result is saved beside them, so that a job that was killed does not repeat it.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.process import reuse_large_buffers
from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.options.preprocessing import PreprocessOptions
from dlrm_pipeline.preprocessing.working_files import WorkingFiles

Task = Callable[[], Any]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_once(task: Task, result_path: Path) -> Any:
    with suppress(FileNotFoundError):
        return json.loads(result_path.read_bytes())
    text = json.dumps(task())
    unfinished = result_path.with_suffix(f".{uuid.uuid4().hex}")
    unfinished.write_text(text)
    unfinished.replace(result_path)
    return json.loads(text)


@dataclass(frozen=True)
class Executor:
    pool: Any
    """Anything with the `submit` of `concurrent.futures`."""
    files: WorkingFiles
    console: Console

    def run(self, stage: str, tasks: Sequence[Task], after: Callable[[int], None] | None = None) -> list[Any]:
        """The results in order. Of several errors the first in that order is raised, whatever ran first.

        `after` is called with each task's number once its result is saved.
        """
        if self.files.durable:
            folder = self.files.folder
            tasks = [partial(_run_once, task, folder / f"{stage}-{number}.done") for number, task in enumerate(tasks)]
        futures = [self.pool.submit(task) for task in tasks]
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
def open_executor(options: PreprocessOptions, files: WorkingFiles, console: Console) -> Iterator[Executor]:
    if options.cluster is None:
        reuse_large_buffers()
        with ThreadPoolExecutor(options.threads or available_cores()) as pool:
            yield Executor(pool, files, console)
        return
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(options.cluster, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PipelineError(f"No Dask scheduler answers at {options.cluster}: {error}. Check the address.") from error
    with client:
        work = files.folder
        answers = client.run(os.path.isdir, str(work), on_error="ignore")  # A worker that has just died gives none.
        if cut_off := [worker for worker, sees in answers.items() if not sees]:
            raise PipelineError(f"The worker {cut_off[0]} cannot see {work.parent}. Put --out on shared storage.")
        try:
            yield Executor(client.get_executor(pure=False), files, console)
        except distributed.KilledWorker as error:
            raise ClusterFailure(
                "Workers died again and again on one task, most likely for lack of memory. Give them more, then "
                "run the same command: finished tasks are kept."
            ) from error


class ClusterFailure(PipelineError):
    """The cluster failed and the input did not, so finished tasks are kept."""
