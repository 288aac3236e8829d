import csv
import itertools
import math
import shutil

import numpy as np
import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.columns.column import make_column
from dlrm_pipeline.columns.schema import schema_of_inputs
from dlrm_pipeline.evaluation import explain
from tests.support import MODELS, ROOT, own_log, paired_log

ROWS = own_log(60, seed=4)
COLUMNS = ["when", "user_id", "ad_id", "site", "price", "tags"]


def logits(probabilities):
    return np.log(probabilities) - np.log1p(-probabilities)


def assert_sums(shares, expected):
    np.testing.assert_allclose(shares.iloc[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(shares.iloc[:, 1:].sum(axis=1), expected, atol=1e-4)


def exact_shapley(run, rows, background, columns):
    """By the definition, on raw rows: every subset of the columns, with the others from every background row."""
    subsets = [set(chosen) for size in range(len(columns) + 1) for chosen in itertools.combinations(columns, size)]
    ours, theirs = rows.loc[rows.index.repeat(len(background))], pd.concat([background] * len(rows))
    mixed = pd.concat([theirs.assign(**{name: ours[name].to_numpy() for name in subset}) for subset in subsets])
    means = logits(run.predict(mixed)).reshape(len(subsets), len(rows), -1).mean(2)
    return {
        name: sum(
            (means[subsets.index(subset | {name})] - mean) / len(columns) / math.comb(len(columns) - 1, len(subset))
            for subset, mean in zip(subsets, means, strict=True)
            if name not in subset
        )
        for name in columns
    }


def test_shares_approach_the_exact_shapley_values_of_a_model_with_interactions(prepare, fit):
    frame = paired_log(4000)
    run = fit(prepare(frame), click_statistics=10, members=2, epochs=1)
    rows, background = frame[:8], frame[-16:]
    exact = pd.DataFrame(exact_shapley(run, rows, background, ["site_id", "user_id", "ad_id", "price"]))
    errors = [
        (dp.explain(run, rows, background=background, samples=samples)[exact.columns] - exact).abs().to_numpy().max()
        for samples in (2, 128)
    ]
    assert errors[1] < 0.03 * exact.abs().to_numpy().max() < errors[0]


def test_shares_sum_to_the_logit_and_find_the_planted_effects(own_run):
    found = dp.explain(own_run, ROWS)
    assert list(found) == ["logit", "base", *COLUMNS] and found.base.nunique() == 1
    assert_sums(found, logits(own_run.predict(ROWS)))
    assert set(found[COLUMNS].abs().mean().nlargest(3).index) == {"ad_id", "price", "tags"}
    assert ((found.ad_id > 0) == (ROWS.ad_id % 2 == 1)).all()
    assert found.tags[ROWS.tags.str.contains("a")].min() > found.tags[~ROWS.tags.str.contains("a")].max()


def test_a_rows_shares_depend_on_no_other_row_nor_on_the_dataset(own_run, monkeypatch, tmp_path):
    expected = dp.explain(own_run, ROWS, samples=2)
    monkeypatch.setattr(explain, "_BLOCK_ROWS", 7)
    moved = dp.load(shutil.copytree(own_run.path, tmp_path / "moved"))
    monkeypatch.setattr(moved, "training_data", None)
    np.testing.assert_allclose(dp.explain(moved, ROWS[:9:-1], samples=2), expected[:9:-1], atol=1e-5)


def test_each_outcome_is_explained_in_its_own_units(funnel_run, funnel_rows):
    rows = funnel_rows[:50]
    predicted = funnel_run.predict_outcomes(rows)
    bought, seconds = (dp.explain(funnel_run, rows, outcome=name, samples=4) for name in ("bought", "seconds"))
    assert_sums(bought, logits(predicted["bought"]))
    assert_sums(seconds, predicted["seconds"])
    assert seconds.columns[0] == "amount" and seconds[COLUMNS].abs().mean().idxmax() == "price"
    assert ((bought.site > 0) == (rows.site == "news")).all()
    with pytest.raises(dp.PipelineError, match="Did you mean 'seconds'"):
        dp.explain(funnel_run, rows, outcome="second")


def test_an_export_compares_with_the_given_rows_or_with_its_input(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/released/version_1")
    run, exported = dp.load("run-default"), dp.load("export-float")
    assert_sums(dp.explain(run, ROWS[:3], samples=2), logits(run.predict(ROWS[:3])))  # It has its dataset's rows.
    expected = dp.explain(run, ROWS, background=ROWS, samples=4)
    np.testing.assert_allclose(dp.explain(exported, ROWS, samples=4), expected, atol=1e-4)
    with pytest.raises(dp.PipelineError, match="--background"):
        dp.explain(exported, ROWS[:3])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_file_has_the_kept_columns_and_replaces_only_its_own_kind(own_run, tmp_path, suffix):
    out, rows = tmp_path / f"shares{suffix}", ROWS.assign(base=range(60))
    for _ in range(2):
        assert dp.explain(own_run, rows, out, keep="base,ad_id", samples=2, quiet=True) == out
    written = pd.read_csv(out) if suffix == ".csv" else pd.read_parquet(out)
    assert list(written) == ["base", "ad_id_value", "logit", "_base", *COLUMNS]
    np.testing.assert_allclose(written, dp.explain(own_run, rows, keep="base,ad_id", samples=2), atol=1e-6)
    assert written.ad_id_value.tolist() == ROWS.ad_id.tolist()
    dp.predict(own_run, ROWS, out, overwrite=True, quiet=True)
    with pytest.raises(dp.PipelineError, match="--overwrite"):
        dp.explain(own_run, ROWS, out)


def test_names_and_values_stay_text_in_a_csv_file(prepare, fit, tmp_path):
    rows = pd.DataFrame({"label": [0, 1] * 20, "=SUM(A1)": ["@x", "y"] * 20, "logit": range(40)})
    run = fit(prepare(rows, dense="logit"), max_steps=1)
    with pytest.warns(dp.PipelineWarning, match="spreadsheet formula"):
        out = dp.explain(run, rows, tmp_path / "shares.csv", keep=["=SUM(A1)"], samples=2, quiet=True)
    header, first = list(csv.reader(out.read_text().splitlines()))[:2]
    assert header == ["'=SUM(A1)_value", "_logit", "base", "'=SUM(A1)", "logit"] and first[0] == "'@x"


@pytest.mark.parametrize("body", MODELS)
def test_every_body_is_explained(own_data, body):
    model, rows = dp.DLRM(own_data, model=body, embedding_dim=4), ROWS[:8]
    shares = dp.explain(model, rows, background=rows, samples=2)
    assert_sums(shares, logits(dp.predict(model, rows)))
    assert shares.price.abs().max() > 0


def test_the_rows_that_are_scored_to_prepare_do_not_grow_with_the_columns():
    def prepared(width):
        schema = schema_of_inputs([make_column(f"x{number}", "dense") for number in range(width)])
        rows = {"dense": np.random.default_rng(0).normal(size=(256, width)), "sparse": np.empty((256, 0), int)}
        counts = []
        explainer = explain.Explainer(schema, lambda own: counts.append(len(own["dense"])) or own["dense"].sum(1), rows)
        scored, (values, shares) = sum(counts), explainer.explain(rows)
        np.testing.assert_allclose(shares.sum(1) + explainer.base, values)
        return scored

    assert prepared(256) < 1.1 * prepared(64)
