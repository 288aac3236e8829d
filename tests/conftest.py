import os

# Two test processes share the cores, and results are promised at a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"

import itertools
from contextlib import suppress
from unittest import mock

import pytest

import dlrm_pipeline as dp
from tests.support import SMALL, own_log

with suppress(ImportError):  # `make gpu-check` runs where only pytest and the core dependencies are installed.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compiled_steps():
    """Most tests train so briefly that they would never reach the compiled step, which users' jobs take."""
    with mock.patch("dlrm_pipeline.backends.cpu.backend.MAX_UNCOMPILED_STEPS", 0):
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def log(shared):
    """A prime count of generated Criteo rows."""
    return dp.generate(shared / "train.txt", rows=5003, quiet=True)


@pytest.fixture(scope="session")
def data(shared, log):
    return dp.preprocess(log, shared / "data", keep="C9,C6", quiet=True)


@pytest.fixture(scope="session")
def run(shared, data):
    return dp.train(data, shared / "run", **SMALL | {"no_report": False})


@pytest.fixture(scope="session")
def own_data(shared):
    """Columns of every role: lists, a time and weights too."""
    return dp.preprocess(own_log(3001), shared / "own", weight="w", list="tags:3", keep="user_id,site", quiet=True)


@pytest.fixture(scope="session")
def own_run(shared, own_data):
    return dp.train(own_data, shared / "own-run", **SMALL)


@pytest.fixture
def prepare(tmp_path):
    """Preprocess into a fresh folder. Text or bytes are first saved as a file."""
    numbers = itertools.count()

    def call(inputs, name="log.csv", **options):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        if isinstance(inputs, bytes) or (isinstance(inputs, str) and {"\n", "\r"} & set(inputs)):
            (folder / name).write_bytes(inputs if isinstance(inputs, bytes) else inputs.encode())
            inputs = folder / name
        return dp.preprocess(inputs, folder / "data", **{"quiet": True} | options)

    return call


@pytest.fixture
def fit(tmp_path):
    """Train a small model into a fresh folder."""
    numbers = itertools.count()
    return lambda data, **options: dp.train(data, tmp_path / f"run-{next(numbers)}", **SMALL | options)
