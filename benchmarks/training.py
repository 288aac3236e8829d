"""Loading, training and scoring on the CPU, beside the floor, the reference and (if installed) TorchRec."""

import importlib.util
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import threadpoolctl
import torch

import dlrm_pipeline as dp
from benchmarks import floor, peer_models
from benchmarks.measure import generated, in_turn, parser, print_rates, seconds_of, workspace
from dlrm_pipeline.backends.cpu import backend as cpu_backend
from dlrm_pipeline.model.devices import CPU, supports_bf16
from dlrm_pipeline.storage.dataset import Data

# Each model's options, and the rows to time it on.
_MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "default": ({"batch_size": 1024}, 120_000),
    "default-small": ({"batch_size": 512, "top_mlp": "64"}, 300_000),
    "lean": ({"batch_size": 1024, "top_mlp": "64", "interaction": "concat"}, 600_000),
    "dlrm-kaggle-2048": ({"batch_size": 2048, "preset": "dlrm-kaggle"}, 100_000),
    "dlrm-kaggle-128": ({"batch_size": 128, "preset": "dlrm-kaggle"}, 75_000),
}


def rate_of(step: Callable[[], object], batch_size: int, rows: int) -> float:
    steps = rows // batch_size
    step()
    return steps * batch_size / seconds_of(lambda: [step() and None for _ in range(steps)])


def our_rate(data: Data, out: Path, rows: int, **options: Any) -> float:
    """As metrics.json gives it: the training steps with their loading."""
    steps = rows // options["batch_size"]
    run = dp.train(data, out, max_steps=steps, overwrite=True, quiet=True, no_report=True, **options)
    return float(run.metrics["train"]["rows_per_second"])


def loading(data: Data, reference: Path | None, repeats: int) -> None:
    batches = dp.cycle(dp.make_loader(data.train, 2048))
    contenders = {"ours": partial(rate_of, lambda: next(batches), 2048, 4 * len(data.train))}
    if reference:
        contenders["reference"] = partial(rate_of, peer_models.reference_batches(reference, data, 2048), 2048, 150_000)
    print_rates("shuffled batches of 2048", in_turn(dict(contenders), repeats), list(contenders)[-1])


def training(data: Data, out: Path, name: str, reference: Path | None, repeats: int) -> None:
    options, rows = _MODELS[name]
    batch_size, shape = options["batch_size"], {key: value for key, value in options.items() if key != "batch_size"}
    linears = [module for module in dp.DLRM(data, **shape).modules() if isinstance(module, torch.nn.Linear)]
    layers = [(linear.in_features, linear.out_features) for linear in linears]
    floors = {
        f"the floor by {library}": partial(
            rate_of, floor.floor_step(layers, batch_size, product), batch_size, rows // 3
        )
        for library, product in floor.libraries().items()
    }
    ours = partial(our_rate, data, out, threads=torch.get_num_threads(), **options)
    contenders: dict[str, Any] = floors | {
        "ours": partial(ours, rows, precision="float32"),
        "ours, not fused": mock.patch.object(cpu_backend, "can_fuse", lambda _: False)(
            lambda: ours(rows // 3, precision="float32")
        ),
    }
    if supports_bf16(CPU):
        contenders["ours, bf16"] = partial(ours, rows, precision="bf16")
    if reference and "preset" in options:
        step = peer_models.reference_step(reference, data, batch_size)
        contenders["reference"] = partial(rate_of, step, batch_size, rows // 5)
    if importlib.util.find_spec("torchrec") and "preset" in options:
        batches = dp.cycle(dp.make_loader(data.train, batch_size, collate_fn=dp.collate_lengths))
        step = peer_models.torchrec_step(data.encoder.table_sizes, batches)
        contenders["TorchRec"] = partial(rate_of, step, batch_size, rows // 5)
    rates = in_turn(contenders, repeats)
    print_rates(name, rates, max(floors, key=lambda library: statistics.median(rates[library])))


def scoring(log: Path, scratch: Path, repeats: int) -> None:
    data = dp.preprocess(log, scratch / "default", quiet=True)

    def train() -> float:
        run = dp.train(data, scratch / "run", max_steps=300, overwrite=True, quiet=True, no_report=True)
        return float(run.metrics["train"]["rows_per_second"])

    def predict() -> float:
        return sum(data.rows.values()) / seconds_of(
            lambda: dp.predict(scratch / "run", log, scratch / "scores.csv", quiet=True)
        )

    print_rates(
        "the default recipe", in_turn({"training": train, "raw file to scores.csv": predict}, repeats), "training"
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--log", type=Path, help="a Criteo log (default: 1 M generated rows)")
    arguments.add_argument("--reference", type=Path, help="a checkout of facebookresearch/dlrm")
    arguments.add_argument("--only", choices=("loading", "training", "scoring", *_MODELS))
    arguments.add_argument("--threads", type=int, help="for us and for the floor (default: all cores)")
    options = arguments.parse_args()
    warnings.filterwarnings("ignore", "Creating a tensor from a list")
    torch.set_num_threads(options.threads or torch.get_num_threads())
    with workspace(options.work) as scratch, threadpoolctl.threadpool_limits(torch.get_num_threads()):
        log = options.log or generated(scratch, 1_000_000)
        # Every value gets a row, as with the peers, so that the tables are far larger than the caches.
        data = dp.preprocess(log, scratch / "data", min_count=1, split="99.8/0.1/0.1", quiet=True)
        if options.only in (None, "loading"):
            loading(data, options.reference, options.repeats)
        for name in (name for name in _MODELS if options.only in (None, "training", name)):
            training(data, scratch / "run", name, options.reference, options.repeats)
        if options.only in (None, "scoring"):
            scoring(log, scratch, options.repeats)


if __name__ == "__main__":
    main()
