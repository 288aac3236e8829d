"""A fuzzing target for each parser. Whatever the bytes, a target returns or raises a PipelineError.

    pip install atheris
    python -m tests.fuzzing.targets json_lines -max_total_time=60

Further arguments go to libFuzzer. test_parsers.py runs the same targets on seeded mutations of their examples.
"""

import gzip
import io
import os
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dlrm_pipeline.columns.time import Time


def read_all(inputs, **keywords):
    """Infer the roles and parse every row, as `preprocess` does before it writes. Gives the count of rows."""
    from dlrm_pipeline.errors import PipelineError, PipelineWarning
    from dlrm_pipeline.options.preprocessing import PreprocessOptions
    from dlrm_pipeline.preprocessing.job import plan_job

    with suppress(PipelineError), warnings.catch_warnings():
        warnings.simplefilter("ignore", PipelineWarning)
        warnings.simplefilter("error", RuntimeWarning)
        options = PreprocessOptions.parse({"skip_bad_rows": True, "threads": 1} | keywords)
        return sum(
            len(block)
            for reader in plan_job(inputs, None, None, options).readers
            for piece in reader.source.pieces(options.chunk_size)
            for block in reader.read(piece)
        )
    return 0


def read_file(data, first_lines=b""):
    """`first_lines` settle the format, so that the bytes after them reach its parser."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "log").write_bytes(first_lines + data)
        return read_all(path, chunk_size=(1 << 20, 97)[len(data) % 2])


def read_cells(data, flags):
    """Each line is a cell of the column `x`, which is read with one of these sets of flags."""
    cells = data.decode(errors="replace").split("\n")
    rows = [{"label": row % 2, "site": "a", "x": cell} for row, cell in enumerate(cells)]
    return read_all(rows, **flags[len(data) % len(flags)])


def read_times(data):
    pass

    return read_cells(data, [{}, {"time": "x"}, *({"time": f"x:{form}"} for form in Time.forms)])


def _arrow(writer):
    table, sink = (
        pa.table({"label": [0, 1], "site": ["a", None], "tags": [[1, 2], []], "ad": [{"n": 1.5}] * 2}),
        io.BytesIO(),
    )
    with writer(sink, table.schema) as opened:
        opened.write_table(table)
    return sink.getvalue()


def _zip(content):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("log.csv"), content, zipfile.ZIP_DEFLATED)
    return sink.getvalue()


class Target(NamedTuple):
    read: Callable[[bytes], int]
    examples: list[bytes]


def _lines_target(first_line, *examples):
    return Target(partial(read_file, first_lines=first_line * 21), list(examples))


_CSV = b'label,price,site,tags,when\n0,1.5,"a, ""b""",x|y,2024-03-04 09:12:44\r\n1,,caf\xc3\xa9,"[1, 2]",2024-03-05\n'
_CRITEO = (b"1" + b"\t5" * 13 + b"\t68fd1e64" * 26 + b"\n") * 2
_JSON = b'{"label": 1, "a": {"b": [1, 2.5], "c": null}, "d": [{"e": "\\u00e9"}], "n": 1e3}\n{"label": 0, "n": "7"}\n'
_LIBSVM = b"+1 qid:3 1:0.5 7:1 # note\n-1:2 2:1e-3\n"
_LIBFFM = b"1 0:1:0.5 1:7:1 1:8:1\n0:2 2:3:1e-3\n"
_VOWPAL_WABBIT = b"1 2 0.5 'tag|a:2 x y:1.5 site=shop |b city:paris\n-1 | :1 :2\n"
_NUMBERS = b"1.5\n-2e-3\nNA\n\n12345678\n7.0\n1,234.5\n$4.91\n8.92E+12\nTrue"
_LISTS = [b"a|b\n[1, 2]\n['a' 'b']\n\n{1,2}", b"1,2,3\n4\n5,6", b"[0.5, 1.5]\n[2.5, -1e3]", b"red shoes\nblue hat"]
_TIMES = [
    b"2024-03-04T09:12:44.5+05:30\n2024/3/4",
    b"13/03/2024 9:12 PM\n14.03.24",
    b"[04/Mar/2024:09:12:44 +0000]\nMarch 4, 2024",
    b"1709543564\n1709543564123",
    b"14102100\n20240304091244\n45355.5\n09:12",
]
TARGETS = {
    "any_file": Target(
        read_file, [_CSV, _JSON, _LIBSVM, _LIBFFM, _VOWPAL_WABBIT, gzip.compress(_CSV, mtime=0), _zip(_CSV)]
    ),
    "delimited": Target(
        read_file,
        [
            _CSV,
            _CRITEO,
            b"label;n\n0;1,5\n1;2",
            b"0::a::5\n1::b::6\n",
            b"y n\n0 1\n1  2\n",
            _CSV.decode().encode("utf-16"),
        ],
    ),
    "arrow_ipc": Target(read_file, [_arrow(pa.ipc.new_file), _arrow(pa.ipc.new_stream)]),
    "json_lines": _lines_target(b'{"label": 0, "n": 1}\n', _JSON),
    "libsvm": _lines_target(b"-1 1:1\n", _LIBSVM),
    "libffm": _lines_target(b"0 0:1:1\n", _LIBFFM),
    "vowpal_wabbit": _lines_target(b"-1 |a x\n", _VOWPAL_WABBIT),
    "cells": Target(
        partial(read_cells, flags=[{}, {"dense": "x"}, {"dense": "x", "decimal": "comma"}, {"categorical": "x"}]),
        [_NUMBERS],
    ),
    "lists": Target(partial(read_cells, flags=[{}, {"list": "x:3"}]), _LISTS),
    "times": Target(read_times, _TIMES),
}


def main(name, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        # Compiled loops then raise at an index out of range. They are cached apart from the usual ones.
        os.environ["NUMBA_BOUNDSCHECK"] = "1"
        os.environ.setdefault("NUMBA_CACHE_DIR", f"{folder}/numba")
        import atheris

        (corpus := Path(folder) / "corpus").mkdir()
        for number, example in enumerate(TARGETS[name].examples):
            (corpus / str(number)).write_bytes(example)
            TARGETS[name].read(example)
        # numba cannot compile a function that atheris has changed, so this comes after the examples were read.
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(("dlrm_pipeline.reading", "dlrm_pipeline.preprocessing")):
                for function in _functions(module):
                    atheris.instrument_func(function)
        atheris.Setup([name, str(corpus), "-timeout=20", "-len_control=0", *arguments], TARGETS[name].read)
        atheris.Fuzz()


def _functions(module):
    own = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    members = [member for value in own for member in (vars(value).values() if isinstance(value, type) else [value])]
    return [member for member in members if type(member) is type(main) and member.__module__ == module.__name__]


if __name__ == "__main__":
    main(*sys.argv[1:])
