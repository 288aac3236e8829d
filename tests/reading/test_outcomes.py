import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.columns.schema import Outcome
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.options.preprocessing import ReadOptions
from tests.support import AS_READ, assert_same_arrays

NAN = np.nan
LOG = "paid,site,watch,click\n1,a,2.5,1\n,b,,1\n0,a,0,0\nNA,b,,0\n0,c,7,1\n"


def funnel(rows=600):
    random = np.random.default_rng(0)
    click = random.random(rows) < 0.5
    paid = click & (random.random(rows) < 0.4)
    return pd.DataFrame(
        {"amount": np.arange(rows) + 0.5, "click": click * 1, "paid": paid * 1, "watch": np.arange(rows)}
    )


def raw_arrays(data, inputs):
    encoder = RowEncoder(data.encoder, labelled=True)
    (block,) = encoder.encode(encoder.open(inputs, ReadOptions()))
    return block.arrays


@pytest.mark.parametrize("label", ["click,paid", ["click", "paid"], "click, PAID"])
def test_outcomes_follow_the_flags_and_empty_ones_are_nan(prepare, label):
    data = prepare(LOG, label=label, target="watch", **AS_READ)
    assert data.schema.outcomes == (Outcome("click"), Outcome("paid"), Outcome("watch", True))
    assert data.arrays["train"]["labels"].tolist() == [1, 1, 0, 0, 1]
    np.testing.assert_array_equal(data.arrays["train"]["outcomes"].T, [[1, NAN, 0, NAN, 0], [2.5, NAN, 0, NAN, 7]])
    assert data.summary().outcomes.loc["paid", ["empty", "mean in train"]].tolist() == pytest.approx([0.4, 1 / 3])


def test_the_name_of_one_label_may_hold_a_comma(prepare):
    data = prepare(pd.DataFrame({"a": [0, 0], "b": [1, 1], "a,b": [0, 1]}), label="a,b", **AS_READ)
    assert data.schema.outcomes == (Outcome("a,b"),)


def test_an_outcome_is_0_without_its_condition_and_unknown_if_it_defies_it(prepare):
    with pytest.warns(dp.PipelineWarning, match="^1 rows have paid without click"):
        data = prepare(LOG + "1,c,,0\n", label="click,paid", target="watch", given="paid=click,watch=click", **AS_READ)
    expected = [[1, NAN, 0, 0, 0, NAN], [2.5, NAN, 0, 0, 7, 0]]
    np.testing.assert_array_equal(data.arrays["train"]["outcomes"].T, expected)


@pytest.mark.parametrize(
    ("cells", "positive", "expected"),
    [
        (["Y", "N", ""], ["hit", "b=Y"], [1, 0, NAN]),
        (["5", "3", ""], ["b>=4", "a=hit"], [1, 0, NAN]),
        (["x", "y", "z"], {"a": "hit", "b": "x,z"}, [1, 0, 1]),
        (["Y", "", ""], ["hit", "b=Y"], [1, 0, 0]),
        (["9.5", "", "3"], ["hit", "b>0"], [1, 0, 1]),
        (["yes", "no", "?"], "hit", [1, 0, NAN]),
    ],
)
def test_each_label_has_its_own_positive_values(prepare, cells, positive, expected):
    frame = pd.DataFrame({"site": "s", "a": ["hit", "miss", "hit"], "b": cells})
    arrays = prepare(frame, label="a,b", positive=positive, missing="?,0", **AS_READ).arrays["train"]
    assert arrays["labels"].tolist() == [1, 0, 1]
    np.testing.assert_array_equal(arrays["outcomes"][:, 0], expected)


def test_a_target_alone_is_stored_in_labels_and_a_label_is_no_input(prepare):
    with pytest.warns(dp.PipelineWarning, match="click looks like a label"):
        data = prepare(funnel().assign(watch=lambda rows: "$" + rows.watch.astype(str)), target="watch", weight="paid")
    assert data.schema.column("click").role == "ignore" and "outcomes" not in data.schema.arrays
    for arrays in data.arrays.values():
        assert arrays["labels"].dtype == np.float32
        np.testing.assert_array_equal(arrays["labels"], arrays["dense"][:, 0] - 0.5)


def test_outcomes_stay_with_their_rows_and_thinning_goes_by_the_first_label(prepare):
    frame = funnel()
    train = prepare(frame, label="click,paid", target="watch", keep_negatives=0.5).arrays["train"]
    rows = train["dense"][:, 0].astype(int)
    np.testing.assert_array_equal(train["outcomes"], frame[["paid", "watch"]].to_numpy()[rows])
    assert sorted(rows) == sorted(
        prepare(frame, label="click", keep_negatives=0.5).arrays["train"]["dense"][:, 0] - 0.5
    )


def test_the_schema_file_and_extend_keep_the_outcomes(prepare):
    frame = funnel()[["watch", "paid", "amount", "click"]]
    data = prepare(frame, label="click,paid", target="watch", given={"paid": "click"})
    for again in (prepare(frame, schema=data.path / "schema.toml"), prepare(frame, extend=data)):
        assert again.schema == data.schema
        assert_same_arrays(again, data)


def test_raw_rows_give_the_stored_outcomes_with_no_header_too(prepare, tmp_path):
    frame = funnel()
    data = prepare(frame, label="click,paid", target="watch", given="paid=click", **AS_READ)
    frame.to_csv(tmp_path / "rows.csv", header=False, index=False)
    np.testing.assert_array_equal(raw_arrays(data, tmp_path / "rows.csv")["outcomes"], data.arrays["train"]["outcomes"])
    with pytest.warns(dp.PipelineWarning, match="600 rows lack the column paid"):
        outcomes = raw_arrays(data, frame.drop(columns="paid"))["outcomes"]
    assert np.isnan(outcomes[:, 0]).all() and outcomes[:, 1].tolist() == frame.watch.tolist()


def test_the_review_covers_each_outcome(prepare):
    frame = funnel().assign(
        coupon=lambda rows: np.where(rows.paid, "x", ""), shared=lambda rows: rows.paid.replace(0, NAN)
    )
    said = [one.message for one in prepare(frame, label="click,paid,shared", target="watch").findings]
    for words in (
        "amount may leak the target watch",
        "coupon may leak the label",
        "outcome shared is 1 or empty in every",
    ):
        assert any(words in message for message in said), said
    (found,) = prepare(frame, label="click,shared", given="shared=click", ignore="paid,coupon,watch").findings
    assert "with click" in found.message and "--positive shared=1" in found.message
    alone = prepare(frame.assign(click=frame.watch % 2), label="click,paid", ignore="shared")
    assert "coupon may leak the label paid" in alone.findings[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "click", "given": "paid=click"}, "names paid, and the outcomes are click"),
        ({"label": "click,paid", "given": "paid"}, "as in paid=click"),
        ({"label": "paid,click", "given": "paid=click"}, "Name click before paid"),
        ({"label": "click,paid", "given": "paid=paid"}, "given itself"),
        ({"label": "click,paid", "target": "watch", "given": "paid=watch"}, "not a label"),
        ({"label": "click,paid", "target": "watch", "given": "watch=click,watch=paid"}, "follow both"),
        ({"label": "click,paid", "target": "paid"}, "both --label and --target"),
        ({"label": "click,paid", "impressions": "watch"}, "Predict it alone"),
        ({"label": "click,watch"}, "row 3, column watch: '2'.*--target watch"),
        ({"label": "click,payd"}, "Did you mean 'paid'"),
        ({"target": "watch", "positive": "1"}, "there is no label"),
        ({"target": "watch", "keep_negatives": 0.5}, "there is none"),
        ({"target": "watch", "impressions": "amount"}, "use --weight"),
        ({"target": "gap"}, "row 1, column gap: '' is no amount"),
    ],
)
def test_outcomes_that_make_no_sense_are_refused(prepare, options, message):
    with pytest.raises(dp.PipelineError, match=message):
        prepare(funnel(20).assign(gap=[None, *range(19)]), **options)


def test_na_beside_named_values_of_a_later_label_is_not_read_as_no_in_silence(prepare):
    text = "click,paid,site\n" + "1,Y,a\n0,N,b\n1,NA,a\n" * 20
    options = {"label": "click,paid", "positive": "paid=Y", "split": "100/0/0"}
    with pytest.warns(dp.PipelineWarning, match="20 rows have NA .* --missing paid=NA"):
        prepare(text, **options)
    assert np.isnan(prepare(text, missing="paid=NA", **options).arrays["train"]["outcomes"]).sum() == 20
