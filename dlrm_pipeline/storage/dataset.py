"""The dataset folder: its manifest, and its arrays mapped for reading."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dlrm_pipeline.base.arrays import map_array
from dlrm_pipeline.base.display import Table, Tables, percent
from dlrm_pipeline.base.files import FolderFormat, PathLike
from dlrm_pipeline.encoding import encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import DEFAULT_DATA
from dlrm_pipeline.schema import Schema

if TYPE_CHECKING:
    from dlrm_pipeline.loading.dataset import ClickDataset

SPLITS = ("train", "val", "test")
SCHEMA_FILE, SKIPPED_FILE, KEPT_FILE = "schema.toml", "skipped_rows.txt", "kept.parquet"
DATASET = FolderFormat(
    "dataset",
    "manifest.json",
    version=1,
    entries=(*SPLITS, encoder.FOLDER, SCHEMA_FILE, SKIPPED_FILE),
    remedy="Run preprocess first, or name the folder that it wrote.",
)


def array_layouts(schema: Schema, rows: int) -> dict[str, tuple[type, tuple[int, ...]]]:
    """The type and shape of each array of a split."""
    layouts: dict[str, tuple[type, tuple[int, ...]]] = {
        "dense": (np.float32, (rows, len(schema.dense))),
        "sparse": (np.int32, (rows, schema.slot_count)),
        "labels": (np.uint8, (rows,)),
    }
    return layouts | ({"weights": (np.float32, (rows,))} if schema.weight else {})


class Data:
    """An open dataset folder. `train`, `val` and `test` are torch datasets."""

    def __init__(self, path: Path) -> None:
        self.path, self._folder = path, path.resolve()
        self.manifest = DATASET.read(path)
        self.schema = Schema.from_json(self.manifest["schema"])
        self.rows: dict[str, int] = self.manifest["rows"]
        self.fingerprint: str = self.manifest["fingerprint"]
        self.arrays = {
            split: {name: map_array(path / split / f"{name}.npy", rows) for name in array_layouts(self.schema, rows)}
            for split, rows in self.rows.items()
        }
        self.encoder = encoder.Encoder(self._folder / encoder.FOLDER)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled mapping would hold all its data.
        return _reopen, (self._folder, self.fingerprint)

    def split(self, name: str) -> "ClickDataset":
        from dlrm_pipeline.loading.dataset import ClickDataset

        return ClickDataset(self, name)

    @cached_property
    def train(self) -> "ClickDataset":
        return self.split("train")

    @cached_property
    def val(self) -> "ClickDataset":
        return self.split("val")

    @cached_property
    def test(self) -> "ClickDataset":
        return self.split("test")

    def summary(self) -> Tables:
        """Rows and clicks by split, and what each column holds: `.splits` and `.columns` are DataFrames."""
        clicks, count = self.manifest["clicks"], "{:,}".format
        splits = Table(
            {"split": str, "rows": count, "clicks": count, "click rate": percent},
            [[name, rows, clicks[name], clicks[name] / rows if rows else None] for name, rows in self.rows.items()],
        )
        columns = Table(
            {
                "column": str,
                "kind": str,
                "missing": percent,
                "distinct": count,
                "kept": count,
                "unseen in val": percent,
            },
            [
                [name, *(facts.get(fact) for fact in ("kind", "missing", "distinct", "kept", "unseen"))]
                for name, facts in self.manifest["columns"].items()
            ],
            text_columns=2,
        )
        thinned = self.manifest["thinned_rows"]
        notes = [f"--keep-negatives left out {thinned:,} unclicked training rows."] if thinned else []
        return Tables({"splits": splits, "columns": columns}, notes)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{rows:,} {name}" for name, rows in self.rows.items())
        return f"Data({str(self.path)!r}: {sizes} rows)"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def open_data(path: PathLike = DEFAULT_DATA) -> Data:
    """Open a dataset folder. Only its manifest and the headers of its arrays are read."""
    return Data(Path(path))


def _reopen(path: Path, fingerprint: str) -> Data:
    data = Data(path)
    if data.fingerprint != fingerprint:
        raise PipelineError(f"{path} was replaced by other data while it was in use. Open it again.")
    return data
