"""What the code that opens files of any format shares."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.schema import Column

_MAX_THREADS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class OpenRequest:
    """What is known before a file is opened."""

    options: ReadOptions
    expected: Collection[str] = ()
    """Column names that may come."""
    known: Sequence[Column] = ()
    """The columns of the schema, if there is one yet. Formats with no fixed columns then take these."""

    @property
    def threads(self) -> int:
        return min(getattr(self.options, "threads", None) or os.cpu_count() or 1, _MAX_THREADS)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Results in order. Unlike `Executor.map`, this takes only a few items ahead, so memory stays bounded."""
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
