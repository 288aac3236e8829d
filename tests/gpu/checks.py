"""Checks that run both in Triton's interpreter and on a GPU."""

import dataclasses
import itertools

import torch

from dlrm_pipeline.options.presets import PRESETS
from dlrm_pipeline.training.optim.rows import RowOptimizer


def recipe(kind):
    return dataclasses.replace(PRESETS["mlperf"], table_optimizer=kind, batch_size=2, table_l2=0.1)


def check_kernels(device):
    from dlrm_pipeline.training.optim.rows_triton import TritonRowOptimizer

    torch.manual_seed(0)
    for kind, (width, dtype) in itertools.product(("sgd", "adagrad"), ((16, torch.bfloat16), (21, torch.float32))):
        start = torch.randn(40, width, device=device)
        fast, plain = (TritonRowOptimizer(start.clone(), recipe(kind)), RowOptimizer(start.clone(), recipe(kind)))
        for count in (101, 32, 1):
            rows = (torch.rand(count, device=device) ** 4 * 40).long()  # One row fills several blocks.
            gradient = torch.randn(count, width, device=device).to(dtype)
            for optimizer in (fast, plain):
                optimizer.rate.fill_(0.1)
                optimizer.update(rows, gradient)
        torch.testing.assert_close((fast.weight, fast.state), (plain.weight, plain.state), atol=1e-4, rtol=1e-4)
