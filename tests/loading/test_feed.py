import itertools
import threading

import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.loading import feed, order
from dlrm_pipeline.loading.feed import Feeds
from tests.gpu.checks import check_feeds
from tests.support import AS_READ, numbered

CPU, META = torch.device("cpu"), torch.device("meta")


def prefetching():
    return any(thread.name.startswith("prefetch") for thread in threading.enumerate())


@pytest.mark.parametrize(("batch_size", "first_step"), [(500, 4), (7, 340), (5000, 1)])
def test_every_feed_gives_the_batches_of_the_public_loader(own_data, monkeypatch, batch_size, first_step):
    check_feeds(own_data, monkeypatch, CPU, batch_size, first_step)


def test_workers_give_the_same_batches(own_data):
    feeds = Feeds(own_data.train, 500, 3, 4)
    found, expected = (list(itertools.islice(one, 9)) for one in (feeds.gathered_on_host(CPU, 1), feeds.on_host()))
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


def test_the_order_is_that_of_the_first_release():
    """A run that is resumed in the middle of an epoch relies on it."""
    rows = [batch[:2].tolist() for batch in order.EpochOrder(600_001, 3, 1, True).batches(200_000)]
    assert rows == [[287814, 532132], [372779, 369443], [280165, 218706], [167092]]


@pytest.mark.parametrize(
    ("device", "free", "window_bytes", "workers", "chosen"),
    [
        (CPU, None, 10**9, 0, "on_host"),
        (META, 10**9, 10**9, 0, "resident"),
        (META, 1000, 10**9, 0, "by_window"),
        (META, 1000, 1000, 0, "gathered_on_host"),
        (META, 10**9, 10**9, 1, "gathered_on_host"),
    ],
)
def test_the_choice_of_a_feed(own_data, monkeypatch, device, free, window_bytes, workers, chosen):
    monkeypatch.setattr(feed, "_MAX_WINDOW_BYTES", window_bytes)
    assert Feeds(own_data.train, 500, 0).fastest(device, free, workers).__name__ == chosen


def test_only_a_devices_feed_has_a_thread_and_it_ends_with_the_feed(own_data):
    feeds = Feeds(own_data.train, 500, 0)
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
    batches = Feeds(dp.open_data(data.path).train, order.BLOCK_ROWS, 0).by_window(CPU)
    assert len(list(itertools.islice(batches, 2))) == 2
    with pytest.raises(dp.PipelineError, match=r"labels\.npy"):
        next(batches)
    assert not prefetching()
