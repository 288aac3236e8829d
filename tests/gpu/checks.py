"""Checks that run both without a GPU and on one."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import dlrm_pipeline as dp
from dlrm_pipeline.backends.cuda import device_metrics
from dlrm_pipeline.backends.cuda import feeds as upload
from dlrm_pipeline.backends.cuda.device_metrics import HeldOutRowsOnDevice
from dlrm_pipeline.backends.cuda.feeds import DeviceFeeds
from dlrm_pipeline.loading import feed, order
from dlrm_pipeline.loading.collate import to_tensors
from dlrm_pipeline.metrics import collector
from dlrm_pipeline.metrics import definitions as metrics
from dlrm_pipeline.training import validation as held_out
from dlrm_pipeline.training.world import World
from tests.support import purchases


class Annealed(torch.nn.Module):
    """Its result depends on Python state, which a graph would freeze."""

    steps = 0

    def forward(self, vectors):
        self.steps += self.training
        return vectors.flatten(1) * min(self.steps / 20, 1)


def check_feeds(data, monkeypatch, device, batch_size, first_step):
    """Against the public loader, over many windows, chunks and blocks, and into the next epoch."""
    monkeypatch.setattr(order, "BLOCK_ROWS", 64)
    monkeypatch.setattr(order, "WINDOW_ROWS", 256)
    monkeypatch.setattr(feed, "_CHUNK_BYTES", 4000)
    monkeypatch.setattr(upload, "_BLOCK_BYTES", 9000)
    loaded = itertools.islice(dp.cycle(dp.make_loader(data.train, batch_size, seed=3)), first_step, first_step + 20)
    expected = [
        {"dense": dense, "sparse": sparse.int(), "labels": labels, "weights": weights}
        for dense, sparse, labels, weights in loaded
    ]
    feeds = DeviceFeeds(data.train, batch_size, 3, first_step)
    for batches in (feeds.on_host(), feeds.gathered_on_host(device), feeds.resident(device), feeds.by_window(device)):
        found = list(itertools.islice(batches, 20))
        batches.close()
        assert [len(batch.pop("places")) for batch in found] == [len(batch["labels"]) for batch in expected]
        torch.testing.assert_close(found, expected, check_device=False, equal_nan=True, rtol=0, atol=0)


def check_held_out_rows(data, monkeypatch, device, exact_rows, free_memory):
    """Against the host's metrics and sample. Scores are rounded, so that many are tied."""
    monkeypatch.setattr(metrics, "EXACT_ROWS", exact_rows)
    monkeypatch.setattr(device_metrics, "EXACT_ROWS", exact_rows)
    monkeypatch.setattr(device_metrics, "_BLOCK_BYTES", 3000)
    monkeypatch.setattr(device_metrics, "free_device_memory", lambda _: free_memory)
    monkeypatch.setattr(collector, "sampled_rows", lambda rows: np.arange(0, rows, 7))

    def score(batch):
        return (batch["sparse"].sum(1) % 32 + batch["labels"] * 8) / 64

    scorer = mock.Mock(score_tensors=score, score_arrays=lambda arrays: score(to_tensors(arrays)).numpy())
    on_device, on_host = HeldOutRowsOnDevice(data, World(device)), held_out.HeldOutRows(data, World(device))
    for split in ("val", "test", "val"):
        found, expected = on_device.score(scorer, split), on_host.score(scorer, split)
        assert found.metrics == pytest.approx(expected.metrics, abs=1e-12)
        np.testing.assert_array_equal(found.sample.table, expected.sample.table)


def check_two_towers(prepare, tmp_path):
    items = pd.DataFrame({"item_id": range(205), "tags": [f"genre{item % 10}|all" for item in range(205)]})
    data = prepare(purchases(600), implicit="item_id", per="user_id", join={"item_id": items})
    options = {"quiet": True, "max_steps": 4, "embedding_dim": 16, "top_mlp": 8}
    exact = options | {"optimizer": "sgd", "table_optimizer": "sgd", "precision": "float32"}
    on_gpu, on_cpu = (dp.train(data, tmp_path / str(gpu), gpu=gpu, **exact) for gpu in (True, False))
    found, expected = dp.recommend(on_gpu, range(20), gpu=True), dp.recommend(on_cpu, range(20))
    np.testing.assert_allclose(found.score, expected.score, atol=1e-3)
    assert len(dp.embeddings(on_gpu, "item_id")) == 205
    assert dp.train(data, tmp_path / "usual", gpu=True, **options).metrics["test"]["rows"]
