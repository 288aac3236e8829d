import shlex
import unicodedata
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlrm_pipeline as dp
from tests.support import AS_READ, ROOT, assert_same_arrays

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
MOMENTS = [datetime(1999, 12, 20, tzinfo=UTC) + timedelta(minutes=397 * row) for row in range(60)]


def table(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(label=np.arange(len(frame)) % 2)


def texts(data, feature):
    """The stored ids of a feature, as the short texts that their keys hold."""
    known = ["", "(rare)", *(key.tobytes().rstrip(b"\0").decode() for key in data.encoder.keys(feature))]
    ids = data.arrays["train"]["sparse"][:, data.schema.arrays["sparse"].columns[feature]]
    return [[known[number] for number in row if number] for row in ids.tolist()]


def test_every_way_to_write_a_time(prepare):
    formats = [
        *("%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S123", "%Y%m%d%H", "%Y%m%dT%H%M%SZ", "%Y.%m.%d %H:%M"),
        *("%m/%d/%y %I:%M %p", "%d.%m.%y %H:%M", "%d %b %Y %H:%M", "%B %d, %Y at %I:%M %p", "%d-%b-%y %H:%M:%S"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S +0000 %Y", "[%d/%b/%Y:%H:%M:%S +0000]", "%y-%m-%d %H:%M"),
        *("%y%m%d%H%M%S", "%Y-%m-%d %H"),
    ]
    columns = {f"time{index}": [one.strftime(form) for one in MOMENTS] for index, form in enumerate(formats)}
    seconds = np.array([moment.timestamp() for moment in MOMENTS], np.int64)
    columns |= {"ts": seconds, "ts_ms": seconds * 1000, "x": seconds, "excel_date": (seconds / 86400 + 25569).round(6)}
    data = prepare(table(**columns).to_csv(index=False), **AS_READ)
    for name in columns:
        assert texts(data, f"{name}.hour") == [[str(moment.hour)] for moment in MOMENTS], name
        assert texts(data, f"{name}.weekday") == [[str(moment.weekday())] for moment in MOMENTS], name


def test_a_date_takes_its_hour_and_its_order_from_the_clock_beside_it(prepare):
    moments = pd.Series(MOMENTS[::-1])
    frame = table(site="a", date=moments.dt.strftime("%Y-%m-%d"), time=moments.dt.strftime("%I:%M:%S %p"))
    options = {"split_by": "time", "split": "85/15/0", "randomize": "none"}
    data = prepare(frame, **options)
    assert texts(data, "date.hour") == [[str(moment.hour)] for moment in moments[9:]]
    assert_same_arrays(prepare(frame, schema=data.path / "schema.toml", **options), data)
    assert [one.name for one in prepare(frame.drop(columns="date")).schema.features] == ["site", "time.hour"]


@pytest.mark.parametrize(("value", "form"), [(20240304010937, "compact"), (45355.5, "excel"), (20240304, "yyyymmdd")])
def test_epoch_refuses_other_digits(prepare, value, form):
    with pytest.raises(dp.PipelineError, match=f"--time t:{form}"):
        prepare(table(t=[value] * 2), time="t:epoch")


def test_amounts_lose_their_sign_or_unit(prepare):
    columns = {
        "a": ["$1,234.50", "-$2", "($3.25)", ""],
        "b": ["1.234,50 €", "-2 €", "-3,25€", "NA"],
        "c": ["1234.5 kg", "-2kg", "\u22123.25 kg", ""],
        "d": ["1\u00a0234,5", "-2", "-3,25", ""],
        "e": ["1234.5%", "-2 %", "-3.25%", ""],
        "f": ["1234.5 widgets", "-2 widget", "-3.25 widgets", ""],
    }
    data = prepare(table(**columns, network=["3G", "4G", "5G", "4G"]), dense="f", **AS_READ)
    np.testing.assert_array_equal(data.arrays["train"]["dense"].T, [[1234.5, -2, -3.25, np.nan]] * 6)
    with pytest.raises(dp.PipelineError, match=r"column a: '€5' is not an amount in \$"):
        prepare(table(**columns, network="4G").assign(a="€5"), extend=data)


def test_durations_versions_and_sparks_vectors(prepare):
    frame = table(
        date=["2024-03-04", "2024-03-05", "2024-03-05"],
        time_on_site=["00:09:55", "1:00:01", ""],
        app_ver=["1.1", "1.10", "1.1"],
        features=["(3,[0,2],[1.0,0.5])", "[1.5,2.0,3.0]", "(3,[],[])"],
    )
    data = prepare(frame, **AS_READ)
    expected = [[595, 1, 0, 0.5], [3601, 1.5, 2, 3], [np.nan, 0, 0, 0]]
    np.testing.assert_array_equal(data.arrays["train"]["dense"], expected)
    assert texts(data, "app_ver") == [["1.1"], ["1.10"], ["1.1"]]
    with pytest.raises(dp.PipelineError, match=r"row 1, column features.*not a vector of 3"):
        prepare(frame.assign(features="(3,[3],[1.0])"))


def test_markers_are_missing_values(prepare):
    frame = table(
        a=[1.5, "void", -999, 2], b=[-999, 1, 2.5, 0], c=["void", "x", "y", "x"], d=["x|void", "0|y", "", "y"]
    )
    for given_as in (frame, frame.to_csv(index=False)):
        data = prepare(given_as, missing="void,-999,d=0", **AS_READ)
        np.testing.assert_array_equal(data.arrays["train"]["dense"].T, [[1.5, np.nan, np.nan, 2], [np.nan, 1, 2.5, 0]])
        assert texts(data, "c") == [[], ["x"], ["y"], ["x"]] and texts(data, "d") == [["x"], ["y"], [], ["y"]]


def test_a_usual_marker_is_read_as_missing_and_any_other_is_named(prepare):
    def marked(marker):
        return [marker if row % 8 == 0 else row / 4 for row in range(40)]

    data = prepare(table(a=marked("?"), b=marked("#DIV/0!"), c=marked("inf"), d=marked("tbd")), **AS_READ)
    assert np.isnan(data.arrays["train"]["dense"]).sum(axis=0).tolist() == [5, 5, 5]
    doubts = [finding.message for finding in data.findings if finding.kind == "role"]
    assert all(
        f"--missing {shlex.quote(one)}" in doubt
        for one, doubt in zip(("?", "#DIV/0!", "inf", "tbd"), doubts, strict=True)
    )


def test_every_way_to_write_a_list(prepare):
    random = np.random.default_rng(0)
    rows = [[str(item) for item in random.integers(100, 120, random.integers(1, 5))] for _ in range(60)]
    columns = {f"by{index}": [mark.join(row) for row in rows] for index, mark in enumerate(",;^ |")}
    columns |= {
        "braces": ["{" + ",".join(row) + "}" for row in rows],
        "tuples": [str(tuple(row)) for row in rows],
        "padded": [str([*map(int, row), *[0] * (6 - len(row))]) for row in rows],
        "odd": [" -> ".join(row) for row in rows],
    }
    data = prepare(
        table(**columns, recent=columns["by0"]).to_csv(index=False), list="odd:4:->,recent:2:last", **AS_READ
    )
    for name in columns:
        assert texts(data, name) == rows, name
    assert texts(data, "recent") == [row[-2:] for row in rows]


def test_one_long_list_does_not_widen_every_row(prepare):
    with pytest.warns(dp.PipelineWarning, match="1 lists in column tags are longer than 3"):
        data = prepare(table(tags=["a|b", "a|b|c"] * 20 + ["|".join(["x"] * 1000)]))
    assert data.schema.slot_count == 3


def test_words_and_a_title_with_a_comma(prepare):
    titles = ["Red shoes, size 9!", "RED Café", "new red hat", "日本 tea"]
    data = prepare(table(a=titles, b=titles, c=titles), text="a:3", list="b:4,c:2:comma", **AS_READ)
    assert texts(data, "a") == [["red", "shoes", "size"], ["red", "café"], ["new", "red", "hat"], ["日", "本", "tea"]]
    assert texts(data, "b")[2] == ["new", "red", "hat"]
    assert (data.arrays["train"]["sparse"][:, -1] > 0).tolist() == [True, False, False, False]


def test_accents_are_one_category_except_for_the_first_releases_encoders(prepare):
    spellings = ["café", unicodedata.normalize("NFD", "café")]
    frame = table(site=spellings, tags=[f"{one}|x" for one in spellings])
    for given_as in (frame, frame.to_csv(index=False)):
        data = prepare(given_as, **AS_READ)
        assert texts(data, "site") == [["café"]] * 2 and texts(data, "tags") == [["café", "x"]] * 2
    folders = ROOT / "tests/released/version_1"
    rows = pd.read_csv(folders / "rows.csv").iloc[[0, 0, 0]].assign(site=[*spellings, "never seen"])
    extended = prepare(rows, extend=folders / "dataset-hashed", split="100/0/0", randomize="none")
    assert len(set(extended.arrays["train"]["sparse"][:, extended.schema.arrays["sparse"].columns["site"]][:2, 0])) == 2


@settings(max_examples=15)
@given(
    cells=st.lists(st.text("019.,-+ $%€kgeE|[]{}()'\":/^;?aT\u0301", max_size=12), min_size=2, max_size=6),
    flag=st.sampled_from([{}, {"dense": "a"}, {"vector": "a"}, {"list": "a:2"}, {"text": "a:2"}, {"time": "a"}]),
)
def test_any_text_gives_rows_or_a_clear_error(prepare, cells, flag):
    try:
        data = prepare(table(a=cells), **flag, **AS_READ)
    except dp.PipelineError as error:
        assert "olumn a" in str(error)
    else:
        assert data.rows["train"] == len(cells) and not np.isinf(data.arrays["train"]["dense"]).any()
