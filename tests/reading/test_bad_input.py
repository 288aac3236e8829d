import gzip
import tracemalloc

import pytest

import dlrm_pipeline as dp
from tests.support import AS_READ, CRITEO, assert_same_arrays, criteo_frame, own_log


@pytest.fixture(scope="module")
def lines(log):
    """Criteo lines that all end in an id."""
    return [line for line in log.read_text().splitlines() if not line.endswith("\t")][:400]


def changed(lines, number, change):
    return "".join(
        ("\t".join(change(line.split("\t"))) if index == number else line) + "\n" for index, line in enumerate(lines, 1)
    )


def put(field, value):
    return lambda cells: [*cells[:field], value, *cells[field + 1 :]]


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())], ids=["plain", "gzip"])
@pytest.mark.parametrize("number", [1, 333])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put(0, "2"), ", column label: '2'"),
        (put(0, "-1"), ", column label: '-1'"),
        (put(0, ""), ", column label: ''"),
        (put(3, "12x"), ", column I3: '12x' is not a number"),
        (put(5, "inf"), ", column I5: 'inf'"),
        (put(5, "1e60"), ", column I5: '1e60'"),
        (lambda cells: [*cells, "more"], ": 41 fields where 40.*column C26"),
        (lambda cells: [*cells[:5], "1"], ": 6 fields where 40.*column I5"),
        (lambda cells: [*cells[:30], ""], ": 31 fields where 40"),
    ],
)
def test_a_bad_row_names_file_line_and_column_and_leaves_nothing(
    lines, prepare, tmp_path, pack, number, change, message
):
    with pytest.raises(dp.PipelineError, match=f"day_0, line {number}{message}"):
        prepare(pack(changed(lines, number, change)), name="day_0", chunk_size=7000)
    assert [path.name for path in (tmp_path / "0").iterdir()] == ["day_0"]


@pytest.mark.parametrize(
    ("cut", "message"),
    [(3, "column C26: the file is truncated.*partial"), (9, "only short line"), (260, "column I.*truncated")],
)
def test_a_cut_last_line_is_an_error(lines, prepare, cut, message):
    whole = ["\t".join(cell or "12345678" for cell in line.split("\t")) for line in lines]
    with pytest.raises(dp.PipelineError, match=f"line 400.*{message}"):
        prepare("\n".join(whole)[:-cut] + ("" if cut < 100 else "\t"), chunk_size=7000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n\n", "is empty"),
        (b"label,a\n", "holds no rows"),
        (b"PK\x03\x04 zip", "archive"),
        (bytes(range(256)), "not text"),
    ],
)
def test_a_file_with_no_rows_is_an_error(prepare, content, message):
    with pytest.raises(dp.PipelineError, match=rf"log\.csv.*{message}"):
        prepare(content)


def test_truncated_gzip_and_parquet_are_errors(log, prepare):
    for content in (
        gzip.compress(log.read_bytes() * 3, 1),
        gzip.compress(log.read_bytes()),
        criteo_frame(log).to_parquet(),
    ):
        with pytest.raises(dp.PipelineError, match=r"log\.csv.*truncated"):
            prepare(content[:-200])


def test_a_late_value_that_contradicts_the_inferred_type_names_its_line(prepare):
    frame = own_log(7000).astype({"price": object})
    frame.loc[6500, "price"] = "free"
    with pytest.raises(dp.PipelineError, match=r"line 6502, column price: 'free'.*--categorical"):
        prepare(frame.to_csv(index=False))
    with pytest.raises(dp.PipelineError, match="DataFrame, row 6501, column price: 'free'"):
        prepare(frame)


@pytest.mark.parametrize(("column", "value"), [("when", "2024-02-30 10:00"), ("when", "soon"), ("w", -1), ("w", None)])
def test_bad_times_and_weights(prepare, column, value):
    frame = own_log(100).astype({column: object})
    frame.loc[50, column] = value
    with pytest.raises(dp.PipelineError, match=f"line 52, column {column}"):
        prepare(frame.to_csv(index=False), weight="w")


def test_lines_are_counted_through_quoted_newlines_and_an_open_quote_is_found(prepare):
    with pytest.raises(dp.PipelineError, match="line 5: a quote is opened"):
        prepare('label,site\n0,"a\nb"\n\n1,"open\n0,c\n1,"d"\n', chunk_size=4)


def test_skipped_rows_are_counted_and_written_down(lines, prepare):
    bad = [*lines[:10], "junk", *lines[10:300], "\t".join(put(2, "?")(lines[0].split("\t"))), *lines[300:]]
    with pytest.warns(dp.PipelineWarning, match="Skipped 2 bad rows"):
        data = prepare("\n".join(bad) + "\n", skip_bad_rows=True, chunk_size=7000)
    assert_same_arrays(data, prepare("\n".join(lines) + "\n"))
    written = (data.path / "skipped_rows.txt").read_text().splitlines()
    assert (
        written[1::2] == [bad[10], bad[301]]
        and "line 11" in written[0]
        and f"line 302, column {CRITEO[2]}" in written[2]
    )


@pytest.mark.parametrize("rows_before", [0, 600_000])
def test_an_endless_line_is_refused_in_bounded_memory(prepare, rows_before):
    content = gzip.compress(b"label,site\n" + b"0,a\n1,b\n" * (rows_before // 2) + b"1," + b"x" * (200 << 20), 1)
    prepare("label,site\n0,a\n1,b\n", **AS_READ)  # Loads the compiled code, outside the measurement.
    tracemalloc.start()
    try:
        with pytest.raises(dp.PipelineError, match=f"line {rows_before + 2}: the line is longer than the limit"):
            prepare(content, chunk_size=1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_too_many_columns_are_refused(prepare):
    with pytest.raises(dp.PipelineError, match="over the limit of 10,000"):
        prepare(",".join(f"c{n}x" for n in range(20_000)) + "\n")


def test_missing_and_repeated_inputs(log, prepare):
    for inputs, message in (
        ("nothing*.csv", "matches no file"),
        ([log, log], "more than once"),
        ([], "No input"),
        (7, "Cannot read a int"),
    ):
        with pytest.raises(dp.PipelineError, match=message):
            prepare(inputs)
