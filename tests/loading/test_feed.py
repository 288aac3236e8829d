import itertools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda import feeds as device_feeds
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds, copy_uncached
from dlrm_pipeline.loading import order
from tests.gpu.checks import check_feeds
from tests.support import AS_READ, numbered

CPU, META = torch.device("cpu"), torch.device("meta")


def prefetching():
    return any(thread.name.startswith("prefetch") for thread in threading.enumerate())


@pytest.mark.parametrize(("batch_size", "first_step"), [(500, 4), (7, 340), (5000, 1)])
def test_every_feed_gives_the_batches_of_the_public_loader(own_data, monkeypatch, batch_size, first_step):
    check_feeds(own_data, monkeypatch, CPU, batch_size, first_step)


@given(st.integers(0, 70), st.integers(0, 300), st.integers(1, 2))
def test_an_uncached_copy_fills_its_target_at_any_alignment_and_nothing_else(start, size, stride):
    memory, source = np.zeros(400, np.uint8), (np.arange(size * stride) % 255 + 1).astype(np.uint8)[::stride]
    copy_uncached(memory[start : start + size], source)
    assert memory.tolist() == [0] * start + source.tolist() + [0] * (400 - start - size) and source.flags.writeable


def test_only_rows_that_are_not_in_memory_are_read_ahead(data, monkeypatch):
    monkeypatch.setattr(os, "posix_fadvise", advise := mock.Mock(), raising=False)
    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)
    for outcome, requests in ((lambda *_: 1, 0), (BlockingIOError, len(data.train.stored.arrays))):
        monkeypatch.setattr(os, "preadv", mock.Mock(side_effect=outcome))
        data.train.read_ahead([(0, 100)])
        assert advise.call_count == requests


def test_workers_give_the_same_batches(own_data):
    feeds = DeviceFeeds(own_data.train, 500, 3, 4)
    found, expected = (list(itertools.islice(one, 9)) for one in (feeds.gathered_on_host(CPU, 1), feeds.on_host()))
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


def test_the_order_of_an_epoch_is_pinned():
    """A run that is resumed in the middle of an epoch relies on it."""
    rows = [batch[:2].tolist() for batch in order.EpochOrder(600_001, 3, 1, True).batches(200_000)]
    assert rows == [[287814, 532132], [372779, 369443], [280165, 218706], [167092]]


@pytest.mark.parametrize(
    ("device", "free", "window_bytes", "workers", "chosen"),
    [
        (META, 10**9, 10**9, 0, "resident"),
        (META, 1000, 10**9, 0, "by_window"),
        (META, 1000, 1000, 0, "gathered_on_host"),
        (META, 10**9, 10**9, 1, "gathered_on_host"),
    ],
)
def test_the_choice_of_a_feed(own_data, monkeypatch, device, free, window_bytes, workers, chosen):
    monkeypatch.setattr(device_feeds, "_MAX_WINDOW_BYTES", window_bytes)
    monkeypatch.setattr(device_feeds, "free_device_memory", lambda _: free)
    assert DeviceFeeds(own_data.train, 500, 0).fastest(device, workers).__name__ == chosen


def test_only_a_devices_feed_has_a_thread_and_it_ends_with_the_feed(own_data):
    feeds = DeviceFeeds(own_data.train, 500, 0)
    for batches, has_thread in ((feeds.on_host(), False), (feeds.by_window(META), True)):
        assert next(batches)["sparse"].dtype == torch.int32 and prefetching() == has_thread
        batches.close()
        assert not prefetching()


def test_damage_that_the_thread_finds_is_raised_to_the_caller(prepare, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_ROWS", order.BLOCK_ROWS)
    data = prepare(numbered(3 * order.BLOCK_ROWS), dense="amount", **AS_READ)
    with (data.path / "train" / "labels.npy").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\7")
    batches = DeviceFeeds(dp.open_data(data.path).train, order.BLOCK_ROWS, 0).by_window(CPU)
    assert len(list(itertools.islice(batches, 2))) == 2
    with pytest.raises(dp.PipelineError, match=r"labels\.npy"):
        next(batches)
    assert not prefetching()
