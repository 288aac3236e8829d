"""`embeddings`: a column's vectors beside its values. They are read from the run's files, a block at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.columns.schema import FIRST_ID
from dlrm_pipeline.encoding.value_text import value_texts
from dlrm_pipeline.errors import PipelineError, warn
from dlrm_pipeline.features.pretrained.vector_files import KEY, VALUE, VECTOR
from dlrm_pipeline.model import weights
from dlrm_pipeline.model.architecture import Architecture, has_own_row, vocabulary_of
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.scoring import EmbeddingsOptions
from dlrm_pipeline.scoring.load import load
from dlrm_pipeline.scoring.run import Run
from dlrm_pipeline.scoring.scorer import Scorer
from dlrm_pipeline.storage.run_folder import Snapshot

_ROWS_AT_ONCE = 1 << 16
_MARK = b"dlrm-pipeline embeddings"


@with_options(EmbeddingsOptions)
def embeddings(run: Any, column: str, out: files.PathLike | None = None, *, users: Any = None, **keywords: Any) -> Any:
    """Give the vector that a run has learned for each value of a column.

    Args:
        run: A run or its folder.
        column: The name of a column that has ids.
        out: A .parquet file to write.
        users: For the user tower of a two-tower run, the users, as `recommend` takes them.

    Returns:
        A DataFrame, or with `out`, the path of the file.

    Example:
        >>> list(dp.embeddings("runs/first", "site", quiet=True))
        ['value', 'id', 'count', 'key', 'vector']
    """
    options, path = EmbeddingsOptions.parse(keywords), None if out is None else files.as_path(out, "--out")
    source, console = load(run), Console(options.quiet or path is None)
    if path is not None:
        _check_output(path, options.overwrite)
    if isinstance(source, Scorer):
        schema, batches = _table_vectors(source, column, users, options.member, console)
    else:
        schema, batches = source.vectors(column, users, console)
    if path is None:
        return pa.Table.from_batches(batches, schema).to_pandas()
    rows = 0
    with (
        files.locked(path),
        files.writing_to(path),
        files.replacing(path) as partial,
        pq.ParquetWriter(partial, schema.with_metadata({_MARK: column}), use_dictionary=False) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    console.say(f"Wrote {rows:,} vectors of {schema.field(VECTOR).type.list_size} numbers to {path}.")
    return path


def _table_vectors(source: Scorer, column: str, users: Any, member: int, console: Console) -> tuple[Any, Iterator[Any]]:
    if not isinstance(source, Run):
        raise PipelineError("Only a run folder has the values' text beside their vectors. Give the run.")
    if users is not None:
        raise PipelineError("--users is for a two-tower run. Leave it out.")
    if source.encoder.hash_size:
        raise PipelineError(
            f"The columns of {source.path} are hashed, so it has no list of their values. Preprocess without "
            "--hash-size, and train again."
        )
    name = vocabulary_of(source.encoder.schema, column, "--column")
    return source.folder.read_best(lambda snapshots: _open(snapshots, name, member, console))


def _open(snapshots: list[Snapshot], name: str, member: int, console: Console) -> tuple[Any, Iterator[Any]]:
    if member > len(snapshots):
        raise PipelineError(f"--member can be at most {len(snapshots)} for this run. Give a smaller number.")
    snapshot = snapshots[member - 1]
    if name in snapshot.recipe.leave_out:
        raise PipelineError(
            f"This model has no vectors for {name}. Choose another --member, or train with --leave-out ''."
        )
    architecture = Architecture.of(snapshot.recipe, snapshot.encoder, snapshot.factored)
    vectors_of = _vector_reader(snapshot, architecture, name)
    ids = np.flatnonzero(has_own_row(architecture, name))
    if len(snapshots) > 1:
        console.say(
            f"This run is an ensemble, and each member has vectors of its own. These are member {member}'s, of "
            f"{len(snapshots)}; --member chooses another."
        )
    if rare := np.count_nonzero(snapshot.encoder.keys(name)) - len(ids):
        console.say(f"{rare:,} values are left out: in this run's recipe they are rare, and share one vector.")
    vector_type = pa.list_(pa.float32(), architecture.recipe.embedding_dim)
    columns = {VALUE: pa.string(), "id": pa.int32(), "count": pa.int64(), KEY: pa.uint64(), VECTOR: vector_type}
    schema = pa.schema(columns)
    return schema, _batches(architecture, name, ids, vectors_of, schema)


def _vector_reader(snapshot: Snapshot, architecture: Architecture, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """A function from ids to the vectors that the body gets. It still works once the snapshot is removed."""
    tables, saved = architecture.tables_of(name), []
    for table in tables:
        with weights.mapped_table(snapshot, architecture, table) as arrays:
            saved.append(arrays["weight"])
    if len(saved) == 2:
        return lambda ids: saved[0][ids // len(saved[1])] * saved[1][ids % len(saved[1])]
    narrow = [table for table in architecture.tables if table.width < architecture.recipe.embedding_dim]
    if tables[0] not in narrow:
        return lambda ids: saved[0][ids]
    matrix = weights.read_tensors(snapshot, weights.DENSE_FILE)[f"widening.matrices.{narrow.index(tables[0])}"].numpy()
    return lambda ids: saved[0][ids] @ matrix


def _batches(
    architecture: Architecture, name: str, ids: np.ndarray, vectors_of: Callable[[np.ndarray], np.ndarray], schema: Any
) -> Iterator[Any]:
    encoder, unknown = architecture.encoder, 0
    keys, counts = encoder.keys(name), encoder.counts(name)
    blocks = [ids[start : start + _ROWS_AT_ONCE] for start in range(0, len(ids), _ROWS_AT_ONCE)]
    for block, texts in zip(blocks, value_texts(encoder, name, blocks), strict=True):
        unknown += texts.count(None)
        vectors = pa.FixedSizeListArray.from_arrays(vectors_of(block).ravel(), architecture.recipe.embedding_dim)
        yield pa.record_batch([texts, block.astype(np.int32), counts[block], keys[block - FIRST_ID], vectors], schema)
    if unknown:
        warn(
            f"{unknown:,} values of {name} are given by their key alone: their dataset kept no text over 8 bytes. "
            "--extend adds the text of those that it sees again."
        )


def _check_output(path: Path, overwrite: bool) -> None:
    if path.suffix != ".parquet" or path.is_dir():
        raise PipelineError(f"--out must name a .parquet file, not {path}.")
    with suppress(OSError, pa.ArrowException):
        overwrite = overwrite or _MARK in (pq.read_schema(path).metadata or {})
    if path.exists() and not overwrite:
        raise PipelineError(f"{path} exists, and this command did not write it. Pass --overwrite to replace it.")
