"""Sample rows for an export. They are made up from the encoder, so that no user's row is shipped."""

import csv
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.base.durations import DAY
from dlrm_pipeline.cells.arrow import as_text
from dlrm_pipeline.cells.numbers import composed_key, key_of
from dlrm_pipeline.columns.schema import FIRST_ID, MISSING_ID
from dlrm_pipeline.columns.time import EXCEL_DAYS_TO_1970
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.features.histories.column import HistoryFeatures, histories_of
from dlrm_pipeline.jit.intrinsics import mix_array
from dlrm_pipeline.model.network import Network
from dlrm_pipeline.scoring.requests.matching import required_columns
from dlrm_pipeline.storage.score_files import escape_formula

_ROWS = 64
_UNSEEN, _MAX_UNSEEN = "neverseenintraining", 4
_TIME_FORMATS = {
    "iso": "%Y-%m-%dT%H:%M:%S",
    "day-first": "%d/%m/%Y %H:%M",
    "month-first": "%m/%d/%Y %H:%M",
    "year-first": "%y-%m-%d %H:%M",
    "month-name": "%d Jan %Y %H:%M",
    "web-server": "[%d/Jan/%Y:%H:%M:%S +0100]",
    "yymmddhh": "%y%m%d%H",
    "yyyymmdd": "%Y%m%d",
    "compact": "%Y%m%d%H%M%S",
    "short-compact": "%y%m%d%H%M",
    "clock": "%H:%M:%SZ",
}


def sample_arrays(model: Network) -> Arrays:
    """Numbers of the usual size and ids from all over each table; the first rows are missing, rare and last."""
    random, numeric, encoder = np.random.default_rng(0), model.numeric, model.architecture.encoder
    spread = random.normal(size=(_ROWS, len(numeric.mean)))
    scale = numeric.scale.where(numeric.scale > 0, 1).cpu().numpy()  # That of a number which is left out is 0.
    logs = numeric.mean.cpu().numpy() + spread / scale if numeric.standard else 2 * np.abs(spread)
    dense = np.where(numeric.logged.cpu().numpy(), logs, np.sinh(logs.clip(-80, 80))).astype(np.float32)
    dense[random.random(dense.shape) < 0.1] = np.nan
    sizes = np.array(encoder.schema.per_slot(encoder.table_sizes), np.int64)
    sparse = (sizes ** random.random((_ROWS, len(sizes)))).astype(np.int64) % sizes
    dense = np.pad(dense, ((0, 0), (0, len(encoder.schema.dense) - dense.shape[1])))
    for column, projection in zip(encoder.schema.having("vector"), model.part("projections") or (), strict=True):
        mean, scale = projection.mean.cpu().numpy(), projection.scale.cpu().numpy()
        dense[:, encoder.schema.array_slices[column.name][1]] = mean + random.normal(size=(_ROWS, len(mean))) / scale
    for column in encoder.schema.having("position"):
        dense[:, encoder.schema.array_slices[column.name][1]] = random.integers(0, 12, (_ROWS, 1))
    dense[0], sparse[0], sparse[1], sparse[2] = np.nan, 0, 1, sizes - 1
    return {"dense": dense, "sparse": sparse}


def sample_rows(encoder: Encoder, arrays: Arrays) -> list[dict[str, str]]:
    """Rows as text, with every input column. A model of a peer's ids has none."""
    if not encoder.schema.reads_raw_rows:
        return []
    columns = {
        column.name: _cells(encoder, column, arrays) for column in encoder.schema.inputs if column.role != "counter"
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def write_rows(rows: list[dict[str, str]], scores: Arrays, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*map(escape_formula, rows[0]), *(f"expected_{name}" for name in scores)])
        writer.writerows([*row.values(), *own] for row, *own in zip(rows, *scores.values(), strict=True))


def _cells(encoder: Encoder, column: Any, arrays: Arrays) -> list[str]:
    schema = encoder.schema
    if column.role in ("time", "clock"):
        cells = [_time(column, row) for row in range(_ROWS)]
    elif column.role in ("dense", "position", "vector"):
        numbers = arrays["dense"][:, schema.arrays["dense"].columns[column.name]]
        cells = [_vector(row) if column.role == "vector" else _number(column, row[0]) for row in numbers]
    elif column.role in ("categorical", "list", "history", "text"):
        ids = arrays["sparse"][:, schema.arrays["sparse"].columns[column.name]]
        keys = None if encoder.hash_size else encoder.keys(column.name)
        items = [[_category(column, number, keys) for number in row] for row in ids.tolist()]
        # A few values without an id show how those are read. Many would draw a warning when the file is scored.
        unseen = [(row, slot) for row in range(_ROWS) for slot, item in enumerate(items[row]) if item == _UNSEEN]
        for row, slot in unseen[_MAX_UNSEEN:]:
            items[row][slot] = ""
        join = {"categorical": lambda _, items, __: items[0], "text": _words}.get(column.role, _list)
        cells = [join(column, row_items, row) for row, row_items in enumerate(items)]
    else:
        cells = [""] * _ROWS
    markers = [marker for marker in column.missing if escape_formula(marker) == marker]
    return cells[: _ROWS - len(markers[:4])] + markers[:4]


def _number(column: Any, value: np.float32) -> str:
    if np.isnan(value):
        return ""
    text = str(value).replace(".", ",") if column.form == "amount-comma" else str(value)
    return f"{text} {column.unit}" if column.unit and value > 0 else text


def _vector(values: np.ndarray) -> str:
    return "" if np.isnan(values).all() else f"[{', '.join(map(str, values))}]"


def _list(column: Any, items: list[str], row: int) -> str:
    """Lists of each length, in each way that they can be written."""
    items = [item for item in items if item][: 1 + row // 4 % column.max_length]
    quoted = [f"'{item}'" for item in items]
    separator = "|" if column.form == "auto" else column.form
    opening, closing = column.brackets[0], column.brackets[1]
    ways = (
        separator.join(items),
        separator.join(quoted),
        f"{opening}{', '.join(quoted)}{closing}",
        f"[{' '.join(items)}]",
    )
    return ways[row % 4] if items else ""


def _words(column: Any, words: list[str], row: int) -> str:
    return (", " if row % 2 else " ").join(word.title() for word in words if word)


def _time(column: Any, row: int) -> str:
    moment = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=5 * row, minutes=row)
    if column.form in ("epoch", "excel"):
        seconds = int(moment.timestamp())
        return str(seconds if column.form == "epoch" else round(seconds / DAY + EXCEL_DAYS_TO_1970, 6))
    if getattr(column, "zoned", False) and column.form not in ("web-server", "clock"):
        return _time_text(column, moment.timestamp())
    return moment.strftime(_TIME_FORMATS[column.form or "clock"])


def _category(column: Any, number: int, keys: np.ndarray | None) -> str:
    if number == MISSING_ID:
        return ""
    if keys is None:
        return f"value-{number}"
    text = text_of_key(column, int(keys[number - FIRST_ID])) if number >= FIRST_ID else None
    return text if text and text.isalnum() else _UNSEEN


def text_of_key(column: Any, key: int) -> str | None:
    """The text that a key holds, or None if it is the hash of over 8 bytes."""
    if key and column.form == "hex":
        return f"{key - 1:08x}"
    text = key.to_bytes(8, "little").rstrip(b"\0").decode("ascii", "replace")
    return text if text and text.isascii() and text.isprintable() and key_of(text) == key else None


Row = dict[str, str]
_KEYS_PER_TABLE, _USERS_TO_TRY, _USERS = 8, 1000, 3


def joined_rows(encoder: Encoder, samples: list[Row]) -> list[Row]:
    """Rows of ids alone, the same with values of their own, and rows whose history or counters are looked up."""
    required, known = required_columns(encoder), _known_keys(encoder, _KEYS_PER_TABLE)
    rows = []
    for number, sample in enumerate(samples[-_KEYS_PER_TABLE:] if known else ()):
        keys = {name: values[number % len(values)] for name, values in known.items() if name in required}
        keys |= {
            one.name: _items(one.form, known[one.item]) for one in encoder.schema.having("history") if one.item in known
        }
        rows += [_only(required, sample) | keys, sample | keys]
    plain = _only(required, samples[-1])
    rows += [
        plain | dict.fromkeys(known.keys() & required, key) for key in ("", "not a key") if _are_text(encoder, known)
    ]
    for history in (history for history in histories_of(encoder.schema) if history.per):
        rows += [plain | own for own in _looked_up(encoder, history)]
    if counters := encoder.enrichers.get("counter"):  # The last rows are too late for counters.
        timing, time = counters.layout.timing, encoder.schema.column(encoder.schema.event_time or "")
        for lag, sample in zip(np.linspace(-timing.max_lag, 1.2 * timing.max_lag, 16), samples[3:], strict=False):
            cell = _time_text(time, max(counters.latest_second + timing.delay + lag, 0))
            rows.append(sample | dict.fromkeys(filter(None, (time.name, time.clock)), cell))
    return rows


def _only(names: list[str], row: Row) -> Row:
    return {name: row.get(name, "") for name in names}


def _known_keys(encoder: Encoder, count: int) -> dict[str, list[str]]:
    return {table.key: as_text(table.key_text.slice(0, count)).to_pylist() for table in encoder.side_tables}


def _are_text(encoder: Encoder, keys: dict[str, list[str]]) -> bool:
    """Whether there are keys, and any text is a valid one."""
    roles = {column.name: column.role for column in encoder.schema.inputs}
    return bool(keys) and all(roles.get(name, "categorical") == "categorical" for name in keys)


def _items(separator: str, keys: list[str]) -> str:
    return ("|" if separator == "auto" else separator).join([*keys, "notakey", keys[0]])


def _looked_up(encoder: Encoder, history: HistoryFeatures) -> Iterator[Row]:
    """Users with saved items: at the time of their last one, a second later, and with no time."""
    schema, events = encoder.schema, encoder.enrichers["history"].events[history]
    user, time = schema.column(history.per), schema.column(schema.event_time or "")
    texts = _known_keys(encoder, _USERS_TO_TRY).get(user.name, [])
    if not encoder.hash_size:
        texts += filter(None, (text_of_key(user, key) for key in encoder.keys(user.name)[:_USERS_TO_TRY].tolist()))
    mixed = mix_array(np.array(list(map(composed_key, texts)), np.uint64))
    firsts, stops = (np.searchsorted(events["key"], mixed, side) for side in ("left", "right"))
    for index in np.argsort(firsts - stops, kind="stable")[:_USERS]:
        if stops[index] > firsts[index]:
            last = float(events["seconds"][stops[index] - 1]) + history.delay
            for cell in (_time_text(time, last), _time_text(time, last + 1), ""):
                yield {user.name: texts[index], **dict.fromkeys(filter(None, (time.name, time.clock)), cell)}


def _time_text(column: Any, seconds: float) -> str:
    if column.form == "epoch":
        return str(int(seconds))
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S") + "Z" * column.zoned
