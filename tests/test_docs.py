"""The docs and the notebooks: their links and flags exist, and their commands run as they are written."""

import doctest
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import nbformat
import pytest
from nbclient import NotebookClient

import dlrm_pipeline as dp
from dlrm_pipeline.cli.commands import COMMANDS
from dlrm_pipeline.cli.main import build_parser
from tests.support import ROOT, own_log

# A reader would pause here, to see the server take the new model.
AWAIT_SWAP = "until curl -fs 127.0.0.1:8080/metrics | grep 'result=\"done\"} 2'; do sleep 0.2; done\n"


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_in_a_clone(commands, tmp_path):
    """Returns what the shell printed."""
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
    with (tmp_path / "printed").open("w") as log:
        settings = {"cwd": tmp_path, "env": os.environ | variables, "stdout": log, "stderr": log}
        shell = subprocess.Popen(["sh", "-ec", commands], start_new_session=True, **settings)
        try:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "printed").read_text()
    assert shell.returncode == 0, printed
    return printed


def test_the_tutorial_ends_with_two_probabilities(tmp_path):
    (tmp_path / "score.py").write_text(*blocks_of("tutorial.md", "python"))
    printed = run_in_a_clone("".join([*blocks_of("tutorial.md", "sh"), "python score.py"]), tmp_path)
    assert printed.count("Test, 5,000 rows") == 1 and re.search(r"\[0\.\d+ +0\.\d+ *\]$", printed)


def test_the_daily_service_serves_retrains_swaps_and_stops_at_a_broken_day(tmp_path):
    blocks = blocks_of("guides/daily-service.md", "sh")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        commands = "".join(
            [*blocks[:-1], "sh runs/retrain.sh 0 data/this-morning.csv\n", AWAIT_SWAP, blocks[-1]]
        ).replace("8080", str(listener.getsockname()[1]))
    printed = run_in_a_clone(commands, tmp_path)

    assert re.search(r'\{"predictions": \[0\.\d+, 0\.\d+\]\}', printed)
    assert 'dlrm_column_unseen_share{column="item_id"}' in printed and printed.count("Now serving version") == 2
    assert "item_id" in printed.rpartition("Wrote runs/live")[2].partition("stopped with status 3")[0]
    assert "stopped with status 3" in printed and not (tmp_path / "runs/2").exists()
    assert os.readlink(tmp_path / "runs/current") == "1" and "Day 0 is learned already." in printed
    assert re.search(r"^dlrm_state_age_seconds \d", printed, re.MULTILINE)


def test_the_docs_name_only_flags_and_pages_that_exist():
    known = {
        flag for name in COMMANDS for action in build_parser(name, name)._actions for flag in action.option_strings
    }
    of_other_programs = {
        "--nproc-per-node",
        "--nnodes",
        "--node-rank",
        "--master-addr",
        "--standalone",
        "--shutdown-timeout",
        "--retry",
        "--retry-delay",
        "--retry-connrefused",
        "--no-triton",
        "--save-model",
        "--largest-allocation",
    }
    for page in [*ROOT.glob("*.md"), ROOT / "data/README.md", *(ROOT / "docs").rglob("*.md")]:
        text = page.read_text()
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text)), page
        for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", text):
            headings = re.findall(r"^#+ (.+)", (page.parent / target if target else page).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (page, anchor)
        if page.stem not in (
            "moving-in",
            "speed",
            "accuracy",
        ):  # These also give flags of the peers and the benchmarks.
            text = re.sub(r"python -m benchmarks.*", "", text)
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text)) <= known | of_other_programs, page


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run_and_show_their_results(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = NotebookClient(nbformat.read(path, 4), timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("AUC" in output.get("text/html", "") for output in shown)


def test_the_reference_of_flags_is_what_the_options_give():
    writer = runpy.run_path(ROOT / "docs/write_flags.py")
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["render"](), "Run python docs/write_flags.py."


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_are_saved_with_their_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)


@pytest.mark.parametrize("name", [name for name in dp.__all__ if not name.startswith(("Pipeline", "Batch"))])
def test_the_example_in_each_public_docstring_runs(name, own_data, own_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(own_data.path, "data/processed")
    shutil.copytree(own_run.path, "runs/first")
    rows = own_log(400, seed=1)
    for file in ("clicks.csv", "today.csv"):
        rows.to_csv(file, index=False)
    names = {"dp": dp, "data": own_data, "features": rows[["site", "price"]], "clicked": rows.clicked}
    test = doctest.DocTestParser().get_doctest(getattr(dp, name).__doc__, names, name, None, None)
    assert test.examples and not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed
