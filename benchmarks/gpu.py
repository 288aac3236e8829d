"""`mlperf` at batch 65,536 with NVIDIA's table sizes, beside a plain DLRM with an EmbeddingBag for each table."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import dlrm_pipeline as dp
from benchmarks.measure import generated, parser, print_rates, seconds_of, workspace
from dlrm_pipeline.loading.collate import Tensors
from dlrm_pipeline.loading.feed import Feeds
from dlrm_pipeline.model.devices import choose_device, tensor_float
from dlrm_pipeline.model.embeddings import Placement
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.storage.dataset import Data
from dlrm_pipeline.training.acceleration import GraphedStep, accelerate
from dlrm_pipeline.training.distributed.world import World
from dlrm_pipeline.training.step import Step

NVIDIA_TABLE_SIZES = (
    7912889, 33823, 17139, 7339, 20046, 4, 7105, 1382, 63, 5554114, 582469, 245828, 11, 2209, 10667, 104, 4, 968,
    15, 8165896, 2675940, 7156453, 302516, 12022, 97, 35,
)  # fmt: skip
_RATE, _SKEW = 0.01, 1.1
Runner = Callable[[Tensors], object]


class PlainDLRM(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(size, 128, mode="sum", sparse=True) for size in sizes)
        for table in self.tables.parameters():
            nn.init.uniform_(table, -0.01, 0.01)
        self.bottom, self.top = _mlp(13, 512, 256, 128), _mlp(479, 1024, 1024, 512, 256, 1)[:-1]
        self.pairs = torch.tril_indices(27, 27, -1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        bottom = self.bottom(dense.nan_to_num().clamp(min=0).log1p())
        found = [
            table(ids.unsqueeze(1)).to(bottom.dtype)
            for table, ids in zip(self.tables, sparse.t().contiguous(), strict=True)
        ]
        vectors = torch.stack([bottom, *found], 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def plain(sizes: Sequence[int], device: torch.device) -> Runner:
    with device:
        model = PlainDLRM(sizes)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)

    def step(batch: Tensors) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(batch["dense"], batch["sparse"])
        nn.functional.binary_cross_entropy_with_logits(logits.float(), batch["labels"]).backward()
        optimizer.step()

    return step


def ours(data: Data, sizes: Sequence[int], device: torch.device, first: Tensors) -> tuple[str, Runner]:
    """The name says which fast paths are in use, since each is dropped where it fails its check."""
    architecture = dp.DLRM(data, preset="mlperf").architecture
    recipe = dataclasses.replace(architecture.recipe, batch_size=len(first["labels"]))
    architecture = dataclasses.replace(architecture, recipe=recipe, id_counts=tuple(sizes))
    model = Network(architecture, Placement(device))
    for table in model.embeddings.parameters():
        nn.init.uniform_(table, -0.01, 0.01)
    step = Step(model, World(device), data, bf16=device.type == "cuda")
    runner = accelerate(step, first)
    step.set_rates(_RATE)
    paths = [
        "fast kernels" if step.fast else "NO fast kernels",
        "graph" if isinstance(runner, GraphedStep) else "NO graph",
    ]
    return f"ours ({', '.join(paths)})", runner


def skewed_ids(rows: int, sizes: Sequence[int], device: torch.device) -> Tensor:
    limits = torch.tensor(sizes, device=device)
    draws = torch.rand(rows, len(sizes), device=device, dtype=torch.float64)
    return torch.minimum(((1 + draws * ((limits + 1) ** (1 - _SKEW) - 1)) ** (1 / (1 - _SKEW))).long(), limits) - 1


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batch-size", type=int, default=65_536)
    arguments.add_argument("--steps", type=int, default=50)
    arguments.add_argument("--max-ids", type=int, default=max(NVIDIA_TABLE_SIZES), help="for a GPU under 24 GB")
    arguments.add_argument("--cpu", action="store_true", help="check this benchmark where there is no GPU")
    options = arguments.parse_args()
    device, size = choose_device(not options.cpu), options.batch_size
    sizes, wait = (
        [min(rows, options.max_ids) for rows in NVIDIA_TABLE_SIZES],
        torch.get_device_module(device).synchronize,
    )
    with workspace(options.work) as scratch, tensor_float(True):
        data = dp.preprocess(generated(scratch, 16 * size), scratch / "data", split="100/0/0", quiet=True)
        data.splits["train"].verify()
        data.arrays["train"]["sparse"] = skewed_ids(16 * size, sizes, device).int().cpu().numpy()
        batches, rates = Feeds(data.train, size, 0).resident(device), {}
        # Each holds 17 GB of tables, so they run one after the other and not in turn.
        for is_ours in (True, False):
            name, runner = ours(data, sizes, device, next(batches)) if is_ours else ("plain", plain(sizes, device))

            def steps(runner: Runner = runner) -> None:
                for _ in range(options.steps):
                    runner(next(batches))
                wait()

            rates[name] = [options.steps * size / seconds_of(steps) for _ in range(options.repeats + 1)][1:]
            del runner, steps
            gc.collect()
        print_rates(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", rates, "plain")


if __name__ == "__main__":
    main()
