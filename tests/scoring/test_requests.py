"""Scoring rows in memory, with and without a context."""

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import dlrm_pipeline as dp
from tests.support import own_log

ROW = {"when": "2024-03-04 05:06", "user_id": 3, "ad_id": 4, "site": "news", "price": 1.5, "tags": ["a", "b"]}
USER = {name: ROW[name] for name in ("when", "user_id", "site")}


def without(name):
    return {key: value for key, value in ROW.items() if key != name}


def test_candidates_in_any_shape_score_as_whole_rows_do_in_a_file(own_run, tmp_path):
    candidates = own_log(40)[["ad_id", "price", "tags"]]
    candidates.assign(**USER).to_csv(tmp_path / "rows.csv", index=False)
    expected = own_run.predict(tmp_path / "rows.csv")
    arrays = {name: column.to_numpy() for name, column in candidates.items()}
    for shape in (candidates, candidates.to_dict("records"), candidates.to_dict("list"), arrays, pa.table(candidates)):
        np.testing.assert_allclose(own_run.predict(shape, context=USER), expected, atol=1e-6)
    np.testing.assert_allclose(dp.predict(own_run, candidates, context=pd.Series(USER)), expected, atol=1e-6)
    for nothing in ([], candidates[:0], {"ad_id": [], "price": [], "tags": []}):
        assert own_run.predict(nothing, context=USER).shape == (0,)


def test_a_rows_own_value_wins_over_the_contexts_even_if_it_is_none(own_run):
    rows = [{}, {"price": 9}, {"price": None}, {"price": np.nan}]
    expected = own_run.predict([ROW | row for row in rows])
    np.testing.assert_array_equal(own_run.predict(rows, context=ROW), expected)
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    ("rows", "context", "message"),
    [
        ([ROW, ROW | {"price": "free"}], None, r"^Row 2, column price: 'free' is not a number.* Correct it\.$"),
        ([ROW, ROW, ROW | {"price": np.inf}], None, "^Row 3, column price: 'inf'"),
        ([ROW | {"price": 10**5000}], None, "^Row 1, column price: "),
        ([ROW, ROW | {"price": [1, 2]}], None, "^Row 2, column price: "),
        ([ROW, ROW | {"when": "soon"}], None, r"^Row 2, column when: 'soon' is not a time.* Correct it\.$"),
        ([ROW, ROW | {"site": {"name": "news"}}], None, "^Row 2, column site: .* holds an object"),
        ([ROW | {"tags": [{"id": 1}]}], None, "^Row 1, column tags: .* holds an object"),
        ([ROW, ROW | {"site": "\udcff"}], None, "^Row 2, column site: .* not valid Unicode"),
        ([without("price")], {"price": "free"}, "^The context, column price: 'free'"),
        ([without("price")], {"prise": 1}, "no column price, nor has the context.* Did you mean 'prise'"),
        ([without("price")], None, "no column price"),
        ([ROW, 3], None, "^Row 2 has the type int"),
        (ROW, None, r"put a single row in a list"),
        ({"ad_id": [1, 2], "price": [1]}, ROW, "2 in ad_id and 1 in price"),
        ([ROW], [ROW], "context must be a dict"),
        ("rows.csv", USER, "With a context, the rows must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_place(own_run, rows, context, message):
    with pytest.raises(dp.PipelineError, match=message):
        own_run.predict(rows, context=context)


def test_each_warning_is_given_once(own_run):
    run, misspelt = dp.load(own_run.path), [ROW, without("price") | {"pryce": 2}]
    calls = (misspelt, [ROW | {"tags": "a|b|c|d"}], own_log(30).assign(site="elsewhere"))
    for rows, message in zip(calls, ("'pryce'.* in place of 'price'", "longer than 3", "unseen.*site"), strict=True):
        with pytest.warns(dp.PipelineWarning, match=message):
            run.predict(rows)
    with warnings.catch_warnings(action="error"):
        for rows in (*calls, [ROW | {"prices": "an extra column beside the right one"}]):
            run.predict(rows)
        # One new user is no drift, however many candidates they have.
        dp.load(own_run.path).predict({"ad_id": range(20)}, context=ROW | {"user_id": "new", "price": None})


def test_nested_objects_give_their_columns_in_rows_and_in_the_context(prepare, fit):
    frame = own_log(300).rename(columns={"site": "user.site", "ad_id": "ad.id", "price": "ad.price"})
    run = fit(prepare(frame[["user.site", "ad.id", "ad.price", "clicked"]]), epochs=1)
    flat = [{"user.site": "news", "ad.id": 3, "ad.price": 2}, {"user.site": "news", "ad.id": None, "ad.price": None}]
    nested = run.predict([{"ad": {"id": 3, "price": 2}}, {"ad": None}], context={"user": {"site": "news"}})
    np.testing.assert_array_equal(nested, run.predict(flat))
    np.testing.assert_array_equal(run.predict([{"ad": None, "user": {"site": "news"}}]), nested[1:])


def test_a_request_counts_its_missing_and_unseen_values(own_run):
    rows = [{"price": None, "tags": "a|new"}, {"price": 1, "tags": ""}, {"price": 1, "tags": "new|newer"}]
    _, missing, unseen = own_run.score_request(rows, ROW | {"site": "elsewhere"})
    found = {name: pair for name, *pair in zip(own_run.feature_names, missing, unseen, strict=True) if any(pair)}
    assert found == {"price": [1, 0], "site": [0, 3], "tags": [1, 2]}


def test_a_warm_model_needs_no_folder_and_threads_can_share_it(own_run, tmp_path):
    run = dp.load(shutil.copytree(own_run.path, tmp_path / "run"), threads=1)
    run.warm()
    shutil.rmtree(run.path)
    requests = [(own_log(10, seed)[["ad_id", "price", "tags"]], USER | {"user_id": seed}) for seed in range(32)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda request: run.predict(*request), requests))
    np.testing.assert_array_equal(found, [own_run.predict(*request) for request in requests])


def test_torch_keeps_to_the_threads_that_a_model_was_loaded_with(own_data):
    model, used = dp.DLRM(own_data, model="deepfm"), []
    model.body.register_forward_hook(lambda *_: used.append(torch.get_num_threads()))
    before = torch.get_num_threads()
    dp.load(model, threads=before + 1).predict([ROW])
    assert used == [before + 1] and torch.get_num_threads() == before
    with pytest.raises(dp.PipelineError, match="threads must be"):
        dp.load(model, threads=0)
