import gc
import itertools
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import dlrm_pipeline as dp
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.order import EpochOrder

# Each spawned worker imports torch anew, so there is one such case.
WORKERS = [(0, None, False), *itertools.product([1, 2, 7], ["fork"], [True, False]), (2, "spawn", True)]


def numbers(loader):
    return [batch.dense[:, 0].int().tolist() for batch in loader]


def whole_epochs(loader):
    epochs = [numbers(loader) for _ in range(3)]
    orders = [tuple(itertools.chain(*epoch)) for epoch in epochs]
    assert [sorted(rows) for rows in orders] == [list(range(1009))] * 3 and len(set(orders)) == 3
    return epochs


@pytest.mark.parametrize(("workers", "start", "persistent"), WORKERS)
def test_make_loader_gives_every_row_once_and_the_same_batches(counted, workers, start, persistent):
    loader = dp.make_loader(
        counted.train, 64, num_workers=workers, multiprocessing_context=start, persistent_workers=persistent
    )
    epochs = whole_epochs(loader)
    assert epochs == whole_epochs(dp.make_loader(counted.train, 64)) and len(epochs[0]) == len(loader) == 16


@pytest.mark.parametrize(("workers", "start", "persistent"), WORKERS)
def test_streaming_gives_every_row_once(files, counted, workers, start, persistent):
    dataset = dp.StreamingDataset(files, counted.encoder, batch_size=64, shuffle_buffer=100, chunk_size=2000)
    whole_epochs(
        DataLoader(dataset, None, num_workers=workers, multiprocessing_context=start, persistent_workers=persistent)
    )


def test_streaming_encodes_as_preprocessing_does(log, data):
    batches = list(dp.make_loader(dp.StreamingDataset(log, data.encoder, 300, shuffle_buffer=0, chunk_size=99_999)))
    streamed = [torch.cat(parts)[-len(data.test) :] for parts in zip(*(batch[:3] for batch in batches), strict=True)]
    torch.testing.assert_close(streamed, dp.collate(data.test[:])[:3], equal_nan=True)


def test_workers_are_kept_between_epochs(counted):
    loader, others = dp.make_loader(counted.train, 256, num_workers=2), set(psutil.Process().children())
    workers = [numbers(loader) and set(psutil.Process().children()) - others for _ in range(2)]
    assert workers[0] == workers[1] and len(workers[0]) == 2


@given(st.integers(0, 700), st.integers(1, 150), st.integers(0, 9), st.booleans())
def test_an_epoch_is_a_permutation_that_can_be_entered_anywhere_on_any_device(
    monkeypatch, rows, batch_size, first, shuffle
):
    monkeypatch.setattr(order, "BLOCK_ROWS", 8)
    monkeypatch.setattr(order, "WINDOW_ROWS", 64)
    epoch = EpochOrder(rows, seed=first, epoch=1, shuffle=shuffle)
    batches = [batch.tolist() for batch in epoch.batches(batch_size)]
    assert sorted(itertools.chain(*batches)) == list(range(rows)) and all(
        len(batch) == batch_size for batch in batches[:-1]
    )
    on_device = EpochOrder(rows, first, 1, shuffle, torch.device("cpu"))
    assert [batch.tolist() for batch in on_device.batches(batch_size, first)] == batches[first:]
    for window in range(rows // 64):
        assert sorted(epoch.window(window)) == sorted(row for run in epoch.runs(window) for row in range(*run))


def test_an_epoch_of_billions_is_entered_at_its_end():
    rows = 4_400_000_007
    last = np.concatenate(list(EpochOrder(rows, 0, 0, True).batches(1000, rows // 1000 - 600)))
    assert len(np.unique(last)) == 600_007 and 2**32 < last.max() < rows


def test_data_that_was_not_shuffled_on_disk_keeps_its_order(files, prepare):
    data = prepare(files, dense="amount", randomize="none")
    assert (
        numbers(dp.make_loader(data.train, 900))
        == [list(range(807))]
        != numbers(dp.make_loader(data.train, 900, shuffle=True))
    )


def test_samplers_mean_what_torch_says(counted):
    dataset, sampler = counted.train, BatchSampler(SequentialSampler(range(10)), 4, drop_last=False)
    expected = [dataset[rows][0][:, 0].astype(int).tolist() for rows in sampler]
    assert numbers(dp.make_loader(dataset, batch_sampler=sampler)) == expected
    assert numbers(dp.make_loader(dataset, 4, sampler=range(10))) == expected
    assert numbers(DataLoader(dataset, sampler=sampler, batch_size=None, collate_fn=dp.collate)) == expected
    assert [dense[:, 0].tolist() for dense, _, _ in DataLoader(dataset, sampler=sampler, batch_size=None)] == expected
    with pytest.warns(dp.PipelineWarning, match="batch_sampler="):
        assert numbers(dp.make_loader(dataset, sampler=sampler)) == expected
    for collate, size in itertools.product((None, dp.collate), (1, 3)):
        with pytest.raises(dp.PipelineError, match="batch_sampler="):
            next(iter(DataLoader(dataset, size, sampler=sampler, collate_fn=collate)))


def test_accelerate_prepares_our_loaders(counted):
    from accelerate import Accelerator

    for loader in (
        DataLoader(counted.train, 64, shuffle=True, collate_fn=dp.collate),
        dp.make_loader(counted.train, 64),
    ):
        whole_epochs(Accelerator(cpu=True).prepare(loader))


def test_cycle_starts_fresh_passes_and_keeps_no_batch(counted):
    batches = dp.cycle(dp.make_loader(counted.train, 1009))
    assert numbers([next(batches)]) != numbers([next(batches)])

    class Watching:
        """Checks, while it makes a batch, that the one before has been freed."""

        last = None

        def make(self):
            assert self.last is None or self.last() is None
            self.last = weakref.ref(batch := torch.zeros(1))
            return batch

        def __iter__(self):
            return (self.make() for _ in range(2))

    batches = dp.cycle(Watching())
    for _ in range(5):
        next(batches)
    for empty in (dp.make_loader(counted.val), iter([1])):
        with pytest.raises(dp.PipelineError, match="no batches"):
            list(itertools.islice(dp.cycle(empty), 2))


@pytest.mark.parametrize(("persistent", "epochs"), [(True, 40), (False, 6)])
def test_many_short_epochs_leave_nothing_behind(counted, persistent, epochs):
    def resources():
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":  # Torch's queues end their threads a moment after they close.
                thread.join(10)
        return len(psutil.Process().children()), threading.active_count(), psutil.Process().num_fds()

    def run(count):
        loader = dp.make_loader(counted.train, 600, num_workers=2, persistent_workers=persistent)
        for _ in itertools.islice(dp.cycle(loader), 2 * count + 1):
            gc.collect()

    gc.collect()
    gc.freeze()
    try:
        run(1)
        before = resources()
        run(epochs)
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finally:
        gc.unfreeze()
