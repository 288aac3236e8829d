"""Rows that show how side tables and saved histories are looked up. They use keys that the export holds anyway."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from dlrm_pipeline.base.compiled import mix_array
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.reading.values.arrow import as_text
from dlrm_pipeline.reading.values.markers import composed_key
from dlrm_pipeline.schema import History
from dlrm_pipeline.serving.request.plan import required_columns
from dlrm_pipeline.serving.samples import text_of_key

Row = dict[str, str]
_KEYS_PER_TABLE, _USERS_TO_TRY, _USERS = 8, 1000, 3


def joined_rows(encoder: Encoder, samples: list[Row]) -> list[Row]:
    """Rows of ids alone, the same with values of their own, and rows whose history is to be looked up."""
    required, known = required_columns(encoder), _known_keys(encoder, _KEYS_PER_TABLE)
    rows = []
    for number, sample in enumerate(samples[-_KEYS_PER_TABLE:] if known else ()):
        keys = {name: values[number % len(values)] for name, values in known.items() if name in required}
        keys |= {one.name: _items(one.form, known[one.item]) for one in encoder.schema.columns if one.item in known}
        rows += [_only(required, sample) | keys, sample | keys]
    plain = _only(required, samples[-1])
    rows += [
        plain | dict.fromkeys(known.keys() & required, key) for key in ("", "not a key") if _are_text(encoder, known)
    ]
    for history in (history for history in encoder.schema.histories if history.per):
        rows += [plain | own for own in _looked_up(encoder, history)]
    return rows


def _only(names: list[str], row: Row) -> Row:
    return {name: row.get(name, "") for name in names}


def _known_keys(encoder: Encoder, count: int) -> dict[str, list[str]]:
    return {table.key: as_text(table.key_text.slice(0, count)).to_pylist() for table in encoder.joins.tables}


def _are_text(encoder: Encoder, keys: dict[str, list[str]]) -> bool:
    """Whether there are keys, and any text is a valid one."""
    roles = {column.name: column.role for column in encoder.schema.inputs}
    return bool(keys) and all(roles.get(name, "categorical") == "categorical" for name in keys)


def _items(separator: str, keys: list[str]) -> str:
    return ("|" if separator == "auto" else separator).join([*keys, "notakey", keys[0]])


def _looked_up(encoder: Encoder, history: History) -> Iterator[Row]:
    """Users with saved items: at the time of their last one, a second later, and with no time."""
    schema, events = encoder.schema, encoder.histories.events[history]
    user, time = schema.column(history.per), schema.column(schema.history_time or "")
    texts = _known_keys(encoder, _USERS_TO_TRY).get(user.name, [])
    if not encoder.hash_size:
        texts += filter(None, (text_of_key(user, key) for key in encoder.keys(user.name)[:_USERS_TO_TRY].tolist()))
    mixed = mix_array(np.array(list(map(composed_key, texts)), np.uint64))
    firsts, stops = (np.searchsorted(events["user"], mixed, side) for side in ("left", "right"))
    for index in np.argsort(firsts - stops, kind="stable")[:_USERS]:
        if stops[index] > firsts[index]:
            last = float(events["seconds"][stops[index] - 1])
            for cell in (_time_text(time.form, last), _time_text(time.form, last + 1), ""):
                yield {user.name: texts[index], **dict.fromkeys(filter(None, (time.name, time.clock)), cell)}


def _time_text(form: str, seconds: float) -> str:
    return str(int(seconds)) if form == "epoch" else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
