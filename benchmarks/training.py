"""Loading, training and scoring on the CPU, beside the floor, the reference and (if installed) TorchRec."""

import importlib.util
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dlrm_pipeline as dp
from benchmarks import peer_models
from benchmarks.measure import generated, in_turn, parser, print_rates, seconds_of, workspace
from dlrm_pipeline.model import mlp
from dlrm_pipeline.model.devices import CPU, supports_bf16
from dlrm_pipeline.storage.dataset import Data

_ROWS_TIMED = 150_000


def rate_of(step: Callable[[], object], batch_size: int, rows: int = _ROWS_TIMED) -> float:
    steps = rows // batch_size
    step()
    return steps * batch_size / seconds_of(lambda: [step() and None for _ in range(steps)])


def our_rate(data: Data, out: Path, batch_size: int, **options: Any) -> float:
    steps = _ROWS_TIMED // batch_size
    run = dp.train(
        data,
        out,
        preset="dlrm-kaggle",
        batch_size=batch_size,
        max_steps=steps,
        overwrite=True,
        quiet=True,
        no_report=True,
        **options,
    )
    return float(run.metrics["train"]["rows_per_second"])


def loading(data: Data, reference: Path | None, repeats: int) -> None:
    batches = dp.cycle(dp.make_loader(data.train, 2048))
    contenders = {"ours": partial(rate_of, lambda: next(batches), 2048, 4 * len(data.train))}
    if reference:
        contenders["reference"] = partial(rate_of, peer_models.reference_batches(reference, data, 2048), 2048)
    print_rates("shuffled batches of 2048", in_turn(dict(contenders), repeats), list(contenders)[-1])


def training(data: Data, out: Path, batch_size: int, reference: Path | None, repeats: int) -> None:
    ours = partial(our_rate, data, out, batch_size)
    contenders: dict[str, Any] = {
        "floor": partial(rate_of, peer_models.floor_step(batch_size), batch_size),
        "ours": ours,
    }
    if mlp.prefers_onednn():
        contenders["ours, on the floor's matrix library"] = mock.patch.object(mlp, "prefers_onednn", lambda: False)(
            lambda: ours()
        )
    if supports_bf16(CPU):
        contenders["ours, bf16"] = partial(ours, precision="bf16")
    if reference:
        contenders["reference"] = partial(
            rate_of, peer_models.reference_step(reference, data, batch_size), batch_size, _ROWS_TIMED // 3
        )
    if importlib.util.find_spec("torchrec"):
        batches = dp.cycle(dp.make_loader(data.train, batch_size, collate_fn=dp.collate_lengths))
        step = peer_models.torchrec_step(data.encoder.table_sizes, batches)
        contenders["TorchRec"] = partial(rate_of, step, batch_size, _ROWS_TIMED // 3)
    print_rates(f"dlrm-kaggle, batch {batch_size}", in_turn(contenders, repeats), "floor")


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
    import pandas

    run, names = dp.load(scratch / "run"), [column.name for column in data.schema.columns]
    frame = pandas.read_csv(log, sep="\t", names=names, nrows=100, dtype=dict.fromkeys(names[14:], str))
    for name, rows in (("a list of dicts", frame.to_dict("records")), ("a DataFrame", frame)):
        median = statistics.median(seconds_of(partial(run.predict, rows)) for _ in range(300))
        print(f"100 raw rows as {name}: {1000 * median:.2f} ms")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--log", type=Path, help="a Criteo log (default: 1 M generated rows)")
    arguments.add_argument("--reference", type=Path, help="a checkout of facebookresearch/dlrm")
    arguments.add_argument("--only", choices=("loading", "training", "scoring"))
    options = arguments.parse_args()
    warnings.filterwarnings("ignore", "Creating a tensor from a list")
    with workspace(options.work) as scratch:
        log = options.log or generated(scratch, 1_000_000)
        # Every value gets a row, as with the peers, so that the tables are far larger than the caches.
        data = dp.preprocess(log, scratch / "data", min_count=1, split="99.8/0.1/0.1", quiet=True)
        if options.only in (None, "loading"):
            loading(data, options.reference, options.repeats)
        for batch_size in (2048, 128) if options.only in (None, "training") else ():
            training(data, scratch / "run", batch_size, options.reference, options.repeats)
        if options.only in (None, "scoring"):
            scoring(log, scratch, options.repeats)


if __name__ == "__main__":
    main()
