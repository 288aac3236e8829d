"""Scoring in threads, in forked children and from a read-only install."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dlrm_pipeline as dp
from dlrm_pipeline.reading import binding
from tests.released.test_released import FOLDERS
from tests.support import ROOT, own_log, python

FORKING = """
import os, signal, sys
import numpy as np, torch
import dlrm_pipeline as dp
from tests.support import own_log

torch.set_num_threads(2)
frame = own_log(3000)
rows = frame.drop(columns="clicked")
estimator = dp.DLRMClassifier(epochs=1, trials=1).fit(rows, frame.clicked)
scorers = [dp.load(sys.argv[1]).predict, dp.load(sys.argv[2]).predict, estimator.predict_proba]
before = [score(rows) for score in scorers]
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(not all(np.allclose(score(rows), old, atol=1e-6) for score, old in zip(scorers, before)))
assert os.waitpid(child, 0)[1] == 0
assert torch.get_num_threads() == 2 and np.allclose(dp.load(estimator.run_.path).predict(rows), before[2][:, 1])
print("done")
"""


def test_a_forked_child_scores_and_leaves_the_parents_estimator_whole(own_run):
    assert python(FORKING, own_run.path, FOLDERS / "export-float") == "done\n"


def test_threads_share_a_model_and_its_column_binding(own_run):
    model, frames = dp.load(own_run.path), [own_log(50, seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(model.predict, frames))
    bound = binding.bind_columns.cache_info().misses
    np.testing.assert_array_equal(found, [model.predict(frame) for frame in frames])
    assert binding.bind_columns.cache_info().misses == bound


def test_it_runs_where_numba_can_write_no_cache(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    package = shutil.copytree(ROOT / "dlrm_pipeline", tmp_path / "dlrm_pipeline", ignore=lambda *_: ["__pycache__"])
    for path in [*package.rglob("__init__.py"), tmp_path / "home"]:
        path.with_name("__pycache__").touch()
    home = str(tmp_path / "__pycache__")
    environment = os.environ | {
        "HOME": home,
        "XDG_CACHE_HOME": home,
        "PYTHONPATH": str(tmp_path),
        "NUMBA_CACHE_DIR": "",
    }
    command = [sys.executable, "-m", "dlrm_pipeline", "generate", "rows.txt", "--rows", "9"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert len((tmp_path / "rows.txt").read_text().splitlines()) == 9 and not list(tmp_path.rglob("*.nbi"))
