"""libsvm, libffm and Vowpal Wabbit text: every feature and value reaches the arrays, in training and in scoring."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import dlrm_pipeline as dp
from tests.support import AS_READ, assert_same_arrays

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")


def roles(data):
    return {column.name: column.role for column in data.schema.columns}


def streamed(text, data, tmp_path):
    """The arrays that a model gets for new rows."""
    (tmp_path / "new").write_text(text)
    (batch,) = dp.StreamingDataset(tmp_path / "new", data.encoder, shuffle_buffer=0)
    return batch.dense.tolist(), batch.sparse.tolist()


def test_libsvm_gives_back_the_matrix_that_scikit_learn_wrote(prepare):
    random, file = np.random.default_rng(0), io.BytesIO()
    matrix = (random.normal(size=(200, 30)) * (random.random((200, 30)) < 0.2)).astype(np.float32)
    labels = random.choice([-1, 1], 200)
    dump_svmlight_file(matrix, labels, file, comment="clicks", query_id=np.arange(200) // 5)
    for content in (file.getvalue(), gzip.compress(file.getvalue().replace(b"\n", b" # row\r\n"))):
        data = prepare(content, chunk_size=1000, **AS_READ)
        assert data.schema.dense == tuple(f"features:{index}" for index in range(30)) and roles(data)["qid"] == "ignore"
        np.testing.assert_array_equal(data.arrays["train"]["dense"], matrix)
        np.testing.assert_array_equal(data.arrays["train"]["labels"], labels == 1)


@pytest.mark.parametrize(
    ("text", "columns", "flags"),
    [
        (
            "+1 1:0.5 7:1 9:1 \n-1:3 1:1 8:1\n-1\n",
            {
                "weight": [1, 3, 1],
                "features:1": [0.5, 1, 0],
                "features#0-8": [7, 8, None],
                "features#9-": [9, None, None],
            },
            {"weight": "weight", "categorical": "features#0-8,features#9-"},
        ),
        (
            "1 price:2 red:1\n0 price:1\n0 blue:1\n",
            {"features:price": [2, 1, 0], "features": ["red", None, "blue"]},
            {},
        ),
        (
            "1 user:a:1 ad:x:1\n0 user:b:1\n0 ad:y:1\n",
            {"field_ad": ["x", None, "y"], "field_user": ["a", "b", None]},
            {},
        ),
        (
            "1:2 3:1\n0:0.5 4:1\n0:1 4:1\n",
            {"weight": [2, 0.5, 1], "features": ["3", "4", "4"]},
            {"weight": "weight", "categorical": "features"},
        ),
        (
            "1 0:0:2.5 1:5:1 2:8:1 2:9:1\n0\t0:0:-1e2\t1:6:1\n0 2:8:1 0:0:nan\n",
            {"field_0:0": [2.5, -100, np.nan], "field_1": ["5", "6", None], "field_2": [["8", "9"], [], ["8"]]},
            {"categorical": "field_1", "list": "field_2:2"},
        ),
        (
            "1 2.5 'a|page site=shop big red |ad:2 price:1.5\n-1 b|page red site:mail |ad price\n-1 | :4 :5\n",
            {
                "weight": [2.5, 1, 1],
                "ad:price": [3, 1, 0],
                "features:0": [0, 0, 4],
                "features:1": [0, 0, 5],
                "page": [["big", "red"], ["red"], []],
                "page.site": ["shop", "mail", None],
            },
            {"weight": "weight", "list": "page:2"},
        ),
        (
            "1 1 0.25 |tag QQ== |u url=http://a/b n:2 n:3\n-1 |tag Qg== |u n:0\n-1 |tag a,b\n",
            {
                "weight": [1, 1, 1],
                "base": [0.25, 0, 0],
                "u:n": [5, 0, 0],
                "u.url": ["http://a/b", None, None],
                "|tag": ["QQ==", "Qg==", "a,b"],
            },
            {"weight": "weight"},
        ),
    ],
)
def test_sparse_text_is_the_table_that_it_stands_for(prepare, text, columns, flags):
    dense = [name for name in columns if ":" in name or name == "base"]
    data = prepare(text, **AS_READ)
    expected = prepare(pd.DataFrame({"label": [1, 0, 0]} | columns), dense=dense, **flags, **AS_READ)
    assert data.schema.inputs == expected.schema.inputs
    assert_same_arrays(data, expected)


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (lambda field, value: 10 * field + value, ["features#0-9", "features#10-19", "features#20-"]),
        (lambda field, value: 3 * value + field, ["features#1", "features#2", "features#3"]),
    ],
)
def test_the_fields_of_one_hot_rows_are_found(prepare, tmp_path, index, names):
    values = np.random.default_rng(0).integers(0, 10, (300, 3))
    indices = np.array([[index(*pair) for pair in enumerate(row)] for row in values])
    data = prepare("".join(f"{n % 2} {a}:1 {b}:1 {c}:1\n" for n, (a, b, c) in enumerate(indices)), **AS_READ)
    frame = pd.DataFrame(indices, columns=names).assign(label=np.arange(300) % 2)
    assert_same_arrays(data, prepare(frame, categorical=names, **AS_READ))
    assert [column.name for column in data.schema.inputs] == names
    lacking_a_field, ids = f"1 {indices[0, 0]}:1 {indices[0, 2]}:1\n", data.arrays["train"]["sparse"][0].tolist()
    if "features#1" in names:
        with pytest.warns(dp.PipelineWarning, match="1 rows have fewer features"):
            streamed(lacking_a_field, data, tmp_path)
    else:
        assert streamed(lacking_a_field, data, tmp_path)[1] == [[ids[0], 0, ids[2]]]


def test_features_that_form_no_fields_are_a_list(prepare):
    rows = [sorted(np.random.default_rng(n).choice(40, 1 + n % 3, replace=False).tolist()) for n in range(200)]
    data = prepare("".join(f"{n % 2} {':1 '.join(map(str, row))}:1\n" for n, row in enumerate(rows)), **AS_READ)
    frame = pd.DataFrame({"label": np.arange(200) % 2, "features": rows})
    assert_same_arrays(data, prepare(frame, list="features:3", **AS_READ))


def test_a_field_of_many_features_keeps_each_name_and_value(prepare):
    data = prepare("".join(f"{n % 2} 0:{n}:{n / 4 + 2}\n" for n in range(50)), **AS_READ)
    assert roles(data) == {"label": "label", "field_0": "categorical", "field_0 (sum)": "dense"}
    assert data.arrays["train"]["dense"].ravel().tolist() == [n / 4 + 2 for n in range(50)]
    assert data.encoder.table_sizes == [52]


def test_sums_that_say_nothing_new_are_left_out(prepare):
    rows = (f"{n % 2} 0:{n}:0.5 1:{n}:{n + 2} 2:{n}:{n + 2} 3:{n}:{n + 3}\n" for n in range(50))
    assert prepare("".join(rows)).schema.dense == ("field_1 (sum)", "field_3 (sum)")


def test_a_value_that_is_named_like_an_id_is_pointed_out(prepare):
    text = "1 |u uid:709666 bid:2\n-1 |u uid:1085162 bid:3\n"
    with pytest.warns(dp.PipelineWarning) as caught:
        prepare(text, **AS_READ)
        assert prepare(text, categorical="u:uid", **AS_READ).encoder.counts("u:uid").tolist() == [0, 0, 1, 1]
    (said,) = (str(warning.message) for warning in caught if "named like an id" in str(warning.message))
    assert "--categorical u:uid" in said


def test_values_that_get_no_column_are_counted_and_can_be_asked_for(prepare):
    text = "".join(f"{n % 2} 0:{n + 2} {n + 1}:0.5 {n + 2}:0.25\n" for n in range(1100))
    with pytest.warns(dp.PipelineWarning, match="1,098 rows have unequal values in features.*--dense features:NAME"):
        data = prepare(text, dense="features:2", **AS_READ)
    assert data.schema.dense == ("features:0", "features:2", "features (sum)")
    assert data.arrays["train"]["dense"][:3].tolist() == [[2, 0.25, 0.5], [3, 0.5, 0.25], [4, 0, 0.75]]


def test_a_feature_that_first_appears_late_or_in_another_file_has_its_column(prepare, tmp_path):
    (tmp_path / "a.vw").write_text("1 |a x\n-1 |a y\n" * 5000 + "1 |a x y |b n:2\n")
    (tmp_path / "b.vw").write_text("-1 3 |c z\n")
    (tmp_path / "val").write_text("1 |a x\n-1 |b n:7\n")
    data = prepare(tmp_path / "*.vw", val=tmp_path / "val", **AS_READ)
    assert roles(data) == {"label": "label", "weight": "weight", "a": "list", "b:n": "dense", "c": "categorical"}
    assert data.arrays["train"]["weights"][-2:].tolist() == [1, 3]
    assert data.arrays["val"]["dense"].tolist() == [[0], [7]]


def test_new_rows_may_lack_features_and_what_is_left_out_is_counted(prepare, tmp_path):
    data = prepare("1 |a x |b n:2 |c z\n-1 |a x |b m:3 n:4\n", **AS_READ)
    assert streamed("1 |b n:1\n-1 |a x\n", data, tmp_path) == ([[0, 1], [0, 0]], [[0, 0], [2, 0]])
    with pytest.warns(dp.PipelineWarning) as caught:
        assert streamed("1 2 |a x:5 y |b k:1 |d w\n", data, tmp_path) == ([[0, 0]], [[2, 0]])
    said = "\n".join(str(warning.message) for warning in caught)
    for words in ("have a weight", "several features in a", "of a have a value", "of b were not", "of d were not"):
        assert words in said
    with pytest.raises(dp.PipelineError, match="has no column"):
        streamed("1 3:1 4:1\n", data, tmp_path)


def test_rows_without_labels_are_scored_and_keep_their_tags(prepare, fit, tmp_path):
    features = [f"1:{n / 7:.3f} {2 + n % 5}:1" for n in range(60)]
    run = fit(prepare("".join(f"{n % 2} {row}\n" for n, row in enumerate(features))), max_steps=2)
    (tmp_path / "labelled").write_text("".join(f"0 {row}\n" for row in features))
    (tmp_path / "bare").write_text("\n".join(features))
    (tmp_path / "tagged").write_text("".join(f"'row{n} | {row}\n" for n, row in enumerate(features)))
    scores = run.predict(tmp_path / "labelled")
    np.testing.assert_array_equal(run.predict(tmp_path / "bare"), scores)
    written = pd.read_parquet(dp.predict(run, tmp_path / "tagged", tmp_path / "s.parquet", keep="tag", quiet=True))
    assert written.tag.tolist() == [f"row{n}" for n in range(60)] and len(set(scores)) > 50
    np.testing.assert_array_equal(written.probability, scores)


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        ("1:1 5:0.5", "1 1:1 5:", "'5:' is not libsvm's INDEX:VALUE"),
        ("1:1 5:0.5", "1 1:1 5", "'5' is not libsvm's"),
        ("1:1 5:0.5", "1 1:1 5:1e99", "column features:5.*fits float32"),
        ("1:1 5:0.5", "2 1:1", "column label"),
        ("0:1:1 1:5:1", "1 0:1:1 1:5", "'1:5' is not libffm's"),
        ("|a b c:2", "1 |a c:1,5", "'c:1,5' is not Vowpal Wabbit's"),
        ("|a b c:2", "1 |a:x c:1", "'a:x' is not Vowpal Wabbit's"),
        ("|a b c:2", "1 a c:1", "followed by |"),
    ],
)
def test_a_bad_line_is_located_or_set_aside(prepare, good, bad, words):
    text = f"0 {good}\n1 {good}\n" * 3 + f"\n{bad}\n0 {good}\n"
    with pytest.raises(dp.PipelineError, match=f"line 8.*{words.replace('|', '[|]')}"):
        prepare(text, chunk_size=30)
    assert prepare(text, skip_bad_rows=True, **AS_READ).rows["train"] == 7
