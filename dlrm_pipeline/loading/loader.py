"""DataLoaders that yield every row once per epoch, and endless iteration over them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Sampler

from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.loading.collate import collate
from dlrm_pipeline.loading.order import EpochOrder

Item = TypeVar("Item")
DEFAULT_BATCH_SIZE = 2048


class EpochBatches(Sampler[Any]):
    """A batch sampler that moves on to the next epoch's order with each pass."""

    def __init__(self, dataset: Any, batch_size: int, shuffle: bool, seed: int, drop_last: bool = False) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise PipelineError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        self.dataset, self.batch_size, self.shuffle, self.seed = dataset, int(batch_size), shuffle, seed
        self.drop_last, self.epoch, self.first_batch = drop_last, 0, 0

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def seek(self, step: int) -> None:
        """Make the next pass start where an unbroken run would be after `step` batches."""
        self.epoch, self.first_batch = divmod(step, len(self))

    def __iter__(self) -> Iterator[np.ndarray]:
        # This is a generator, so the epoch moves on when a pass is begun and not when an iterator is made:
        # a DataLoader with workers makes two for its first pass.
        order, first = EpochOrder(len(self.dataset), self.seed, self.epoch, self.shuffle), self.first_batch
        self.epoch, self.first_batch = self.epoch + 1, 0
        for rows in order.batches(self.batch_size, first, getattr(self.dataset, "read_ahead", None)):
            if len(rows) == self.batch_size or not self.drop_last:
                yield rows


def make_loader(
    dataset: Dataset[Any],
    batch_size: int | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    num_workers: int = 0,
    *,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Any = None,
    drop_last: bool = False,
    collate_fn: Callable[[Any], Any] | None = None,
    **keywords: Any,
) -> DataLoader[Any]:
    """Return a DataLoader of `Batch`es, which are the same for any count of workers, and in a new order each epoch.

    Args:
        dataset: A split of a dataset, or a `StreamingDataset`.
        batch_size: The rows in a batch. The default is 2048.
        shuffle: By default true for training rows that were written with `--randomize total`.
        seed: Seeds the order of the rows.

    Other arguments, such as `sampler` and `pin_memory`, have their meanings in torch's DataLoader.

    Example:
        >>> next(iter(dp.make_loader(data.train, batch_size=64))).label.shape
        torch.Size([64])
    """
    # Without a generator of its own, a DataLoader draws from torch's global one on each pass.
    keywords.setdefault("generator", torch.Generator().manual_seed(seed))
    keywords.setdefault("persistent_workers", num_workers > 0)
    if isinstance(dataset, IterableDataset):
        if any(value is not None for value in (batch_size, shuffle, sampler, batch_sampler, collate_fn)) or drop_last:
            raise PipelineError("A StreamingDataset makes its own batches. Give it the batch size and shuffle buffer.")
        return DataLoader(dataset, batch_size=None, num_workers=num_workers, **keywords)
    if isinstance(sampler, BatchSampler) and batch_sampler is None:
        warn("A BatchSampler was passed as sampler=, and is used as batch_sampler=, with its own batch size.")
        sampler, batch_sampler, batch_size = None, sampler, None
    if shuffle and (sampler is not None or batch_sampler is not None):
        raise PipelineError("A sampler sets the order of the rows. Leave out shuffle=True.")
    if batch_sampler is not None and (sampler is not None or batch_size is not None or drop_last):
        raise PipelineError("batch_sampler= makes the batches. Leave out sampler=, batch_size= and drop_last=.")
    size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    if sampler is not None:
        batch_sampler = BatchSampler(sampler, size, drop_last)
    elif batch_sampler is None:
        shuffle = getattr(dataset, "shuffles", False) if shuffle is None else shuffle
        batch_sampler = EpochBatches(dataset, size, shuffle, seed, drop_last)
    return DataLoader(
        dataset, batch_sampler=batch_sampler, num_workers=num_workers, collate_fn=collate_fn or collate, **keywords
    )


def ignore_signals_in_worker(_: int) -> None:
    """A `worker_init_fn`: Ctrl-C and a scheduler's SIGTERM reach every process of a job, and the parent must save."""

    def exit_with_parent(parent: Any) -> None:
        # Under a fork server, torch's watchdog watches the server, and would leave this worker running.
        while parent.is_alive():
            if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == parent.pid:
                break
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()


def cycle(loader: Iterable[Item]) -> Iterator[Item]:
    """Yield the items of `loader` again and again. No batch is kept, and no thread is started.

    Example:
        >>> batch = next(dp.cycle(dp.make_loader(data.train)))
    """
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
            del batch
        if empty:
            raise PipelineError(
                "The loader gave no batches, so it cannot be cycled. Give one that has rows on each pass."
            )
