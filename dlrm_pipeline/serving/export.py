"""`export`: a run to a folder that scores without torch, checked before it is put in place."""

from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline import __version__
from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.metrics.held_out import score_split
from dlrm_pipeline.options.base import takes
from dlrm_pipeline.options.serving import ExportOptions
from dlrm_pipeline.serving import samples
from dlrm_pipeline.serving.load import load
from dlrm_pipeline.serving.onnx_scorer import EXPORT, SAMPLE_ARRAYS_FILE, SAMPLE_ROWS_FILE, TABLES_FILE, Export
from dlrm_pipeline.serving.run import Run

TOLERANCE = 1e-5


@takes(ExportOptions)
def export(run: Any, out: files.PathLike, **keywords: Any) -> Export:
    """Write a run, or its folder, as ONNX with its encoder and sample rows, and open the result."""
    options, out = ExportOptions.parse(keywords), Path(out)
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    source, console = load(run), Console(options.quiet)
    if not isinstance(source, Run):
        raise PipelineError(f"{source.path} is an export already. Give the run that it came from.")
    with files.locked(out):
        EXPORT.check_target(out, options.overwrite)
        with files.building(out) as partial:
            record = _write(source, partial, options.int8)
    console.say(f"Wrote {out}: {format_bytes(record['table_bytes'])} of {record['tables']} tables.")
    console.say(f"ONNX Runtime agrees with torch within {record['largest_difference']:.1e}.")
    if options.int8:
        console.say(_describe_int8(record))
    return Export(out)


def _write(run: Run, folder: Path, int8: bool) -> dict[str, Any]:
    from dlrm_pipeline.serving.onnx_graph import Standalone, write_model

    standalone = Standalone(run.model, int8)
    write_model(standalone, folder)
    run.encoder.copy_to(folder)
    record: dict[str, Any] = {
        "tables": "int8" if int8 else "float32",
        "table_bytes": (folder / TABLES_FILE).stat().st_size,
        "float32_table_bytes": sum(4 * group.weight.numel() for group in run.model.embeddings.groups),
        "dlrm-pipeline": __version__,
    }
    EXPORT.write(folder, record)
    written = Export(folder)
    dense, sparse = samples.arrays(run)
    expected = standalone.probabilities(dense, sparse) if int8 else run.probabilities(dense, sparse)
    record["largest_difference"] = _check(written, dense, sparse, expected)
    np.savez(folder / SAMPLE_ARRAYS_FILE, dense=dense, sparse=sparse, probability=expected)
    samples.write_raw_rows(written, dense, sparse, folder / SAMPLE_ROWS_FILE)
    record |= _auc_change(run, written) if int8 else {}
    EXPORT.write(folder, record)
    return record


def _check(written: Export, dense: np.ndarray, sparse: np.ndarray, expected: np.ndarray) -> float:
    differences = [
        np.abs(written.probabilities(dense[:rows], sparse[:rows]) - expected[:rows]).max() for rows in (1, 7, None)
    ]
    if not np.max(differences) <= TOLERANCE:
        raise PipelineError(
            f"ONNX Runtime differs from torch by {np.max(differences):.1e}, over the limit of {TOLERANCE}, so nothing "
            "was written. If the model has a custom interaction, check it for operations that depend on the batch."
        )
    return float(np.max(differences))


def _auc_change(run: Run, written: Export) -> dict[str, Any]:
    try:
        data = run.training_data()
    except PipelineError:
        return {"auc": None}
    split = "val" if data.rows["val"] else "test"
    before, after = (score_split(scorer.probabilities, data, split)[0]["auc"] for scorer in (run, written))
    return {"auc": None if before is None else {"split": split, "float32": before, "int8": after}}


def _describe_int8(record: dict[str, Any]) -> str:
    shrunk, auc = (
        f"int8 makes the tables {record['float32_table_bytes'] / max(record['table_bytes'], 1):.1f}x smaller.",
        record["auc"],
    )
    if auc is None:
        return f"{shrunk} The change in AUC is not known, for lack of held-out rows: evaluate both on labelled files."
    change = auc["int8"] - auc["float32"]
    return f"{shrunk} AUC on {auc['split']} rows: {auc['float32']:.5f} to {auc['int8']:.5f} ({change:+.5f})."
