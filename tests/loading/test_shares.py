"""How rows are divided among ranks. Each rank's part is read here in turn, in one process."""

import itertools
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlrm_pipeline as dp
from dlrm_pipeline.backends.distributed.local_batches import RankFeeds, epoch_local_rows
from dlrm_pipeline.loading import order
from dlrm_pipeline.loading.order import EpochOrder
from dlrm_pipeline.storage.split import Split
from dlrm_pipeline.training.validation import LocalSplit
from tests.backends.rank_checks import check_local_batches

CPU = torch.device("cpu")


@pytest.mark.parametrize(("batch_size", "first_step", "ranks"), [(500, 4, 3), (2, 1199, 4), (5000, 1, 2)])
def test_the_ranks_local_batches_make_up_each_batch(own_data, monkeypatch, batch_size, first_step, ranks):
    check_local_batches(own_data, monkeypatch, CPU, batch_size, first_step, ranks)


def test_a_device_gets_a_ranks_own_rows_alone(counted):
    feeds = RankFeeds(counted.train, 600, 0, rank=3, ranks=4)
    with closing(feeds.fastest(torch.device("meta"))) as batches:
        found = [(len(one["sparse"]), len(one.local.positions)) for one in itertools.islice(batches, 2)]
    assert found == [(150, 150), (103, 100)]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_rank_reads_ahead_its_own_blocks_and_few_others_whichever_device_sorts(counted, monkeypatch, ranks):
    monkeypatch.setattr(order, "BLOCK_ROWS", 512)
    monkeypatch.setattr(order, "WINDOW_ROWS", 32 * 512)
    rows, dataset, is_read = 100_003, counted.train, np.zeros(100_003, bool)
    monkeypatch.setattr(dataset, "read_ahead", lambda ranges: [is_read[slice(*one)].fill(True) for one in ranges])
    on_host, on_device = (
        epoch_local_rows(dataset, EpochOrder(rows, 0, 0, True, device), 8192, 0, ranks // 2, ranks)
        for device in (None, CPU)
    )
    for (own, share), (same, same_share) in zip(on_host, on_device, strict=True):
        assert is_read[own].all() and np.array_equal(own, same) and np.array_equal(share[0], same_share[0])
    assert 1 / ranks <= is_read.mean() < 1 / ranks + 0.1


@given(st.integers(0, 40), st.integers(1, 9))
def test_held_out_stretches_are_equally_long_and_count_each_row_once(rows, ranks):
    parts = [LocalSplit(Split({"labels": np.arange(rows)}), rank, ranks) for rank in range(ranks)]
    counted = [part.view(part.repeated, part.rows)["labels"] for part in parts]
    assert {part.rows for part in parts} == {-(-rows // ranks)} and np.concatenate(counted).tolist() == [*range(rows)]


@pytest.mark.parametrize(("ranks", "chunk_size", "workers"), [(2, 10**6, 0), (7, 10**6, 0), (3, 900, 0), (2, 900, 2)])
def test_streaming_gives_each_row_to_one_rank(files, counted, monkeypatch, ranks, chunk_size, workers):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    by_rank = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        dataset = dp.StreamingDataset(files, counted.encoder, 64, shuffle_buffer=100, chunk_size=chunk_size)
        by_rank.append([row for batch in dp.make_loader(dataset, num_workers=workers) for row in batch.dense[:, 0]])
    assert sorted(itertools.chain(*by_rank)) == list(range(1009)) and min(map(len, by_rank)) > 1009 / ranks / 3
    assert sum(len(batch.label) for batch in dp.StreamingDataset(files, counted.encoder, ranks=1)) == 1009
    with pytest.raises(dp.PipelineError, match="below ranks"):
        dp.StreamingDataset(files, counted.encoder, rank=2, ranks=2)
