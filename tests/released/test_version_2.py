"""What the release of format version 2 wrote still opens."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

import dlrm_pipeline as dp
from tests.support import assert_same_arrays, files_of

HERE = Path(__file__).parent
FOLDERS = HERE / "version_2"
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())
RUNS = ["run-search", "run-shop", "run-calibrated", "run-mmoe"]
QUIET = {"quiet": True, "no_report": True}
FROZEN = QUIET | {"max_steps": 1, "learning_rate": 1e-12, "table_learning_rate": 1e-12}
BY_TIME = {"min_count": 2, "split": "80/10/10", "split_by": "time"}
COUNTS = {"min_count": 2, "split": "60/20/20", "split_by": "order"}

# Some of rows.csv are older than their user's last saved items, on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*older than their user")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The runs name their datasets by relative paths."""
    monkeypatch.chdir(shutil.copytree(FOLDERS, tmp_path / "copy"))


def assert_scores(model, name, tolerance=1e-6, rows="rows.csv", among=slice(None)):
    """The relative tolerance is for the amounts, which are larger than probabilities."""
    found = model.predict_outcomes(rows)
    assert list(found) == list(EXPECTED[name])
    for outcome, scores in EXPECTED[name].items():
        expected = np.array(scores)[among]
        np.testing.assert_allclose(found[outcome][among], expected, rtol=tolerance, atol=tolerance, err_msg=outcome)


def test_the_folders_are_small_and_hold_no_absolute_path():
    files = files_of(FOLDERS)
    assert sum(map(len, files.values())) < 1_000_000
    paths = (b'path": "/', b'source": "/', b"/tmp/", b"site-packages")
    assert not [name for name, content in files.items() if any(path in content for path in paths)]


@pytest.mark.parametrize(
    "name", [*RUNS, "run-interrupted", "run-search-interrupted", "export-calibrated", "export-search-int8"]
)
def test_models_give_the_scores_that_they_gave_for_a_file_and_for_a_request(name):
    before, model = files_of(Path(name)), dp.load(name)
    assert_scores(model, name, 2e-6)
    assert_scores(model, name, 2e-6, rows=pd.read_csv("rows.csv").to_dict("records"))
    assert files_of(Path(name)) == before


@pytest.mark.parametrize(
    ("name", "log", "options"),
    [
        ("dataset-shop", "day-0.csv", BY_TIME | {"schema": "dataset-shop/schema.toml", "join": "items.csv:item_id"}),
        ("dataset-extended", "day-1.csv", BY_TIME | {"extend": "dataset-shop", "forget_after": 1}),
        ("dataset-counts", "counts-0.csv", COUNTS | {"schema": "dataset-counts/schema.toml"}),
    ],
)
def test_datasets_open_and_their_rows_are_still_encoded_alike(name, log, options):
    old = dp.open_data(name)
    old.verify()
    assert_same_arrays(dp.preprocess(log, "again", quiet=True, **options), old)
    assert old.summary().splits["rows"].tolist() == [len(old.train), len(old.val), len(old.test)]
    assert dp.train(old, "run", max_steps=2, **QUIET).metrics["test"]["rows"] == len(old.test)


def test_the_command_that_made_a_dataset_leaves_it_whole_and_names_the_remedy():
    before = files_of(Path("dataset-counts"))
    with pytest.raises(dp.PipelineError, match="--overwrite"):
        dp.preprocess("counts-0.csv", "dataset-counts", label="clicks", impressions="impressions", **COUNTS)
    assert files_of(Path("dataset-counts")) == before


@pytest.mark.parametrize("name", RUNS)
def test_runs_evaluate_compare_and_explain(name):
    evaluated, saved = dp.evaluate(name, quiet=True).metrics, json.loads(Path(name, "metrics.json").read_text())["test"]
    # That release's metrics over all rows were too low where a purchase was not known yet. Those under `given` hold.
    further = [
        (evaluated["outcomes"][outcome].get("given", evaluated["outcomes"][outcome]), own.get("given", own))
        for outcome, own in saved.get("outcomes", {}).items()
    ]
    for found, expected in [(evaluated, saved), *further]:
        numbers = {key: value for key, value in expected.items() if isinstance(value, int | float)}
        assert {key: found[key] for key in numbers} == pytest.approx(numbers, rel=1e-5, abs=1e-5)
    assert len(dp.load(name).history) == len(json.loads(Path(name, "history.json").read_text()))
    assert not dp.compare(name, name, quiet=True).differences.difference.any()
    logits = dp.explain(name, "rows.csv", samples=1, quiet=True)["logit"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), EXPECTED[name]["probability"], atol=1e-5)


@pytest.mark.parametrize("name", ["run-shop", "export-search-int8"])
def test_saved_profiles_still_tell_healthy_rows_from_broken_ones(name):
    rows = pd.read_csv("day-0.csv").drop(columns=["click", "purchase", "watch_time"])
    assert dp.check(name, rows, quiet=True).healthy
    assert "item_id" in dp.check(name, rows.assign(item_id=""), quiet=True).broken


def test_a_run_exports_over_its_old_export():
    """An export takes seconds, so this is only the run that has the most features."""
    assert_scores(dp.export("run-calibrated", "export-calibrated", overwrite=True, quiet=True), "run-calibrated", 1e-5)


@pytest.mark.parametrize(
    ("name", "data", "weights"),
    [
        ("run-search", "dataset-counts", "run-search"),
        ("run-shop", "dataset-shop", "run-shop"),
        ("run-calibrated", "dataset-extended", "run-continued"),
    ],
)
def test_runs_with_click_statistics_continue_on_their_own_and_on_an_extended_dataset(name, data, weights):
    """New rows are added to the statistics, so only the run's own dataset leaves the scores as they were."""
    assert_scores(dp.train(data, "same", init_from=name, **FROZEN), weights, 1e-5)
    later = dp.preprocess("counts-1.csv" if "counts" in data else "day-2.csv", "later", extend=name, quiet=True)
    scores = dp.train(later, "continued", init_from=name, **FROZEN).predict("rows.csv")
    assert np.corrcoef(scores, EXPECTED[weights]["probability"])[0, 1] > 0.5


def test_a_run_continues_on_an_extended_dataset_with_the_scores_that_it_gave():
    """The saved histories move on, and so does the mean vector that stands for the evening hours, which training lacks.

    The rows that are compared therefore bring their own history, and are from earlier in the day.
    """
    later = dp.preprocess("day-2.csv", "later", extend="run-mmoe", quiet=True)
    assert_scores(dp.train(later, "continued", init_from="run-mmoe", **FROZEN), "run-mmoe", 1e-5, among=slice(0, 16, 2))


def test_a_run_knows_which_of_its_ids_an_extension_has_freed():
    run, later = dp.load("run-shop"), dp.open_data("dataset-extended")
    assert later.encoder.difference_from(run.encoder) is not None
    continued = dp.train(later, "continued", init_from=run, **FROZEN)
    old, new = (dp.embeddings(one, "item_id", quiet=True).set_index("value").vector for one in (run, continued))
    assert "article-00" in old and "article-00" not in new and "article-14" in new
    np.testing.assert_allclose(new["article-07"], old["article-07"], atol=1e-6)


def test_an_interrupted_run_resumes_to_the_result_of_an_unbroken_one():
    assert not dp.load("run-interrupted").metrics
    resumed = dp.train(None, "run-interrupted", resume=True, **QUIET)
    assert_scores(resumed, "run-unbroken", 1e-5)
    assert len(resumed.history) == 2


def test_an_interrupted_search_finishes():
    """The search's moves may change, so its result need only be like that of the unbroken one."""
    folder = Path("run-search-interrupted")
    assert not dp.load(folder).metrics and list(folder.glob(".search-*/*-2.json"))
    resumed = dp.train(None, folder, resume=True, **QUIET)
    assert len(resumed.model.members) == 2 and not list(folder.glob(".*"))
    assert resumed.metrics["test"]["logloss"] < dp.load("run-search").metrics["test"]["logloss"] + 0.05


def test_a_saved_state_dict_loads():
    options = {"embedding_dim": 4, "bottom_mlp": "8", "top_mlp": "8", "interaction": "dot+concat", "min_count": 1}
    inputs = {"numeric": "standard", "numeric_buckets": 4, "numeric_values": 3, "click_statistics": 5}
    model = dp.DLRM(dp.open_data("dataset-shop"), narrow="user_id:2", quiet=True, **options | inputs)
    model.load_state_dict(safetensors.torch.load_file("state_dict.safetensors"))
    np.testing.assert_allclose(dp.predict(model, "rows.csv"), EXPECTED["run-shop"]["probability"], atol=1e-6)


def test_a_pickled_estimator_scores_and_fits_again():
    estimator, log = pickle.loads(Path("classifier.pickle").read_bytes()), pd.read_csv("day-1.csv")
    columns = ["user_id", "item_id", "bid"]
    found = estimator.predict_proba(pd.read_csv("rows.csv")[columns])[:, 1]
    np.testing.assert_allclose(found, EXPECTED["classifier.pickle"]["probability"], atol=1e-6)
    assert estimator.classes_.tolist() == ["no", "yes"] and estimator.get_params()["trials"] == 1
    assert estimator.fit(log[columns], log.click).classes_.tolist() == [0, 1]
