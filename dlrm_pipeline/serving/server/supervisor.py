"""`--workers`: several processes that accept from one socket. One that dies is replaced."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from dlrm_pipeline.base.console import printable
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.serving.server.worker import Worker

_CONTEXT = multiprocessing.get_context("fork")
_SECONDS_BETWEEN_TRIES = 30


def supervise(worker: Worker, on_ready: Callable[[str], None], should_stop: Callable[[], bool]) -> None:
    """The workers start one after another, so that what the first compiles is there for the rest."""
    processes: list[BaseProcess] = []
    next_try = 0.0
    try:
        while len(processes) < worker.options.workers and not should_stop():
            version = _start(worker, processes, should_stop)
        if not should_stop():
            on_ready(version)
        while not should_stop():
            _remove_dead(processes)
            is_due = len(processes) < worker.options.workers and (time.monotonic() > next_try or not processes)
            if is_due and not _try_to_replace(worker, processes, should_stop):
                next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
            wait([process.sentinel for process in processes], timeout=0.2)
    finally:
        worker.listener.close()
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()


def _remove_dead(processes: list[BaseProcess]) -> None:
    for process in [process for process in processes if process.exitcode is not None]:
        processes.remove(process)
        print(f"warning: A worker ended with status {process.exitcode}.", file=sys.stderr, flush=True)


def _try_to_replace(worker: Worker, processes: list[BaseProcess], should_stop: Callable[[], bool]) -> bool:
    """It fails while the folder holds a model that the others do not serve. With no others, that ends the server."""
    try:
        _start(worker, processes, should_stop)
    except PipelineError as error:
        if not processes:
            raise
        print(printable(f"warning: A worker cannot be replaced yet. {error}"), file=sys.stderr, flush=True)
        return False
    return True


def _start(worker: Worker, processes: list[BaseProcess], should_stop: Callable[[], bool]) -> str:
    """Add a worker to `processes` once it is ready, and return its model's version."""
    parent, (receiver, sender) = os.getpid(), _CONTEXT.Pipe(duplex=False)

    def run() -> None:
        try:
            worker.run(sender.send, lambda: should_stop() or os.getppid() != parent)
        except PipelineError as error:
            sender.send(PipelineError(str(error)))

    process = _CONTEXT.Process(target=run)
    process.start()
    sender.close()
    with receiver:
        try:
            answer = receiver.recv()
        except EOFError:
            answer = PipelineError("A worker ended while it loaded the model. Check that there is enough memory.")
    if isinstance(answer, PipelineError):
        process.join()
        raise answer
    processes.append(process)
    return str(answer)
