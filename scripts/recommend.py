"""Runs `dlrm-pipeline recommend` from a clone, with the package installed or not."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from dlrm_pipeline.cli.main import run_command

if __name__ == "__main__":
    run_command("recommend")
