"""A program written against a release keeps working."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("program", ["program_1.py", "program_2.py"])
def test_a_program_written_against_the_release_runs(program, tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "tests" / "released" / program, ROOT / "scripts"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0 and "Every name and flag works." in done.stdout, done.stderr[-3000:]
