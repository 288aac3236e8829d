"""`generate`: click logs with a planted signal, for demos, tests and benchmarks. Criteo's layout is made here."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base import files
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.options.declaration import with_options
from dlrm_pipeline.options.preprocessing import GenerateOptions

# The count of distinct values in each column of the Criteo Kaggle data, and rates of empty cells near its own.
CARDINALITIES = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10,
    5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
_MISSING_IDS = {5: 0.12, 21: 0.76} | dict.fromkeys((2, 3, 11, 15, 20, 23), 0.03) | dict.fromkeys((18, 19, 24, 25), 0.44)
_MISSING_NUMBERS = (0.45, 0.0, 0.21, 0.22, 0.03, 0.22, 0.04, 0.0, 0.04, 0.45, 0.04, 0.77, 0.22)
_LOG_MEANS = (0.3, 1.8, 1.9, 1.5, 7.2, 3.3, 1.3, 1.9, 3.4, -0.5, 0.4, -1.0, 1.5)
_LOG_SPREADS = (1.3, 2.2, 1.4, 1.0, 2.5, 1.7, 1.5, 1.2, 1.6, 0.8, 1.0, 1.3, 1.1)
_SKEW = 1.1
_INTERACTING = ((0, 1), (1, 4), (4, 7), (6, 13), (7, 24), (10, 16), (12, 22), (0, 17))
_RANK = 4
_BLOCK_ROWS = 1 << 16
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


@with_options(GenerateOptions)
def generate(out: files.PathLike, **keywords: Any) -> Path:
    """Write generated rows to the file `out`, or with `shop=True` a shop's three tables to that folder. Returns `out`.

    In Criteo's layout, clicks depend on each value, on curves of the numbers, and on pairs of columns.

    Example:
        >>> path = dp.generate("rows.txt", rows=100, quiet=True)
    """
    options, out = GenerateOptions.parse(keywords), files.as_path(out, "The output")
    (_write_shop if options.shop else _write_criteo)(out, options, Console(options.quiet))
    return out


def _check_absent(path: Path, options: GenerateOptions) -> None:
    if path.exists() and not options.overwrite:
        raise PipelineError(f"{path} exists. Pass --overwrite to replace it, or choose another name.")


def _write_shop(out: Path, options: GenerateOptions, console: Console) -> None:
    from dlrm_pipeline.generating.shop import FILE_NAMES, write_shop

    if out.is_file():
        raise PipelineError(f"{out} is a file, and --shop writes a folder. Choose another name.")
    for name in FILE_NAMES:
        _check_absent(out / name, options)
    with files.locked(out), ExitStack() as stack:
        with files.writing_to(out):
            out.mkdir(exist_ok=True)
        partials = [stack.enter_context(files.replacing(out / name)) for name in FILE_NAMES]
        write_shop(partials, options.rows, options.seed, options.day)
    console.say(f"Wrote {listing(FILE_NAMES)} to {out}, with {options.rows:,} generated events.")


def _write_criteo(out: Path, options: GenerateOptions, console: Console) -> None:
    _check_absent(out, options)
    with files.locked(out), files.replacing(out) as partial, partial.open("wb") as file:
        progress = console.progress("generate", options.rows, "rows")
        with progress:
            for start in range(0, options.rows, _BLOCK_ROWS):
                random = np.random.default_rng([options.seed, options.day, start])
                rows = min(_BLOCK_ROWS, options.rows - start)
                file.write(_block(random, rows, options.day))
                progress.advance(rows)
    console.say(f"Wrote {options.rows:,} generated rows to {out}.")


def _block(random: np.random.Generator, rows: int, day: int) -> bytes:
    values = [_draw_values(random, rows, column, day) for column in range(len(CARDINALITIES))]
    numbers = [_draw_numbers(random, rows, column) for column in range(len(_LOG_MEANS))]
    logits = _logits(values, numbers, day)
    labels = random.random(rows) < 1 / (1 + np.exp(-logits))
    tab, newline = (np.full((rows, 1), ord(mark), np.uint8) for mark in "\t\n")
    cells = [*map(_number_text, numbers), *(_id_text(column, value) for column, value in enumerate(values))]
    text = np.hstack(
        [labels.view(np.uint8)[:, None] + ord("0"), *(part for cell in cells for part in (tab, cell)), newline]
    )
    return text[text != 0].tobytes()  # Cells are padded with zero bytes to a fixed width.


def _draw_values(random: np.random.Generator, rows: int, column: int, day: int) -> np.ndarray:
    """Values by a power law, with 0 for missing. Each day a twentieth of the values give way to new ones."""
    size = CARDINALITIES[column]
    ranks = ((1 + random.random(rows) * ((size + 1) ** (1 - _SKEW) - 1)) ** (1 / (1 - _SKEW))).astype(np.int64)
    age = (day + (mix_array(ranks * 32 + column) % 20).astype(np.int64)) // 20 if day else 0
    return np.where(random.random(rows) < _MISSING_IDS.get(column, 0), 0, ranks + age * (size + 1))


def _draw_numbers(random: np.random.Generator, rows: int, column: int) -> np.ndarray:
    numbers = np.minimum(np.floor(random.lognormal(_LOG_MEANS[column], _LOG_SPREADS[column], rows)), 9_999_999)
    numbers -= column == 1  # Criteo's second column alone holds negative numbers.
    return np.where(random.random(rows) < _MISSING_NUMBERS[column], np.nan, numbers)


def _effect(values: np.ndarray, column: int, part: int) -> np.ndarray:
    """A fixed number for each value, with mean 0 and variance 1."""
    return ((mix_array((values * 32 + column) * 64 + part + 1) >> np.uint64(40)) / 2.0**24 - 0.5) * 12**0.5


def _logits(values: list[np.ndarray], numbers: list[np.ndarray], day: int) -> np.ndarray:
    logits, turn = np.full(len(values[0]), -1.45), 0.25 * day
    for column, value in enumerate(values):
        logits += 0.16 * (np.cos(turn) * _effect(value, column, 0) + np.sin(turn) * _effect(value, column, 1))
    for left, right in _INTERACTING:
        for part in range(2, 2 + _RANK):
            logits += 0.17 * _effect(values[left], left, part) * _effect(values[right], right, part)
    for column, number in enumerate(numbers):
        standard = (np.log(number + 1.5) - _LOG_MEANS[column]) / _LOG_SPREADS[column]
        logits += 0.25 * np.sin(np.nan_to_num(standard, nan=1.0) + 2 * column)
    return logits


def _number_text(numbers: np.ndarray) -> np.ndarray:
    size, powers = (
        np.abs(np.nan_to_num(numbers)).astype(np.int32)[:, None],
        10 ** np.arange(6, -1, -1, dtype=np.int32),
    )
    digits = (size // powers % 10 + ord("0")) * ((size >= powers) | (powers == 1))
    text = np.hstack([(numbers[:, None] < 0) * ord("-"), digits]).astype(np.uint8)
    return text * ~np.isnan(numbers)[:, None]


def _id_text(column: int, values: np.ndarray) -> np.ndarray:
    digits = mix_array(values * 32 + column).view(np.uint8).reshape(-1, 8) & 15
    return _HEX[digits] * (values != 0)[:, None]
