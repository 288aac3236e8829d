"""Helpers that several test modules use."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from dlrm_pipeline import registry
from dlrm_pipeline.base.console import Console
from dlrm_pipeline.model.bodies.body import body_class
from dlrm_pipeline.model.mlp import HasFastPath
from dlrm_pipeline.training.backend import choose_backend

ROOT = Path(__file__).resolve().parents[1]
SMALL = {
    "embedding_dim": 8,
    "bottom_mlp": "16",
    "top_mlp": "32",
    "batch_size": 128,
    "epochs": 2,
    "trials": 1,
    "quiet": True,
    "no_report": True,
}
AS_READ = {"split": "100/0/0", "randomize": "none", "min_count": 1}
START = 1_735_689_600
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def own_log(rows, seed=0):
    random = np.random.default_rng(seed)
    ad, price = random.integers(0, 20, rows), random.lognormal(0, 1, rows).round(2)
    tags = [random.choice(list("abcdefg"), count, replace=False) for count in random.integers(0, 4, rows)]
    logits = (ad % 2) * 1.5 + np.log(price + 0.1) * 0.7 + np.array([2.0 * ("a" in own) for own in tags]) - 2
    seconds = np.sort(random.integers(0, 14 * 86400, rows))
    return pd.DataFrame(
        {
            "when": (pd.Timestamp("2024-03-04") + pd.to_timedelta(seconds, "s")).astype(str),
            "user_id": random.integers(0, 50, rows),
            "ad_id": ad,
            "site": random.choice(["news", "café", "shop, large", "NA"], rows),
            "price": np.where(random.random(rows) < 0.1, np.nan, price),
            "tags": ["|".join(own) for own in tags],
            "w": random.integers(1, 4, rows),
            "clicked": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
        }
    )


def paired_log(rows, seed=0):
    """Clicks depend on the pair of user and ad, and on neither alone."""
    random, likes = np.random.default_rng(seed), np.random.default_rng(99).random((30, 30)) < 0.5
    frame = pd.DataFrame({f"{name}_id": random.integers(0, 30, rows) for name in ("site", "user", "ad")})
    clicks = random.random(rows) < np.where(likes[frame.user_id, frame.ad_id], 0.9, 0.1)
    return frame.assign(price=random.lognormal(0, 1, rows).round(3), label=clicks.astype(int))


def visits(count, size=3, days=10, seed=0):
    """Visits of `size` rows, in time order. The rows of one share their user, their time and their label."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "time": START + np.sort(random.integers(0, days * 86400, count)),
            "session_id": [f"s{seed}-{number}" for number in range(count)],
            "user_id": random.integers(0, count // 3, count),
            "label": (random.random(count) < 0.3).astype(int),
        }
    )
    rows = frame.loc[frame.index.repeat(size)].reset_index(drop=True)
    return rows.assign(item_id=random.integers(0, 40, len(rows)), price=random.lognormal(0, 1, len(rows)).round(4))


def news(rows, seed=0):
    """Ten days of rows. An item lives for two days, and is clicked far more on its first."""
    random = np.random.default_rng(seed)
    days, ages = np.sort(random.uniform(0, 10, rows)), random.uniform(0, 2, rows)
    columns = {"time": START + (days * 86400).astype(int), "user_id": random.integers(0, 30, rows)}
    clicks = random.random(rows) < np.where(ages < 1, 0.5, 0.05)
    return pd.DataFrame(columns | {"item_id": (10 * (days - ages + 2)).astype(int), "label": clicks.astype(int)})


def numbered(rows):
    """Every column follows from the row's number, so a row that is lost, repeated or torn shows."""
    number = np.arange(rows)
    return pd.DataFrame({"label": number % 3 % 2, "amount": number, "site": [f"s{n % 7}" for n in number]})


def criteo_frame(path):
    return pd.read_csv(path, sep="\t", names=CRITEO, dtype=str, keep_default_na=False)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def assert_same_arrays(found, expected):
    assert found.rows == expected.rows
    for split, arrays in expected.arrays.items():
        for name, array in arrays.items():
            np.testing.assert_array_equal(found.arrays[split][name], array, err_msg=f"{split}/{name}")


def assert_same_weights(found, expected, tolerance=0.0):
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=tolerance)


def flags(options):
    words = [
        [f"--{name.replace('_', '-')}", *([] if value is True else [value])] for name, value in options.items() if value
    ]
    return [str(word) for pair in words for word in pair]


def script(name, *arguments, **keywords):
    command = [sys.executable, ROOT / "scripts" / f"{name}.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **keywords)


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def start(function, *arguments, **keywords):
    """Call a function in a process of its own, which starts with the library already imported."""
    context = multiprocessing.get_context("forkserver")
    modules = "jobs.preprocess", "jobs.train", "backends.cpu.backend", "backends.distributed.ranks", "search.search"
    context.set_forkserver_preload([f"dlrm_pipeline.{module}" for module in modules])
    process = context.Process(target=_as_a_script_would, args=(function, arguments, keywords))
    process.start()
    return process


def _as_a_script_would(function, arguments, keywords):
    multiprocessing.set_start_method("fork", force=True)
    function(*arguments, **keywords)


def wait_until(condition, alive=lambda: True):
    deadline = time.monotonic() + 180
    while not condition():
        assert (alive() or condition()) and time.monotonic() < deadline
        time.sleep(0.002)


def torchrun(ranks, cwd=None, **options):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        str(ranks),
    ]
    return subprocess.Popen(
        [*launcher, ROOT / "scripts/train.py", *flags(options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=os.environ | _LOOPBACK,
    )


def finished(process):
    printed = process.communicate(timeout=240)[0]
    assert process.returncode == 0, printed
    return printed


def checkpoint(out):
    with suppress(OSError):
        return json.loads((out / "run.json").read_text())["checkpoint"]


class Interrupting(torch.nn.Module):
    """Dropout, and Ctrl-C on a chosen step."""

    def __init__(self, at=None, number=signal.SIGINT):
        super().__init__()
        self.at, self.number, self.steps = at, number, 0

    def forward(self, vectors):
        self.steps += self.training
        if self.training and self.steps == self.at:
            signal.raise_signal(self.number)
        return torch.nn.functional.dropout(vectors.flatten(1), 0.3, self.training)


def small_options(model):
    """SMALL, less what this model has no use for."""
    return SMALL | {"model": model} | ({} if "top_mlp" in body_class(model).options else {"top_mlp": None})


def accelerated(step, batch=None):
    """The step as training takes it on its device."""
    return choose_backend(step.world).accelerate(step, batch or {}, Console(quiet=True))


def uses_fast_paths(model):
    return all(module.fast for module in model.modules() if isinstance(module, HasFastPath))


def trending(rows, days=8, first_day=0, seed=0):
    """Each item's click rate jumps every six hours, so only its latest clicks tell it. A user's rate lasts."""
    random, world = np.random.default_rng([seed, first_day]), np.random.default_rng(7)
    appeal, taste = world.normal(0, 1.5, (12, 400)), world.normal(0, 0.7, 60)
    seconds = first_day * 86400 + np.sort(random.choice(days * 86400, rows, replace=False))
    users, items = random.integers(0, 60, rows), random.integers(0, 12, rows)
    logits = appeal[items, seconds // 21600] + taste[users] - 1
    columns = {"time": START + seconds, "user_id": users, "item_id": items, "site": random.choice(["a", "b"], rows)}
    clicks = random.random(rows) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame(columns | {"price": random.lognormal(0, 1, rows).round(2), "label": clicks.astype(int)})


class Mine(torch.nn.Module):
    """A whole model of a user's own."""

    def __init__(self, count, width, outcomes):
        super().__init__()
        self.hidden, self.last = torch.nn.Linear(count * width, 16), torch.nn.Linear(16, outcomes)

    def forward(self, vectors):
        return self.last(torch.nn.functional.dropout(self.hidden(vectors.flatten(1)).relu(), 0.1, self.training))


OWN_MODEL = {"model": Mine, "top_mlp": None}


def log_loss(logits, labels):
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


MODELS = [name for name in registry.MODELS if name != "two-tower"]
"""Those that predict outcomes."""


def purchases(rows=3000, seed=0, start="2024-01-01"):
    """300 users, each of whom buys from the 20 items that end in the same digit, and the first of those more often."""
    random = np.random.default_rng(seed)
    users, ranks = random.integers(0, 300, rows), (20 * random.random(rows) ** 1.5).astype(int)
    times = pd.date_range(start, periods=rows, freq="min")
    return pd.DataFrame({"time": times, "user_id": users, "item_id": 10 * ranks + users % 10})
