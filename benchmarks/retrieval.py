"""Recall on logs of positives, or the time and memory of recommending from a large catalogue.

A set is a folder with train.csv, val.csv and test.csv, which have user_id, item_id and a time, and with items.csv.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dlrm_pipeline as dp
from benchmarks.measure import parser, run_process, script, seconds_of, workspace
from dlrm_pipeline.base.console import format_bytes, format_table

_ROLES = ["--implicit", "item_id", "--per", "user_id"]
_EVENTS_PER_USER = 20


def measure_set(folder: Path, scratch: Path, seeds: int) -> list[str]:
    splits = ["--val", folder / "val.csv", "--test", folder / "test.csv", "--join", f"{folder / 'items.csv'}:item_id"]
    common = ["--out", scratch / "data", "--overwrite"]
    seconds, results = run_process(script("preprocess", folder / "train.csv", *splits, *_ROLES, *common)).seconds, []
    for seed in range(seeds):
        flags = ["--data", scratch / "data", "--out", scratch / "run", "--overwrite", "--seed", seed]
        seconds += run_process(script("train", *flags)).seconds / seeds
        test = dp.load(scratch / "run").metrics["test"]
        results.append(
            [[one["recall_at_10"], one["ndcg_at_10"]] for one in (test, test["neighbours"], test["popularity"])]
        )
    return [folder.name, *(f"{recall:.4f} / {ndcg:.4f}" for recall, ndcg in np.mean(results, axis=0)), f"{seconds:.0f}"]


def measure_search(users: int, items: int, scratch: Path) -> None:
    """The model takes one step, since the time of a search does not depend on what it has learned."""
    random, rows = np.random.default_rng(0), users * _EVENTS_PER_USER
    log = pd.DataFrame({"user_id": np.arange(rows) % users, "item_id": random.permutation(rows) % items})
    table = pd.DataFrame({"item_id": np.arange(items), "brand": random.integers(0, 5000, items).astype(str)})
    data = dp.preprocess(
        log, scratch / "data", implicit="item_id", per="user_id", join={"item_id": table}, split="100/0/0", quiet=True
    )
    width = dp.train(data, scratch / "run", max_steps=1, quiet=True).options["embedding_dim"]
    log[["user_id"]][:users].to_csv(scratch / "users.csv", index=False)
    usage = run_process(script("recommend", scratch / "run", scratch / "users.csv", "--out", scratch / "found.parquet"))
    left, right, out = torch.randn(512, width), torch.randn(16_384, width), torch.empty(512, 16_384)
    tile = min(seconds_of(lambda: torch.mm(left, right.T, out=out)) for _ in range(50))
    products = tile * users * items / out.numel()
    print(
        f"{users:,} users against {items:,} items of width {width}: {usage.seconds:.0f} s for the whole command, with "
        f"{format_bytes(usage.peak_bytes)} at the peak. The matrix products alone take {products:.0f} s."
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("sets", type=Path, nargs="*", help="measure recall on these, in place of the search")
    arguments.add_argument("--users", type=int, default=100_000)
    arguments.add_argument("--items", type=int, default=1_000_000)
    given = arguments.parse_args()
    with workspace(given.work) as scratch:
        if given.sets:
            rows = [measure_set(folder.resolve(), scratch, given.repeats) for folder in given.sets]
            print(format_table(["recall@10 / NDCG@10", "two towers", "neighbours", "popularity", "seconds"], rows))
        else:
            measure_search(given.users, given.items, scratch)


if __name__ == "__main__":
    main()
