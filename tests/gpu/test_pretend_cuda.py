"""The whole CUDA path, on the pretend device. That needs a process of its own, in which pytest runs again."""

import os
import subprocess
import sys

import pytest

from tests.gpu.pretend_cuda.shim import missing_requirement
from tests.support import ROOT


@pytest.mark.skipif(bool(missing_requirement()), reason=f"needs {missing_requirement()}")
def test_the_cuda_path_on_the_pretend_device(tmp_path):
    tests = ["tests/gpu/on_pretend_cuda.py", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.pretend_cuda", "-m", "pytest", *tests],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
