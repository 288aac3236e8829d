"""`export`: a model to a folder that scores without torch, checked before it is put in place."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline import __version__
from dlrm_pipeline.backends.cpu import conversion
from dlrm_pipeline.backends.cpu.weights_file import save_weights
from dlrm_pipeline.base import files
from dlrm_pipeline.base.arrays import Arrays, take_rows
from dlrm_pipeline.base.console import Console, format_bytes
from dlrm_pipeline.checks.distances import save_profile
from dlrm_pipeline.errors import PipelineError, import_extra
from dlrm_pipeline.metrics.collector import score_split
from dlrm_pipeline.model import inference
from dlrm_pipeline.model.mlp import HasFastPath
from dlrm_pipeline.model.network import ClickModel
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import ExportOptions
from dlrm_pipeline.scoring.exporting.port_vectors import encode_quietly, write_test_vectors
from dlrm_pipeline.scoring.exporting.sample_rows import sample_arrays, sample_rows, write_rows
from dlrm_pipeline.scoring.load import load_scorer
from dlrm_pipeline.scoring.onnx_scorer import Export, import_onnx_runtime
from dlrm_pipeline.scoring.run import Run, TorchScorer
from dlrm_pipeline.scoring.scorer import PROBABILITY, Scorer, find_profile
from dlrm_pipeline.storage import writing
from dlrm_pipeline.storage.encoder_files import save_encoder
from dlrm_pipeline.storage.export_folder import (
    EXPORT,
    SAMPLE_ARRAYS_FILE,
    SAMPLE_ROWS_FILE,
    TABLES_FILE,
    TEST_VECTORS_FILE,
    WEIGHTS_FILE,
    ExportRecord,
    QuantizationEffect,
    save_arrays,
)

TOLERANCE = 1e-5


@with_options(ExportOptions)
def export(run: Any, out: files.PathLike, **keywords: Any) -> Export:
    """Write a model as ONNX, with its encoder and test vectors, and return the open export.

    Args:
        run: A run, its folder or a `DLRM`.
        out: The folder to write.

    Example:
        >>> probabilities = dp.export("runs/first", "model", quiet=True).predict("today.csv")
    """
    options, out = ExportOptions.parse(keywords), files.as_path(out, "--out")
    import_onnx_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    source, console = load_scorer(run), Console(options.quiet)
    if not isinstance(source, TorchScorer):
        raise PipelineError(f"{source.path} is an export already. Give the run that it came from.")
    if isinstance(source, Run) and source.device.type != "cpu":
        source = Run(source.current_path(), code=source.code)
    with files.locked(out):
        writing.check_target(EXPORT, out, options.overwrite)
        with writing.building(EXPORT, out) as built, _traceable(source.scoring_model) as model:
            record = _write(source, model, built, options.int8)
    console.say(f"Wrote {out}: {format_bytes(record.table_bytes)} of {record.tables} tables.")
    console.say(f"ONNX Runtime agrees with torch within {record.largest_difference:.1e}.")
    if options.int8:
        console.say(_describe_int8(record))
    return Export(out)


@contextmanager
def _traceable(model: ClickModel) -> Iterator[ClickModel]:
    """The model on the CPU, in evaluation mode and with no fast path. The caller's model is left as it was."""
    model = model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
    was_fast = any(module.fast for module in model.modules() if isinstance(module, HasFastPath))
    model.use_fast_paths(False)
    try:
        with inference.evaluating(model):
            yield model
    finally:
        model.use_fast_paths(was_fast)


def _write(source: Scorer, model: ClickModel, folder: Path, int8: bool) -> ExportRecord:
    from dlrm_pipeline.scoring.exporting.onnx_graph import ExportModule, write_model

    module, sample = ExportModule(model, int8), sample_arrays(model.networks[0])
    layout = write_model(module, sample, source.output_names, folder)
    if conversion.can_compile(model):
        save_weights(folder / WEIGHTS_FILE, conversion.model_weights(model))
    save_encoder(source.encoder, folder, with_archive=False, for_scoring=True)
    if profile := find_profile(source):
        save_profile(profile, folder)
    record = ExportRecord(
        tables="int8" if int8 else "float32",
        table_bytes=(folder / TABLES_FILE).stat().st_size,
        float32_table_bytes=sum(4 * group.weight.numel() for one in model.networks for group in one.embeddings.groups),
        release=__version__,
        layout=layout,
    )
    contents = writing.record_files(folder)
    writing.write_marker(EXPORT, folder, record, contents)
    written = Export(folder)
    expected = module.score_outcomes(sample) if int8 else source.score_outcomes(sample)
    difference = _check(written, sample, expected)
    save_arrays(folder / SAMPLE_ARRAYS_FILE, dict(zip(source.output_names, expected.T, strict=True)) | sample)
    if rows := sample_rows(written.encoder, sample):
        scores = written.score_outcomes(encode_quietly(written.encoder, rows))
        write_rows(rows, dict(zip(written.output_names, scores.T, strict=True)), folder / SAMPLE_ROWS_FILE)
        write_test_vectors(written, rows, folder / TEST_VECTORS_FILE)
    effects = _quantization_effects(source, written) if int8 else {}
    auc = next((effect for name, effect in effects.items() if name == PROBABILITY), None)
    others = {name: effect for name, effect in effects.items() if name != PROBABILITY}
    record = dataclasses.replace(record, largest_difference=difference, auc=auc, outcomes=others)
    contents |= writing.record_files(folder, {*files.files_below(folder)} - {*contents, EXPORT.marker})
    writing.write_marker(EXPORT, folder, record, contents)
    return record


def _check(written: Export, sample: Arrays, expected: np.ndarray) -> float:
    """The largest difference. That of a target is taken as a share of the largest target."""
    batches, scale = [slice(1), slice(7), slice(None)], np.abs(expected).max(0).clip(min=1)
    ways = [way.score_outcomes for way in (written, written.compiled_model()) if way]
    difference = np.max(
        [(np.abs(score(take_rows(sample, rows)) - expected[rows]) / scale).max() for rows in batches for score in ways]
    )
    if not difference <= TOLERANCE:
        raise PipelineError(
            f"The export differs from torch by {difference:.1e}, over the limit of {TOLERANCE}, so nothing "
            "was written. If the model has a module of your own, check it for operations that depend on the batch."
        )
    return float(difference)


def _quantization_effects(source: Scorer, written: Export) -> dict[str, QuantizationEffect]:
    """For each output that held-out rows can measure."""
    try:
        data = source.training_data()
    except PipelineError:
        return {}
    split, effects = "val" if data.rows["val"] else "test", {}
    results = [score_split(scorer.score_outcomes, data, split).metrics for scorer in (source, written)]
    for number, (name, outcome) in enumerate(zip(source.output_names, data.schema.outcomes, strict=True)):
        metric = "rmse" if outcome.is_regression else "auc"
        before, after = ((result["outcomes"][outcome.name] if number else result)[metric] for result in results)
        if before is not None:
            effects[name] = QuantizationEffect(split, before, after, metric)
    return effects


def _describe_int8(record: ExportRecord) -> str:
    lines = [f"int8 makes the tables {record.float32_table_bytes / max(record.table_bytes, 1):.1f}x smaller."]
    effects = ({"": record.auc} if record.auc else {}) | {f" of {name}": one for name, one in record.outcomes.items()}
    for whose, effect in effects.items():
        change = f"{effect.float32:.5f} to {effect.int8:.5f} ({effect.int8 - effect.float32:+.5f})"
        lines.append(f"{effect.metric.upper()}{whose} on {effect.split} rows: {change}.")
    if not effects:
        lines.append("The change in accuracy is not known, for lack of held-out rows: evaluate both on labelled files.")
    return "\n".join(lines)
