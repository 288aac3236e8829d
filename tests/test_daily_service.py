"""The commands of docs/daily-service.md, run by a shell as they are written."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from tests.support import ROOT

# A reader would pause here, to see the server take the new model.
AWAIT_SWAP = "until curl -fs 127.0.0.1:8080/metrics | grep 'result=\"done\"} 1'; do sleep 0.2; done\n"


def test_the_page_serves_retrains_swaps_and_stops_at_a_broken_day(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/daily-service.md").read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        commands = "".join([*blocks[:-1], AWAIT_SWAP, blocks[-1]]).replace("8080", str(listener.getsockname()[1]))
    command = tmp_path / "bin/dlrm-pipeline"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m dlrm_pipeline "$@"\n')
    command.chmod(0o755)
    variables = {"PATH": f"{command.parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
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
    assert re.search(r'\{"predictions": \[0\.\d+, 0\.\d+\]\}', printed)
    assert 'dlrm_column_unseen_share{column="item_id"}' in printed and printed.count("Now serving version") == 1
    assert "item_id" in printed.rpartition("Wrote live")[2].partition("stopped with status 3")[0]
    assert "stopped with status 3" in printed and not (tmp_path / "runs/2").exists()
    assert os.readlink(tmp_path / "runs/current") == "1"
