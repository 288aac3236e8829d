"""Where tasks run, on threads or on Dask, and the files that they hand to later tasks, on the disk or in memory.

The stages are the same either way, and so are the bytes of the result.

A task is a function that reads and writes working files and returns JSON. It may run twice. Where those files are
on the disk, its result is saved beside them, so that a job that was killed does not repeat it.
"""

import json
import math
import mmap
import os
import threading
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import as_bytes, read_at, read_into, write_at
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.base.process import available_cores, free_host_memory, reuse_large_buffers
from dlrm_pipeline.errors import Outage, PipelineError, import_extra
from dlrm_pipeline.options.preprocessing import PreprocessOptions

_DEFAULT_BUDGET = 10**9
_HUGE_PAGE_BYTES = 2 << 20


def memory_budget(options: PreprocessOptions) -> int:
    """Bytes. A cluster's workers share nothing but the disk."""
    if options.cluster:
        return 0
    return min(_DEFAULT_BUDGET, free_host_memory() // 4) if options.work_memory is None else options.work_memory * 10**6


class WorkingFiles:
    """Each read lies within one earlier write. Nobody changes an array that was read."""

    durable = True
    """Whether the files outlive the process, so that a later job can go on from them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, name: str, offset: int, arrays: Sequence[np.ndarray]) -> None:
        write_at(self.folder / name, offset, arrays)

    def buffer(self, dtype: Any, *shape: int) -> np.ndarray:
        """An empty array to fill and then write. In memory, it becomes the file with no copy."""
        return np.empty(shape, dtype)

    def read(self, name: str, offset: int, dtype: Any, *shape: int) -> np.ndarray:
        return read_at(self.folder / name, offset, dtype, *shape)

    def read_into(self, name: str, offset: int, out: np.ndarray) -> None:
        read_into(self.folder / name, offset, out)

    def discard_before(self, name: str, offset: int) -> None:
        """Say that the start of a file will not be read again. On the disk that changes nothing."""

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


class FilesInMemory(WorkingFiles):
    """What is written beyond the budget goes to the disk, so memory is bounded even if the job was underestimated."""

    durable = False

    def __init__(self, folder: Path, budget: int) -> None:
        super().__init__(folder)
        self._room, self._lock = budget, threading.Lock()
        self._writes: dict[str, list[tuple[int, np.ndarray]]] = {}
        """For each file, the offset and the bytes of each write that is in memory, in the order of the offsets."""

    def write(self, name: str, offset: int, arrays: Sequence[np.ndarray]) -> None:
        size = sum(array.nbytes for array in arrays)
        with self._lock:
            if fits := size <= self._room:
                self._room -= size
        if not fits:
            return super().write(name, offset, arrays)
        if len(arrays) == 1 and isinstance(arrays[0].base, mmap.mmap):
            data = np.ndarray(size, np.uint8, arrays[0].base)
        else:
            data = np.concatenate(list(map(as_bytes, arrays)), out=self.buffer(np.uint8, size))
        self._writes.setdefault(name, []).append((offset, data))

    def buffer(self, dtype: Any, *shape: int) -> np.ndarray:
        """Large arrays are mapped, in huge pages where there are some: `malloc` would keep their memory after use."""
        if (size := np.dtype(dtype).itemsize * math.prod(shape)) < _HUGE_PAGE_BYTES:
            return np.empty(shape, dtype)
        mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE_BYTES)
        return np.ndarray(shape, dtype, mapping)

    def _held(self, name: str, offset: int, size: int) -> np.ndarray | None:
        writes = self._writes.get(name, [])
        if not (index := bisect_right(writes, offset, key=lambda write: write[0])):
            return None
        start, data = writes[index - 1]
        return data[offset - start :][:size] if offset + size <= start + len(data) else None

    def read(self, name: str, offset: int, dtype: Any, *shape: int) -> np.ndarray:
        held = self._held(name, offset, np.dtype(dtype).itemsize * math.prod(shape))
        return super().read(name, offset, dtype, *shape) if held is None else held.view(dtype).reshape(shape)

    def read_into(self, name: str, offset: int, out: np.ndarray) -> None:
        if (held := self._held(name, offset, out.nbytes)) is None:
            return super().read_into(name, offset, out)
        as_bytes(out)[:] = held

    def discard_before(self, name: str, offset: int) -> None:
        """The pages go back to the system at once, which uses them for the arrays that are being written."""
        for start, data in self._writes.get(name, []):
            length = min(offset - start, len(data)) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
            if length > 0 and isinstance(data.base, mmap.mmap):
                data.base.madvise(mmap.MADV_DONTNEED, 0, length)

    def remove(self, name: str) -> None:
        with self._lock:
            self._room += sum(len(data) for _, data in self._writes.pop(name, []))
        super().remove(name)


Task = Callable[[], Any]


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
            raise Outage(
                "Workers died again and again on one task, most likely for lack of memory. Give them more, then "
                "run the same command: finished tasks are kept."
            ) from error
        except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError) as error:
            raise Outage(
                f"The Dask cluster at {options.cluster} was closed or restarted, or the connection to it was lost. "
                "Once it runs again, run the same command: finished tasks are kept."
            ) from error
