"""Bytes of the tables against test AUC, for each way to make tables smaller, on a folder of data sets.

Each set is a folder with train.csv, val.csv and test.csv. All runs use the first guess at a recipe, without click
statistics, whose counts would stand in for what a smaller table forgets. `--max-ids` and `--embedding-dim` are set to
take at most the bytes of `--mixed-widths`.
"""

import bisect
import dataclasses
import statistics
from pathlib import Path
from typing import Any

import dlrm_pipeline as dp
from benchmarks.measure import parser, workspace
from dlrm_pipeline.base.console import format_bytes, format_table
from dlrm_pipeline.model.architecture import Architecture
from dlrm_pipeline.options.declaration import flag
from dlrm_pipeline.storage.dataset import Data

_COMMON: dict[str, Any] = {"trials": 1, "click_statistics": 0, "quiet": True, "no_report": True, "overwrite": True}
_QR_ABOVE = 200


def table_bytes(architecture: Architecture) -> int:
    """In float32, with the projections of narrow tables."""
    width = architecture.recipe.embedding_dim
    return sum(4 * table.width * (table.rows + width * (table.width < width)) for table in architecture.tables)


def contenders(data: Data) -> list[dict[str, Any]]:
    full, budget = dp.DLRM(data).architecture, table_bytes(dp.DLRM(data, mixed_widths=True).architecture)

    def largest(name: str, values: range) -> dict[str, Any]:
        def size(value: int) -> int:
            return table_bytes(Architecture.of(dataclasses.replace(full.recipe, **{name: value}), data.encoder))

        return {name: values[max(bisect.bisect_right(values, budget, key=size) - 1, 0)]}

    return [
        {},
        {"mixed_widths": True},
        {"qr_above": _QR_ABOVE},
        largest("max_ids", range(3, max(full.kept_ids) + 1)),
        largest("embedding_dim", range(1, full.recipe.embedding_dim + 1)),
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("sets", type=Path, nargs="+", help="sets, or folders of sets")
    options, rows = arguments.parse_args(), []
    with workspace(options.work) as scratch:
        for folder in sorted(path.parent for sets in options.sets for path in sets.resolve().rglob("train.csv")):
            held_out = {split: folder / f"{split}.csv" for split in ("val", "test")}
            data = dp.preprocess(folder / "train.csv", scratch / "data", **held_out, quiet=True, overwrite=True)
            for choices in contenders(data):
                aucs = []
                for seed in range(options.repeats):
                    run = dp.train(data, scratch / "run", seed=seed, **_COMMON, **choices)
                    aucs.append(run.metrics["test"]["auc"])
                flags = " ".join(f"{flag(name)} {value}".removesuffix(" True") for name, value in choices.items())
                size = format_bytes(table_bytes(run.model.networks[0].architecture))
                by_seed = " ".join(f"{auc:.4f}" for auc in aucs)
                rows.append([folder.name, flags or "full tables", size, f"{statistics.mean(aucs):.4f}", by_seed])
                print(*rows[-1], flush=True)
    print("\n" + format_table(["set", "tables", "bytes", "AUC", "each seed"], rows, text_columns=2))


if __name__ == "__main__":
    main()
