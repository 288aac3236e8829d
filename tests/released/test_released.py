"""What the release of format version 1 wrote still opens."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

import dlrm_pipeline as dp
from tests.released.write_folders import SHAPE
from tests.support import assert_same_arrays, files_of, own_log

HERE = Path(__file__).parent
FOLDERS = HERE / "version_1"
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())
RUNS = ["run-default", "run-cross", "run-quotient-remainder"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The runs name their datasets by relative paths."""
    monkeypatch.chdir(shutil.copytree(FOLDERS, tmp_path / "copy"))


def test_the_folders_are_small_and_hold_no_absolute_path():
    files = files_of(FOLDERS)
    assert sum(map(len, files.values())) < 1_000_000
    assert not [name for name, content in files.items() if b'": "/' in content or b"site-packages" in content]


@pytest.mark.parametrize("name", [*RUNS, "run-interrupted", "export-float", "export-int8"])
def test_models_give_the_scores_that_they_gave(name):
    before = files_of(Path(name))
    np.testing.assert_allclose(dp.load(name).predict("rows.csv"), EXPECTED[name], atol=1e-6)
    assert files_of(Path(name)) == before


@pytest.mark.parametrize(("name", "options"), [("dataset-vocabulary", {}), ("dataset-hashed", {"hash_size": 30})])
def test_datasets_open_and_their_rows_are_still_encoded_alike(name, options):
    old = dp.open_data(name)
    assert_same_arrays(dp.preprocess("log.csv", "again", extend=name, quiet=True), old)
    assert old.summary().splits["rows"].tolist() == [800, 100, 100]
    assert dp.train(old, "run", max_steps=5, quiet=True).metrics["test"]["rows"] == 100
    assert dp.preprocess("rows.csv", name, overwrite=True, quiet=True, **options).rows["train"] == 32


@pytest.mark.parametrize("name", RUNS)
def test_runs_evaluate_compare_and_continue_on_an_extended_dataset(name):
    run = dp.load(name)
    assert dp.evaluate(name).metrics == pytest.approx(run.metrics["test"], abs=1e-6)
    assert len(run.history) == 8 and run.plot().axes and len(dp.compare(name, "run-default").metrics) == 2
    later = dp.preprocess(own_log(500, seed=2), "later", extend=name, quiet=True)
    rates = {"learning_rate": 1e-12, "table_learning_rate": 1e-12}
    continued = dp.train(later, "continued", init_from=name, max_steps=1, quiet=True, no_report=True, **rates)
    np.testing.assert_allclose(continued.predict("rows.csv"), EXPECTED[name], atol=1e-6)


def test_an_interrupted_run_resumes_to_the_result_of_an_unbroken_one():
    assert not dp.load("run-interrupted").metrics
    resumed = dp.train(None, "run-interrupted", resume=True, quiet=True)
    np.testing.assert_allclose(resumed.predict("rows.csv"), EXPECTED["run-default"], atol=1e-5)
    assert resumed.history.step.tolist() == dp.load("run-default").history.step.tolist()


def test_a_run_exports_over_its_old_export_and_both_can_be_replaced():
    exported = dp.export("run-cross", "export-int8", overwrite=True, quiet=True)
    np.testing.assert_allclose(exported.predict("rows.csv"), EXPECTED["run-cross"], atol=1e-5)
    assert dp.evaluate("run-default", by="site").slices.keys() == {"news", "café", "shop, large", "NA"}
    dp.train("dataset-hashed", "run-default", overwrite=True, max_steps=1, quiet=True, no_report=True)
    assert [path.name for path in Path("run-default").glob("step-*")] == ["step-000000001"]


def test_a_saved_state_dict_loads():
    model = dp.DLRM(data := dp.open_data("dataset-vocabulary"), numeric_values=0, min_count=1, **SHAPE)
    model.load_state_dict(safetensors.torch.load_file("state_dict.safetensors"))
    scores = model(dp.collate(data.test[:])).sigmoid().detach()
    np.testing.assert_allclose(scores, np.load("run-default/scores.npy")[0], atol=1e-6)


def test_a_pickled_estimator_scores_and_fits_again():
    estimator, rows = pickle.loads(Path("classifier.pickle").read_bytes()), pd.read_csv("rows.csv")
    found = estimator.predict_proba(rows.drop(columns="clicked"))[:, 1]
    np.testing.assert_allclose(found, EXPECTED["classifier.pickle"], atol=1e-6)
    assert estimator.classes_.tolist() == ["no", "yes"] and estimator.get_params()["epochs"] == 2
    assert estimator.fit(rows.drop(columns="clicked"), rows.clicked).classes_.tolist() == [0, 1]
