"""The command line, the scripts and the installed package, as a newcomer meets them."""

import contextlib
import inspect
import io
import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import dlrm_pipeline as dp
from dlrm_pipeline.cli.commands import COMMANDS
from dlrm_pipeline.cli.main import build_parser, main
from tests.support import ROOT, SMALL, flags, own_log, python, script


def test_the_chain_from_a_csv_to_a_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    own_log(1500).rename(columns={"clicked": "bought", "site": "site\x1b[2J"}).to_csv("clicks.csv", index=False)
    main(["preprocess", "clicks.csv", "--label", "bought", "--keep", "ad_id", "--keep", "user_id"])
    for seed in "12":
        main(["train", "--seed", seed, *flags(SMALL)])
    first, second = sorted(map(str, (tmp_path / "runs").iterdir()))
    main(["predict", first, "--keep", "ad_id", "clicks.csv", "--out", "scores.csv"])
    main(["evaluate", first, "--by", "ad_id", "--group", "user_id"])
    main(["compare", first, second])
    printed = capsys.readouterr().out
    assert pd.read_csv("scores.csv").shape == (1500, 2) and "\x1b" not in printed
    assert "within user_id" in printed and re.search(r"--seed +1 +2", printed)


def test_a_name_that_the_output_cannot_encode_is_escaped(prepare):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as output:
        prepare(own_log(100).rename(columns={"site": "Café"}), quiet=False)
    assert b"Caf\\xe9" in output.buffer.getvalue()


def test_with_no_arguments_it_generates_rows_and_says_so_until_there_are_logs(log, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["preprocess"])
    assert "GENERATED" in capsys.readouterr().out and sum(dp.open_data().rows.values()) == 200_000
    (tmp_path / "data/raw").mkdir()
    shutil.copy(log, "data/raw/train.txt")
    for name in ("test.txt", "readme.txt"):
        (tmp_path / "data/raw" / name).write_text("not a labelled log\n")
    main(["preprocess", "--overwrite"])
    assert "GENERATED" not in capsys.readouterr().out and sum(dp.open_data().rows.values()) == 5003


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("preprocess", ["nothing.txt"], "nothing.txt does not exist"),
        ("preprocess", ["--min", "3"], "unrecognized arguments: --min"),
        ("train", ["--epoch", "3"], "Did you mean '--epochs'"),
        ("train", ["--batch-size", "many"], "--batch-size takes a whole number"),
        ("train", ["--gpu"], "Leave out --gpu"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(tmp_path, name, arguments, message):
    done = script(name, *arguments, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode != 0 and message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_a_keyword_and_every_command_a_script(name):
    parameters = set(inspect.signature(getattr(dp, name)).parameters) - {
        "context",
        "loss",
        "callback",
    }  # Python's alone.
    assert {action.dest for action in build_parser(name, name)._actions} - {"help", "help_all"} == parameters
    assert COMMANDS[name].summary in " ".join(script(name, "--help").stdout.split())


LIGHT = """
import sys
import dlrm_pipeline as dp
import dlrm_pipeline.cli.main
assert "numpy" not in sys.modules
dp.preprocess(sys.argv[1], sys.argv[2]).summary()
dp.load, dp.predict, dp.evaluate, dp.compare, dp.check, dp.serve
assert not {"torch", "sklearn"} & set(sys.modules)
"""


def test_preprocessing_loads_neither_torch_nor_scikit_learn(log, tmp_path):
    assert "click rate" in python(LIGHT, log, tmp_path / "data")


def test_the_wheel_works_from_any_folder(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "dlrm_pipeline", source / "dlrm_pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    installed = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*.py")}
    assert installed == {path.relative_to(source) for path in (source / "dlrm_pipeline").rglob("*.py")}
    command = [tmp_path / "site/bin/dlrm-pipeline", "generate", "rows.txt", "--rows", "9"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert len((tmp_path / "rows.txt").read_text().splitlines()) == 9
