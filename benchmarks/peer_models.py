"""The peers' training steps for the Kaggle architecture."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dlrm_pipeline.storage.dataset import Data

BOTTOM, TOP, WIDTH, RATE = (13, 512, 256, 64, 16), (367, 512, 256, 1), 16, 0.1
Step = Callable[[], object]


def reference_module(checkout: Path, name: str) -> Any:
    if str(checkout) not in sys.path:
        sys.path.append(str(checkout))
    return importlib.import_module(name)


def reference_batches(checkout: Path, data: Data, batch_size: int) -> Callable[[], Any]:
    """Rows picked one by one from arrays in memory, then the reference's own collate function."""
    collate = reference_module(checkout, "dlrm_data_pytorch").collate_wrapper_criteo_offset
    dense, sparse, labels = data.train[:]
    dense, sparse, random = (np.fmax(dense, 0).astype(np.int32), sparse.astype(np.float64), np.random.default_rng(0))
    return lambda: collate(
        [(dense[row], sparse[row], labels[row]) for row in random.integers(len(labels), size=batch_size)]
    )


def reference_step(checkout: Path, data: Data, batch_size: int) -> Step:
    network = reference_module(checkout, "dlrm_s_pytorch").DLRM_Net
    sizes = [np.array(part) for part in (data.encoder.table_sizes, BOTTOM, TOP)]
    model = network(WIDTH, *sizes, arch_interaction_op="dot", sigmoid_top=len(TOP) - 2, loss_function="bce")
    optimizer, batches = (torch.optim.SGD(model.parameters(), RATE), reference_batches(checkout, data, batch_size))

    def step() -> None:
        *inputs, labels = batches()
        optimizer.zero_grad()
        model.loss_fn(model(*inputs), labels).backward()
        optimizer.step()

    return step


def torchrec_step(sizes: Sequence[int], batches: Any) -> Step:
    """TorchRec with its fused tables, fed by our loader with `collate_lengths`."""
    import torchrec
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    names, cpu = [f"c{number}" for number in range(len(sizes))], torch.device("cpu")
    configs = [
        torchrec.EmbeddingBagConfig(size, WIDTH, name, feature_names=[name])
        for name, size in zip(names, sizes, strict=True)
    ]
    model = DLRM(torchrec.EmbeddingBagCollection(configs, device=cpu), BOTTOM[0], list(BOTTOM[1:]), list(TOP[1:]))
    model = fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": RATE}, cpu)
    optimizer = torch.optim.SGD([*model.dense_arch.parameters(), *model.over_arch.parameters()], RATE)

    def step() -> None:
        dense, lengths, indices, labels = next(batches)
        ids = torchrec.KeyedJaggedTensor.from_lengths_sync(names, indices.flatten(), lengths.flatten())
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense, ids), labels).backward()
        optimizer.step()

    return step
