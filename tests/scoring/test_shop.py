"""Scoring a model that has side tables, a saved history and several outcomes."""

import pickle
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.scoring.exporting.onnx_graph import _name_outputs

pytestmark = pytest.mark.filterwarnings("ignore::dlrm_pipeline.PipelineWarning")
OUTPUTS = ["probability", "purchase", "watch_time"]


@pytest.fixture
def events(shop_files):
    return pd.read_csv(shop_files / "events.csv")[-60:].reset_index(drop=True)


def from_a_file(model, frame, folder, **options):
    frame.to_csv(folder / "rows.csv", index=False)
    return pd.DataFrame(model.predict_outcomes(folder / "rows.csv", **options))


def assert_close(found, expected):
    np.testing.assert_allclose(pd.DataFrame(found)[OUTPUTS], expected[OUTPUTS], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["shop_run", "shop_export"])
def test_ids_alone_score_as_in_a_file(kind, request, events, shop_run, tmp_path):
    loaded = request.getfixturevalue(kind)
    model = dp.load(shutil.copytree(loaded.path, tmp_path / "model"))
    model.warm()
    shutil.rmtree(model.path)
    assert model.compiled_model() is not None and set(model.required_columns) == {
        "time",
        "user_id",
        "item_id",
        "device",
    }
    assert model.predict([]).shape == (0,)
    events.loc[:2, "item_id"], events.loc[2:4, "user_id"] = ["new", None, "new"], ["new", None, "new"]
    assert_close(model.predict_outcomes(events), from_a_file(shop_run, events, tmp_path))
    for own in ({}, {"time": None}, {"age": 70}, {"seen": f"{events.item_id[9]}|new"}):
        context = events.loc[30, ["time", "user_id", "device"]].to_dict() | own
        found = model.predict_outcomes({"item_id": list(events.item_id)}, context)
        assert_close(found, from_a_file(shop_run, events.assign(**context), tmp_path))


def test_a_value_in_the_row_wins_over_the_tables_unless_it_is_empty(shop_run, events, tmp_path):
    rows = events[:6].assign(price=[99, None, "NA", " ", 0, 5], tags=["eco", "", None, "[]", "new|gift", " "])
    found = shop_run.predict_outcomes(rows.to_dict("records"))
    assert_close(found, from_a_file(shop_run, rows, tmp_path))
    is_changed = np.abs(found["probability"] - shop_run.predict(events[:6])) > 1e-6
    assert is_changed[[0, 4, 5]].all() and not is_changed[[1, 2]].any()
    with pytest.raises(dp.PipelineError, match="no column item_id"):
        shop_run.predict(rows.drop(columns="item_id"))


def test_another_table_is_used_for_one_call_or_for_all(shop_run, shop_files, events, tmp_path):
    pd.read_csv(shop_files / "items.csv").assign(price=500).to_csv(tmp_path / "items.csv", index=False)
    join, before = f"{tmp_path}/items.csv:item_id", shop_run.predict(events)
    expected = from_a_file(shop_run, events.assign(price=500), tmp_path)
    assert_close(dp.load(shop_run, join=join).predict_outcomes(events), expected)
    assert_close(shop_run.predict_outcomes(events, join=join), expected)
    assert np.array_equal(shop_run.predict(events), before) and not np.allclose(before, expected.probability)
    with pytest.raises(dp.PipelineError, match="one of the inputs"):
        dp.predict(shop_run, events, tmp_path / "items.csv", join=join, overwrite=True)


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_a_file_of_scores_has_each_outcome_and_can_be_written_again(shop_export, shop_run, events, tmp_path, name):
    first = dp.predict(shop_export, events, tmp_path / name, keep="item_id,purchase", quiet=True)
    dp.predict(shop_export, events, first, keep="item_id,purchase", quiet=True)
    written = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(first)
    assert list(written) == ["item_id", "actual_purchase", *OUTPUTS]
    assert list(written.actual_purchase) == list(events.purchase) and (written.purchase < written.probability).all()
    assert_close(shop_run.predict_outcomes(events), written)


def test_an_outcome_may_have_the_name_of_a_value_inside_the_graph(shop_export):
    model = onnx.load(shop_export.path / "model.onnx")
    names = [model.graph.node[0].output[0], "table", "probability"]
    _name_outputs(model.graph, names)
    onnx.checker.check_model(model)
    assert [output.name for output in model.graph.output] == names


def test_a_pickled_encoder_holds_a_replaced_table_and_not_the_saved_histories(shop_run, shop_files):
    encoder = dp.load(shop_run.path, join={"item_id": pd.read_csv(shop_files / "items.csv")}).encoder
    (events,) = encoder.enrichers["history"].events.values()
    pickled = pickle.dumps(encoder)
    assert events[:4].tobytes() not in pickled and b"item-00012" in pickled
    assert pickle.loads(pickled).enrichers.keys() == {"join", "history"}
